package path

import (
	"math"
	"time"

	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/wire"
)

// Getting acknowledgements from a peer that has no control frames.
//
// Over TCP a kernel never acknowledges. But it handles frames in order, so its
// answer to a ping proves that it took all that came before. Each such ping has
// a source port of its own, which is all that tells their answers apart.

const (
	// FirstReplyPort is the first of the ports that serve for those pings while
	// nobody has bound them.
	FirstReplyPort = math.MaxUint16 - math.MaxUint8
	// confirmAfter is how many milliseconds pass before a confirmation that nobody
	// waits for is asked.
	confirmAfter = 20
	// pongPatience is how many ticks a ping may stay unanswered before TCP's
	// acknowledgements have to do.
	pongPatience = 3
)

type confirmation struct {
	replyPort uint16 // of the ping that is outstanding, or 0
	pingSeq   uint64
	pingAge   int // in ticks
	delay     int // in calls of Delayed
	answered  bool
	// taken is how much TCP had seen acknowledged at the last tick.
	taken uint64
}

func (l *link) composeForKernel(now time.Duration) {
	var ack uint64
	if l.dialect.Acks {
		ack = l.acknowledgeable(l.heard)
	}
	limit := l.batchLimit(now)
	last := l.composeQueue(ack, limit, now)
	// On a queue pair, a flag on a datagram does what otherwise takes a ping.
	if ask := l.queue.MustAsk(l.asked) && (!l.dialect.Acks || !l.askOn(last, now)); (ask || l.askNow) && l.replyPort == 0 {
		if l.out.post != nil {
			l.behind = true
		} else {
			l.pushPing(now)
			l.composeQueue(ack, l.out.size+1, now)
		}
	}
	if l.ackNow && l.dialect.Acks {
		l.out.addScratch((&wire.Header{Ack: ack}).Append(l.out.scratch))
		l.recordAck(ack)
	}
	if l.needsConfirmation() {
		l.task.Delay()
	}
}

func (l *link) pushPing(now time.Duration) {
	for range 256 {
		if port := FirstReplyPort + uint16(uint8(l.env.replyPorts.Add(1))); l.env.Inboxes.At(port) == nil {
			l.queue.PushOwn(sendq.Ping, wire.Header{SrcPort: port, Flags: wire.FlagAckRequired})
			l.replyPort = port
			break
		}
	}
	l.pingSeq, l.pingAge, l.delay = l.queue.NextSeq()-1, 0, 0
	l.askNow, l.asked, l.askedAt = false, l.pingSeq, now
}

// confirmed handles the answer to the outstanding ping.
func (l *link) confirmed() {
	l.replyPort, l.pingAge = 0, 0
	if l.proofs++; !l.answered {
		l.answered = true
		l.peer.Changed()
	}
	l.receiveAck(l.pingSeq)
	if l.queue.MustAsk(l.asked) || l.askNow {
		l.schedule()
	} else if l.needsConfirmation() {
		l.task.Delay()
	}
}

// needsConfirmation leaves a few pongs alone: two nodes that both played the
// kernel would otherwise confirm each other's for ever.
func (l *link) needsConfirmation() bool {
	const fewPongs = 64
	return l.queue.InFlight() || l.queue.OwnFrames() > fewPongs
}

// awaitConfirmation is called each millisecond while a kernel has not confirmed
// all that we sent.
func (l *link) awaitConfirmation() {
	switch {
	case !l.needsConfirmation():
	case l.pingAge >= pongPatience && !l.dialect.Acks:
		if s := l.io.State(); !l.writing && !l.full && s.Measured && s.Unconfirmed == 0 {
			l.receiveAck(l.queue.Handed())
		}
		l.task.Delay()
	case l.replyPort != 0:
	case l.delay < confirmAfter:
		l.delay++
		l.task.Delay()
	default:
		l.delay = 0
		l.queue.AskAll()
		l.schedule()
	}
}

// tickKernel notices a kernel that does not answer pings (net.rds.ping_enable=0),
// and reports whether its silence is a bad sign.
func (l *link) tickKernel() bool {
	if !l.dialect.Acks && l.needsConfirmation() {
		if l.pingAge++; l.pingAge >= pongPatience {
			l.task.Delay()
		}
		s := l.io.State()
		if taken := l.written - uint64(s.Unconfirmed); s.Measured && taken != l.taken {
			l.taken, l.silent = taken, 0
		}
	}
	return l.inFrame || l.queue.InFlight()
}
