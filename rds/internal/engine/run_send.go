package engine

import (
	"net/netip"

	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/wire"
)

// The fast path of sending.
//
// Small, plain datagrams that follow each other to one destination form a run:
// one entry in the queue, which is charged, written and released as a whole.
// Only acknowledgement knows of runs. Whatever else concerns single datagrams
// (a verdict, a cancel, a broken link) first calls split.

// Run lays frames into the room that a flow was granted.
type Run struct {
	room   []byte
	used   int
	last   int // where the last frame starts
	frames int
	seq    uint64
	ports  wire.Ports
}

// Add queues one datagram, and reports whether there was room.
func (r *Run) Add(payload []byte) bool {
	frame := r.room[r.used:]
	if len(frame) < overhead+len(payload) || len(payload) > maxPacked-overhead {
		return false
	}
	r.frames++
	wire.PutPlain((*[overhead]byte)(frame), r.seq+uint64(r.frames), len(payload), r.ports)
	r.last = r.used
	r.used += overhead + copy(frame[overhead:], payload)
	return true
}

// SendPlain queues a datagram if that takes no decision, and reports whether it
// did. If not, Send does, or says why not.
func (p *Port) SendPlain(to netip.AddrPort, payload []byte) bool {
	n := p.node
	n.mu.Lock()
	f := p.openRun(to, len(payload))
	sent := f != nil && p.run.Add(payload)
	if sent {
		p.closeRun(f)
		f.conn.push()
	}
	n.unlock()
	return sent
}

// SendRun is SendPlain for as many datagrams as fill can add, of which the first
// has the given size. It calls fill with the node locked, or not at all.
func (p *Port) SendRun(to netip.AddrPort, size int, fill func(*Run)) {
	n := p.node
	n.mu.Lock()
	if f := p.openRun(to, size); f != nil {
		if fill(&p.run); p.run.frames > 0 {
			p.closeRun(f)
			f.conn.push()
		}
	}
	n.unlock()
}

// openRun readies p.run and returns its flow, or nil if Send has to decide.
func (p *Port) openRun(to netip.AddrPort, size int) *flow {
	f := p.lastFlow
	if !to.IsValid() && to.Port() == 0 {
		to = p.peer
	}
	if f == nil || f.to != to {
		f = p.flows[to]
	}
	if f == nil || f.conn == nil || f.conn.redirect != nil || p.closing || p.writeDeadline.passed {
		return nil
	}
	c, port := f.conn, to.Port()
	// Each byte adds to the flow's share and takes from what is free. And Send
	// is left the datagram that asks for an acknowledgement.
	budget := min((p.writeBuffer-p.unacknowledged-f.queued)/2, p.askEvery()-f.unasked)
	if overhead+size > min(budget, maxPacked) || c.holdsBack(port) || port == wire.PingPort || p.node.clock < c.singlyUntil {
		return nil
	}
	room := c.packer.room(overhead + size)
	r := &p.run
	r.room, r.used, r.frames = room[:min(len(room), budget)], 0, 0
	r.seq, r.ports = c.lastSeq, wire.MakePorts(p.number, port)
	return f
}

// closeRun accounts for what was added to p.run.
func (p *Port) closeRun(f *flow) {
	n, c, r := p.node, f.conn, &p.run
	var e *entry
	if last := c.queue.Len() - 1; last >= 0 {
		e = c.queue.At(last)
	}
	extra := r.frames
	// A cancel may have left a gap in the numbers, which a run must not span.
	if e != nil && e.flow == f && e.seq == r.seq && !e.started &&
		e.epoch == p.epochs.Present() && e.block == c.packer.block && int(e.end) == c.packer.used {
		e.end += uint32(r.used)
		e.charge += uint32(r.used)
		c.packer.used += r.used
		c.piled += r.used
		f.queued += r.used
		p.unacknowledged += r.used
	} else {
		e = c.append(c.packer.take(r.used), f.to.Port())
		e.ticket = p.issue(f, r.used)
		f.usedAt, p.lastFlow = n.clock, f
		extra--
	}
	c.lastSeq = r.seq + uint64(r.frames)
	e.seq, e.lastLen = c.lastSeq, uint16(r.used-r.last)
	e.extra += uint16(extra)
	c.extra += extra
	f.unasked += r.used
	n.counters.add(sendQueued, r.frames)
	n.counters.add(copyFromUser, r.used-r.frames*overhead)
}

func (e *entry) firstSeq() uint64 { return e.seq - uint64(e.extra) }

func (e *entry) lastFrame() []byte {
	if e.extra == 0 {
		return e.bytes()
	}
	return e.block.data[e.end-uint32(e.lastLen) : e.end]
}

// split gives each datagram an entry of its own, and releases those that were
// acknowledged while the rest of their run was not.
func (c *conn) split() {
	if c.extra == 0 {
		return
	}
	runs := c.queue
	c.queue = sequence.Ring[entry]{}
	for i := range runs.Len() {
		e := *runs.At(i)
		for ; e.extra > 0; e.extra-- {
			first := c.queue.Push()
			*first = e
			first.seq, first.extra = e.firstSeq(), 0
			first.charge = uint32(overhead + wire.PayloadLen(e.bytes()))
			first.end = e.start + first.charge
			e.start, e.charge = first.end, e.charge-first.charge
			e.block.refs++
			e.flow.port.epochs.Add(e.epoch, 1)
		}
		*c.queue.Push() = e
	}
	c.sent += c.sentExtra
	c.extra, c.sentExtra = 0, 0
	c.release(c.acked)
}
