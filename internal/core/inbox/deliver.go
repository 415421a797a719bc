package inbox

import (
	"time"

	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/mr"
)

// Datagram is one that has arrived whole.
type Datagram struct {
	From   *Source
	Port   uint16 // the source's
	Seq    uint64
	Cookie mr.Cookie
	// Payload is the first Size bytes of Data. Plain frames that go on from there,
	// with the next numbers and the same ports, are queued along with it as a run.
	Data []byte
	Size int
	// Span, unless it is the zero value, is the payload. The inbox may hold on to it.
	Span buffer.Span
	// Posted is set if the payload is in a receiver's buffer instead.
	Posted *Posted
	// Gate hides the datagram, and all behind it, until it is opened.
	Gate *Gate
	// Force queues it even at the hard limit.
	Force bool

	// Deliver sets these to the number and the size of the further frames that it took.
	More, MoreBytes int
}

// Gate stands for work that must be done before a datagram is read.
type Gate struct{ open bool }

// Outcome is what an inbox does with a datagram.
type Outcome uint8

// The outcomes.
const (
	Queued       Outcome = iota
	Full                 // it is at its hard limit
	Refused              // it is closed, connected to someone else, or bound to another address
	Ignored              // it is a pong that the socket did not ask for
	Unanswerable         // its source has an ID, and the socket has no room for one
)

// Judge returns what Deliver would at the moment.
func (in *Inbox) Judge(d *Datagram) Outcome {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.judge(d)
}

func (in *Inbox) judge(d *Datagram) Outcome {
	switch {
	case d.Port == wire.PingPort && !in.pinged:
		return Ignored
	case in.unread >= in.hardLimit() && !d.Force:
		return Full
	case in.closed:
		in.counters.Inc(stats.RecvDropDeadSock)
		return Refused
	case !in.takesFrom(d.From, d.Port):
		in.counters.Inc(stats.RecvDropNoSock)
		in.counters.Refused.NoteOwn(in.port, d.From.Addr.Node)
		return Refused
	case in.cannotAnswer(d.From):
		in.counters.Inc(stats.RecvDropNoSock)
		return Unanswerable
	}
	return Queued
}

func (in *Inbox) takesFrom(from *Source, port uint16) bool {
	if in.local.IsValid() && in.local != from.Addr.Local {
		return false
	}
	return !in.only.IsValid() || in.only == in.name(from, port)
}

func (in *Inbox) cannotAnswer(from *Source) bool {
	return in.refusesIDs && from.Addr.NameFor(in.local).ID != 0
}

// Deliver is the one way into the queue.
func (in *Inbox) Deliver(d *Datagram) Outcome {
	in.Partner.Set(d.From.Task)
	in.Monitor.Add(d.From.Presence)
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.limiting && in.mailbox != nil {
		in.review() // the owner may have caught up
	}
	if outcome := in.judge(d); outcome != Queued {
		return outcome
	}
	a := arrival{from: d.From, port: d.Port, seq: d.Seq, cookie: d.Cookie, gate: d.Gate}
	if in.timestamps {
		a.arrived = time.Now().UnixNano()
	}
	switch {
	case d.Posted != nil:
		in.completePosted(&a, d.Size)
		return Queued
	case d.Span.Block != nil && d.Size > buffer.MaxPacked:
		a.Span = d.Span
		a.Block.Hold()
	default:
		in.copyRun(&a, d)
	}
	*in.arrivals.Push() = a
	in.activity++
	in.unread += overhead + d.Size + d.MoreBytes
	in.tally.queued += 1 + d.More
	in.tally.added += d.Size + d.MoreBytes - d.More*overhead
	if in.unread > in.limit {
		in.review()
	}
	in.forward()
	in.wakeReceiver()
	return Queued
}

// copyRun copies a payload and its run in one piece, headers and all.
func (in *Inbox) copyRun(a *arrival, d *Datagram) {
	if d.Size > buffer.MaxPacked {
		a.Span = buffer.New(d.Size)
		copy(a.Bytes(), d.Data)
		return
	}
	room, ports := in.packer.Room(d.Size), wire.MakePorts(d.Port, in.port)
	if d.Port != wire.PingPort && !in.timestamps && d.Cookie == 0 && in.unread <= 2*in.limit {
		rest := d.Data[d.Size:min(len(d.Data), len(room))]
		for len(rest) >= overhead && wire.IsPlain((*[overhead]byte)(rest), d.Seq+uint64(d.More)+1, ports) {
			size := overhead + wire.PayloadLen(rest)
			if size > min(len(rest), buffer.MaxPacked) {
				break
			}
			d.More, d.MoreBytes, rest = d.More+1, d.MoreBytes+size, rest[size:]
		}
	}
	a.Span = in.packer.Take(copy(room, d.Data[:d.Size+d.MoreBytes]))
	a.runEnd, a.End = a.End, a.Start+uint32(d.Size)
}

// Open shows what g hid.
func (in *Inbox) Open(g *Gate) {
	in.change(func() {
		g.open = true
		in.wakeReceiver()
	})
}
