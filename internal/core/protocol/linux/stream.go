package linux

import (
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// pongPatience is how many ticks a ping may stay unanswered, as all do with
// net.rds.ping_enable=0, before TCP's acknowledgements have to do.
const pongPatience = 3

// stream is a session on TCP. There a kernel acknowledges nothing, and forgets each
// frame as soon as TCP has seen it acknowledged.
type stream struct {
	session
	announced  int    // the count of paths that the kernel was last told on this link
	mapVersion uint32 // of the Multipath's map that the path has
	taken      uint64 // how much TCP had seen acknowledged at the last tick
}

func openStream(common session) *stream {
	s := &stream{session: common}
	if s.Index == 0 {
		s.mapVersion = s.multipath.setFirst(s.Link)
		s.announce()
	} else {
		s.AfterRead = s.multipath.readFirst
		if s.multipath.ByPort() && !s.Dialed && s.IO.State().RemotePort%wire.MaxPaths == 0 {
			s.announce() // this is the kernel's first path, and after its restart the only one
		}
	}
	// The answer to a ping shows that the kernel has taken the stream for a path.
	s.Acks.Wanted = s.multipath.Count() != 1 && s.Dialed
	return s
}

// announce tells the kernel our count, which its blocking senders wait for.
func (s *stream) announce() {
	if count := s.multipath.Count(); count != s.announced {
		s.announced = count
		s.Queue.PushOwn(sendq.Ping, wire.Header{SrcPort: wire.ProbePort, Ext: s.multipath.extension()})
	}
}

// Refresh takes up what the other paths have learnt.
func (s *stream) Refresh() {
	if s.Index != 0 {
		return
	}
	s.announce()
	if s.announced <= 1 {
		return
	}
	if bitmap, version := s.multipath.latestMap(); version != s.mapVersion {
		s.mapVersion = version
		s.TakeMap(bitmap)
	}
}

func (s *stream) Map(bitmap []byte) { s.mapVersion = s.multipath.shareMap(s.Index, bitmap) }

func (s *stream) Compose(now time.Duration, _ bool) { s.askByPing(s.AddQueued(0, now), 0, now) }

func (*stream) Classify(h *wire.Header) protocol.Kind { return classify(h) }

func (s *stream) Accept(h *wire.Header) bool {
	mayRepeat := isFlaggedRepeat(h)
	if mayRepeat && s.multipath.mayPairAnew() {
		// The source port has the better record, so the path's filter is made to agree.
		if last, known := s.multipath.lastFrom(h.SrcPort); known || h.SrcPort != wire.PingPort && s.History.Meetings > 1 {
			s.Received.Accept(last, false)
		}
	}
	return s.Filter(h.Seq, mayRepeat)
}

func (s *stream) Delivered(h *wire.Header, last uint64, _ inbox.Outcome) {
	s.multipath.record(h.SrcPort, last)
	if h.SrcPort != wire.PingPort && h.DstPort != wire.PingPort {
		s.AfterRead = nil
	}
}

// The answer to a probe announces the count that the probe has decided.
func (s *stream) Ping(h *wire.Header) (sendq.Own, ext.Area) {
	kind, extension := s.session.Ping(h)
	if h.SrcPort == wire.ProbePort {
		s.announced = s.multipath.Count()
	}
	return kind, extension
}

func (*stream) EndRead(int) {}

func (s *stream) Seal() bool {
	if sealer, ok := s.IO.(transport.Sealer); ok {
		sealer.Seal()
	}
	return true
}

func (s *stream) Delayed() bool {
	if s.ping.age < pongPatience || !s.needsConfirmation() {
		return s.session.Delayed()
	}
	if s.Flushed() {
		if state := s.IO.State(); state.Measured && state.Unconfirmed == 0 {
			s.Acknowledged(s.Queue.Handed())
		}
	}
	s.Task.Delay()
	return false
}

// Tick counts progress in TCP as a sign of life.
func (s *stream) Tick(a protocol.Activity) bool {
	if a.Paused || !s.needsConfirmation() {
		return s.session.Tick(a)
	}
	s.ping.age++
	if s.ping.age >= pongPatience {
		s.Task.Delay()
	}
	state := s.IO.State()
	if taken := s.Written - uint64(state.Unconfirmed); state.Measured && taken != s.taken {
		s.taken = taken
		return true
	}
	return s.session.Tick(a)
}
