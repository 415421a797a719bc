package engine

import (
	"errors"
	"slices"
	"syscall"

	"go.uber.org/zap"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/transport"
	"github.com/gords/gords/rds/internal/wire"
)

// The initiator's side of RDMA operations. The device carries one out if the
// link is a queue pair and the owner's device holds the key. Otherwise control
// frames ask the owner to.

const (
	maxSegments = 1024
	// maxReads is how many reads one link may have asked the owner for.
	maxReads = 16
)

type phase uint8

const (
	unstarted phase = iota
	moving          // a completion or a reply is awaited
	moved
	refused
	cutOff
)

// note is what the rarer datagram needs beyond its entry: a notification, a
// cookie or an RDMA operation. An operation may outlive its entry.
type note struct {
	ticket
	token  uint64
	notify bool
	cookie mr.Cookie
	queued bool

	op       endpoint.Transfer
	size     int // of op; 0 if there is none
	phase    phase
	transfer transport.Transfer
	// onDevice says how it was started, and byOwner that the device could not.
	onDevice, byOwner bool
	// acked says that the datagram's fate is known, and is outcome.
	acked   bool
	outcome endpoint.Status
}

// transfers is a link's RDMA state, as initiator and as owner.
type transfers struct {
	peerSynced  bool
	peerDomain  uint8
	moving      []*note
	reads       int // of moving, those that the owner carries out
	completions []transport.Completion

	replies []reply
	// failedOp is the number of a datagram whose operation we refused.
	failedOp uint64
	lends    bool // the link is in Node.lending
}

func (n *Node) newNote(t ticket, m *endpoint.Outgoing) *note {
	var x *note
	if last := len(n.spareNotes) - 1; last >= 0 {
		x, n.spareNotes = n.spareNotes[last], n.spareNotes[:last]
	} else {
		x = new(note)
	}
	x.ticket, x.token, x.notify, x.cookie, x.queued = t, m.Token, m.Flags&endpoint.Notify != 0, m.Cookie, true
	if x.notify {
		t.flow.port.promised++
	}
	if m.Transfer != nil {
		local := x.op.Local
		x.op, x.size = *m.Transfer, transferSize(m.Transfer)
		local = append(local, m.Transfer.Local...)
		x.op.Local = local
		n.count(sendRDMA)
		n.counters.add(sendRDMABytes, x.size)
	}
	return x
}

func (n *Node) recycle(x *note) {
	const maxSpare = 1024
	if !x.queued && x.phase != moving && len(n.spareNotes) < maxSpare {
		clear(x.op.Local)
		*x = note{op: endpoint.Transfer{Local: x.op.Local[:0]}}
		n.spareNotes = append(n.spareNotes, x)
	}
}

func transferSize(t *endpoint.Transfer) int { return (&endpoint.Payload{More: t.Local}).Len() }

func (p *Port) checkRDMA(m *endpoint.Outgoing, payload int, c *conn) error {
	if m.Cookie != 0 && !p.node.regions.Owns(p.number, m.Cookie) {
		return endpoint.Errorf(syscall.EINVAL,
			"cookie %#x is not a live one of this socket; clear Message.Cookie, or pass another's in the payload", uint64(m.Cookie))
	}
	if t := m.Transfer; t != nil {
		switch size := transferSize(t); {
		case t.Op != mr.RemoteRead && t.Op != mr.RemoteWrite:
			return endpoint.Errorf(syscall.EINVAL, "the RDMA operation is of no kind; set Op to RemoteRead or RemoteWrite")
		case m.Cookie != 0:
			return endpoint.Errorf(syscall.EINVAL, "a message has both a cookie and an RDMA operation; send them in two")
		case size == 0:
			return endpoint.Errorf(syscall.EINVAL, "the RDMA operation has no local memory; fill in Local")
		case size > wire.MaxPayload || len(t.Local) > maxSegments:
			return endpoint.Errorf(syscall.EMSGSIZE, "an RDMA operation of %d bytes in %d segments is over the limit of %d in %d; split it",
				size, len(t.Local), wire.MaxPayload, maxSegments)
		case t.Silent && payload > 0:
			return endpoint.Errorf(syscall.EINVAL, "a silent RDMA operation sends no datagram; leave out the payload, or Silent")
		}
	}
	if c != nil && c.link != nil && !c.link.supports(m.Cookie, m.Transfer != nil) {
		return endpoint.ErrNoRDMA
	}
	return nil
}

func (l *link) emulates() bool { return l.agreement.Features&ext.FeatureRDMA != 0 }

// supports reports whether the peer could use our cookie, or we could reach its memory.
func (l *link) supports(cookie mr.Cookie, op bool) bool {
	if l.emulates() || cookie == 0 && !op {
		return true
	}
	return l.verbs != nil && (op || cookie.Domain() == l.node.regions.Domain())
}

// step is what composeQueue does with an entry.
type step uint8

const (
	sendFrame step = iota
	skipFrame
	hold // it and all behind it
)

// composeTransfer starts the operation of an entry with a note, if it is due.
func (l *link) composeTransfer(e *entry) step {
	x := e.note
	if x.flow != nil && !l.supports(x.cookie, x.size > 0) {
		l.conn.settleNote(x, endpoint.Unsupported)
	}
	if x.flow == nil || x.size == 0 {
		return sendFrame
	}
	if x.phase == unstarted && !l.start(e) {
		return hold
	}
	switch {
	case x.op.Silent:
		return skipFrame
	case x.phase == moving && x.op.Op == mr.RemoteRead && !x.op.NoFence:
		return hold
	}
	return sendFrame
}

// start reports whether the batch may go on after the operation of e.
func (l *link) start(e *entry) bool {
	x, b := e.note, &l.out
	x.transfer = transport.Transfer{
		ID: e.seq, Write: x.op.Op == mr.RemoteWrite, Key: x.op.Cookie.Key(),
		Offset: uint64(x.op.Cookie.Offset()) + min(x.op.Offset, 1<<62), Local: x.op.Local,
	}
	if l.verbs != nil && l.emulates() && !l.peerSynced {
		return false
	}
	x.onDevice = l.verbs != nil && (!l.emulates() || !x.byOwner && l.peerDomain != 0 && x.op.Cookie.Domain() == l.peerDomain)
	request := wire.Control{Seq: e.seq, Port: e.port, Value: uint64(x.op.Cookie), Offset: x.op.Offset, Length: x.size}
	switch {
	case x.onDevice:
		b.post, l.backlog = x, true
	case x.transfer.Write:
		request.Op, request.Code = wire.OpWrite, pick[uint8](x.op.Silent, wire.Silent, 0)
		b.addData(&request, x.op.Local...)
		b.lenders = append(b.lenders, x)
		x.phase = moved
		return true
	case l.reads == maxReads:
		return false
	default:
		request.Op = wire.OpRead
		b.addControl(&request)
		l.reads++
	}
	x.phase, e.started = moving, true
	l.moving = append(l.moving, x)
	return !x.onDevice
}

// postFailed handles an operation that the device would not start.
func (l *link) postFailed(x *note, err error) {
	l.conn.logEvent("the device did not start an RDMA operation", zap.Error(err))
	if !l.emulates() {
		l.finish(x, cutOff)
		return
	}
	l.moving = slices.DeleteFunc(l.moving, func(other *note) bool { return other == x })
	x.phase, x.byOwner = unstarted, true
}

func (l *link) findMoving(id uint64) *note {
	for _, x := range l.moving {
		if x.transfer.ID == id {
			return x
		}
	}
	return nil
}

// collect takes the completions of a queue pair.
func (l *link) collect() {
	l.completions = l.verbs.Completions(l.completions[:0])
	for _, done := range l.completions {
		switch x := l.findMoving(done.ID); {
		case x == nil:
		case done.Err == nil:
			l.finish(x, moved)
		default:
			l.finish(x, pick(errors.Is(done.Err, transport.ErrRemoteAccess), refused, cutOff))
		}
	}
}

func (l *link) beginReply(f *wire.Control) {
	x := l.findMoving(f.Seq)
	if x == nil || x.onDevice || f.Length != pick(f.Code == 0, x.size, 0) {
		l.violate("%d bytes came for a read that did not ask for them", f.Length)
		return
	}
	l.in.reading = x
	if x.flow != nil && f.Code == 0 {
		l.in.setSink(x.op.Local...)
	}
}

// finish ends the moving phase of an operation.
func (l *link) finish(x *note, result phase) {
	c := l.conn
	l.moving = slices.DeleteFunc(l.moving, func(other *note) bool { return other == x })
	if !x.onDevice {
		l.reads--
	}
	l.in.reading = pick(l.in.reading == x, nil, l.in.reading)
	switch x.phase = result; {
	case result != moved:
		c.settleNote(x, pick(result == refused, endpoint.RemoteError, endpoint.Dropped))
	case x.op.Silent || x.acked:
		c.settleNote(x, x.outcome)
	}
	c.node.recycle(x)
	c.trim()
	if !l.closed && c.sent < c.queue.Len() {
		c.schedule()
	}
}

// settleNote gives a datagram with a note its fate, unless it has one, and takes
// its local memory away from the link. If the device has that memory, the caller
// drops the link before it unlocks.
func (c *conn) settleNote(x *note, status endpoint.Status) {
	f := x.flow
	if f == nil {
		return
	}
	if l := c.link; l != nil && x.size > 0 {
		if slices.Contains(l.out.lenders, x) {
			l.detach()
		}
		if l.in.reading == x {
			l.skipPayload()
		}
	}
	x.redeem()
	if x.notify {
		f.port.promised--
	}
	f.port.report(f, status, x.notify, x.token)
}

// withdrawTransfers fails the moving operations of the flows that match, and
// reports whether the device is at work on one of them.
func (l *link) withdrawTransfers(match func(*flow) bool, status endpoint.Status) (deviceBusy bool) {
	for _, x := range l.moving {
		if x.flow != nil && match(x.flow) {
			deviceBusy = deviceBusy || x.onDevice
			l.conn.settleNote(x, status)
		}
	}
	return deviceBusy
}

// endTransfers settles the operations of a link that has closed.
func (l *link) endTransfers() {
	if l.verbs != nil {
		l.collect()
	}
	for len(l.moving) > 0 {
		l.finish(l.moving[0], cutOff)
	}
	l.replies = nil
}
