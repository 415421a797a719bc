package sim

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

// stamp orders what programs see. Zero is never.
type stamp int

// noise is where payloads come from. It holds no poison.
var noise = func() []byte {
	b := make([]byte, 2*wire.MaxPayload)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return bytes.ReplaceAll(b, []byte{poison}, []byte{0})
}()

func someNoise(r *rand.Rand, size int) []byte { return noise[r.IntN(len(noise)-size):][:size] }

// label tells a datagram from all others in a run: no two between the same
// addresses have the same size. So even those that a closing socket discards,
// and empty ones, are known one by one.
type label struct {
	from, to address.Socket
	size     int
}

// flow is what one socket sent to one destination.
type flow struct {
	from *socket
	to   address.Socket
	peer *host
	// alias is set if to is the name of a client.
	alias
	messages []*message
	// failures counts those that Flush and Close reported, which name no datagram.
	failures              [len(statusNames)]int
	cancels               int // in progress
	canceledAt            stamp
	heldBackAt, clearedAt stamp
}

// plain reports whether the flow may have had only Linux's protocol.
func (f *flow) plain() bool {
	h := f.from.process.host
	return h != f.peer && (h.plain || f.peer.plain)
}

// limited reports whether the flow may have had a link without replay and atomics.
func (f *flow) limited() bool {
	p := f.from.process
	return p.host != f.peer && (!p.emulates || f.peer.limitedUntil > p.bootedAt)
}

type message struct {
	id               int
	flow             *flow
	payload          []byte
	notify, gathered bool
	op               *operation
	borrowed         []byte // a copy of the payload, if the engine is not to copy it
	// lifetime, unless it is 0, is how long after begunAt it expires.
	lifetime time.Duration
	begunAt  time.Time

	// begun is the start of the call that sent it, or of the run of calls.
	begun, acceptedAt stamp
	rejected          bool
	// settled means that a Flush or Close which covered it has returned.
	settled, notified bool
	status            endpoint.Status

	// It first reached the queue of a socket of receiver, and left that between
	// takenFrom and takenBy.
	receiver, lastReceiver *process
	takenFrom, takenBy     stamp
}

func (m *message) String() string {
	text := fmt.Sprintf("#%d %v>%v (%d B)", m.id, m.flow.from.addr, m.flow.to, len(m.payload))
	if m.op != nil {
		text += " with " + m.op.String()
	}
	if m.borrowed != nil {
		text += ", borrowed,"
	}
	if m.lifetime != 0 {
		text += fmt.Sprint(" that expires after ", m.lifetime)
	}
	return text
}

func (m *message) outgoing(flags endpoint.Flags) endpoint.Outgoing {
	out := endpoint.Outgoing{To: m.flow.to, Flags: flags, Token: uint64(m.id)}
	if out.Data = m.payload; m.gathered {
		out.Data, out.More = m.payload[:len(m.payload)/3], [][]byte{m.payload[len(m.payload)/3:]}
	}
	if m.borrowed != nil {
		out.Data, out.More, out.Flags = m.borrowed, nil, out.Flags|endpoint.Borrow
	}
	if m.notify {
		out.Flags |= endpoint.Notify
	}
	if m.op != nil {
		out.Transfer = &m.op.Transfer
	}
	if m.lifetime != 0 {
		out.Expiry = m.expiry()
	}
	return out
}

// queues reports whether m is meant for a socket's queue.
func (m *message) queues() bool {
	return m.flow.to.Port != wire.PingPort && (m.op == nil || !m.op.Silent)
}

func (s *socket) findFlow(to address.Socket) *flow {
	for _, f := range s.flows {
		if f.to == to {
			return f
		}
	}
	return nil
}

func (w *world) flowTo(s *socket, to address.Socket) *flow {
	to = w.nameOf(s, to)
	f := s.findFlow(to)
	if f == nil {
		f = &flow{from: s, to: to, alias: w.aliases[to.Node()]}
		if f.client != nil {
			f.peer = f.client.host
		} else {
			f.peer = w.hostAt(to.IP)
		}
		s.flows, w.flows = append(s.flows, f), append(w.flows, f)
	}
	return f
}

// newMessage returns one of about the given size, or nil if the socket could not send it.
func (w *world) newMessage(r *rand.Rand, s *socket, to address.Socket, size int, op *operation) *message {
	if !w.reaches(s, to) {
		return nil
	}
	f := w.flowTo(s, to)
	m := &message{id: len(w.messages), flow: f, notify: r.IntN(4) > 0, gathered: r.IntN(4) == 0, op: op}
	if m.queues() {
		for w.labels[w.labelOf(s.addr, to, size)] != nil {
			size++
		}
		if size > min(s.writeBuffer, wire.MaxPayload) {
			return nil
		}
		m.payload, w.labels[w.labelOf(s.addr, to, size)] = someNoise(r, size), m
	}
	if len(m.payload) > buffer.MaxPacked && r.IntN(2) == 0 {
		m.borrowed = bytes.Clone(m.payload)
	}
	f.messages, w.messages = append(f.messages, m), append(w.messages, m)
	return m
}

// identify returns the message that s got, or nil for a pong and for what a rogue sent.
func (w *world) identify(s *socket, from address.Socket, size int) *message {
	m := w.labels[w.labelOf(from, s.addr, size)]
	switch {
	case from.Port == wire.PingPort && size == 0:
		s.pongs++
	case m != nil:
		w.checkNames(m, s, from)
	case from.IP != w.rogue:
		w.failf("whole: %v got %d bytes that %v never sent", s.addr, size, from)
	}
	return m
}

func (w *world) checkWhole(m *message, in endpoint.Incoming) {
	if want := m.payload[:min(len(m.payload), len(in.Data))]; !bytes.Equal(in.Data[:in.N], want) {
		w.failf("whole: %v arrived with other bytes", m)
	}
}

// arrived records that m has left the queue of s, in a call that began at the given time.
func (w *world) arrived(m *message, s *socket, call stamp) {
	f := m.flow
	// Linux's protocol cannot keep a restarted peer from getting a repeat.
	if m.receiver != nil && (!f.plain() || m.lastReceiver == s.process && !f.peer.forgetful) {
		w.failf("once: %v arrived twice", m)
	}
	if m.lastReceiver = s.process; m.receiver != nil {
		return
	}
	m.receiver, m.takenFrom, m.takenBy = s.process, call, w.now()
	if c := (connection{s.process, f.from.tos}); f.from.process.met[c] == 0 && m.begun > f.peer.restartedAt {
		f.from.process.met[c] = m.takenBy
	}
	w.checkInTime(m)
	s.heardFrom(f.from)
	if m.op != nil {
		w.operationArrived(m)
	}
}

// mayFail reports whether anything has happened that could give m a status.
func (m *message) mayFail(status endpoint.Status) bool {
	f := m.flow
	s, peer := f.from, f.peer
	switch status {
	case endpoint.Refused:
		slot := int(f.to.Port) - firstPort
		return slot >= portCount || slot >= 0 && peer.unboundUntil[slot] > m.begun
	case endpoint.PeerRestarted:
		met := s.process.met[connection{peer.process, s.tos}]
		return peer.forgetful || s.process.host.client.mayHaveLapsed() || peer.restartedAt > s.process.bootedAt && (f.plain() || s.process.spreads || met < peer.restartedAt || met > m.begun)
	case endpoint.Canceled:
		return f.cancels > 0 || f.canceledAt > m.begun
	case endpoint.Undelivered:
		return s.closing
	case endpoint.RemoteError:
		return m.op != nil && m.op.mayBeRefused(s.process)
	case endpoint.Expired:
		return m.expired()
	case endpoint.Unreachable: // no socket here holds enough for that
		return false
	case endpoint.ClientGone:
		return f.mayFindClientGone()
	case endpoint.NoClients: // all peers of clients take them
		return false
	case endpoint.KernelLimit:
		return m.op != nil && f.limited() && (m.op.atomic != nil || len(m.op.local.buf) > wire.MaxPayload)
	}
	return m.op != nil && f.limited()
}

// excuses returns the errors with which the send of m may fail, however long it waits.
func (w *world) excuses(m *message) (allowed []error) {
	if m.flow.peer.restartedAt != 0 || time.Since(w.history.start) >= peerTimeout { // it may be taken for down
		allowed = append(allowed, endpoint.ErrUnreachable)
	}
	if m.mayFail(endpoint.Unsupported) {
		allowed = append(allowed, endpoint.ErrNoRDMA)
	}
	if m.mayFail(endpoint.KernelLimit) {
		allowed = append(allowed, endpoint.ErrKernelLimit)
	}
	if m.expired() {
		allowed = append(allowed, endpoint.ErrExpired)
	}
	return allowed
}

var statusNames = [...]string{
	endpoint.Delivered: "delivered", endpoint.Refused: "refused", endpoint.PeerRestarted: "peer restarted",
	endpoint.Canceled: "canceled", endpoint.Undelivered: "undelivered", endpoint.RemoteError: "remote error",
	endpoint.Dropped: "dropped", endpoint.Unsupported: "unsupported", endpoint.Expired: "expired",
	endpoint.Unreachable: "unreachable", endpoint.KernelLimit: "kernel limit",
	endpoint.ClientGone: "client gone", endpoint.NoClients: "no clients",
}

// isFinal reports whether a status rules out that the datagram arrived. The
// other failures leave that open.
func isFinal(status endpoint.Status) bool {
	switch status {
	case endpoint.Refused, endpoint.RemoteError, endpoint.Unsupported, endpoint.KernelLimit, endpoint.Expired:
		return true
	}
	return false
}

func (w *world) notified(s *socket, n endpoint.Notification) {
	if n.News != 0 {
		w.told(s, n.Peer.Node(), n.News)
		return
	}
	f := s.findFlow(n.Peer)
	if f != nil && n.Uncongested {
		w.logf("%v hears that %v is clear", s.addr, n.Peer)
		f.clearedAt = w.now()
		return
	}
	if n.Token >= uint64(len(w.messages)) || w.messages[n.Token].flow != f {
		w.failf("notification: %v got %+v, for nothing that it sent", s.addr, n)
		return
	}
	m := w.messages[n.Token]
	w.logf("notified of %v: %s", m, statusNames[n.Status])
	if !m.notify || m.notified {
		w.failf("notification: %v got one too many", m)
	}
	m.retire()
	if w.ended(m, n.Status); n.Status == endpoint.Delivered {
		if w.checkInTime(m); m.op != nil && !m.op.illegal {
			m.op.reclaim()
		}
	}
}

// ended records the fate that the sender of m was told.
func (w *world) ended(m *message, status endpoint.Status) {
	if m.notified, m.status = true, status; status == endpoint.Delivered {
		return
	}
	if m.flow.from.process.tally.failed++; !m.mayFail(status) {
		w.failf("needless failure: %v ended as %q, for which there was no cause", m, statusNames[status])
	}
}

func (w *world) reported(s *socket, failures []endpoint.Failure) {
	for _, failure := range failures {
		name := statusNames[failure.Status]
		w.logf("%v is told of %d to %v: %s", s.addr, failure.Count, failure.To, name)
		s.process.tally.failed += uint64(failure.Count)
		f := s.findFlow(failure.To)
		if f == nil {
			w.failf("needless failure: %v sent nothing to %v", s.addr, failure.To)
			continue
		}
		f.failures[failure.Status] += failure.Count
		candidates := count(f.messages, func(m *message) bool { return !m.notified && !m.rejected && m.mayFail(failure.Status) })
		if f.failures[failure.Status] > candidates {
			w.failf("needless failure: %d from %v to %v ended as %q, and only %d had cause",
				f.failures[failure.Status], s.addr, f.to, name, candidates)
		}
	}
}

func count(messages []*message, matches func(*message) bool) (n int) {
	for _, m := range messages {
		if matches(m) {
			n++
		}
	}
	return n
}

// settled records that all which s had sent by the given time has its fate.
func (w *world) settled(s *socket, by stamp) {
	for _, f := range s.flows {
		for _, m := range f.messages {
			if m.acceptedAt != 0 && m.acceptedAt < by {
				m.settled = true
				m.retire()
			}
		}
	}
}

// checkFlow is for when all has drained.
func (w *world) checkFlow(f *flow) {
	w.checkOrder(f)
	if !f.from.closing && f.heldBackAt > f.clearedAt {
		w.failf("drain: %v never heard that %v is clear", f.from.addr, f.to)
	}
	// Of the datagrams whose fate was not told by name, these may be among the
	// failures, and these must be.
	var unnamed, absent int
	var missing []*message
	for _, m := range f.messages {
		lost := m.queues() && m.receiver == nil && !m.mayVanish()
		switch {
		case m.rejected:
			if m.receiver != nil || m.notified {
				w.failf("once: %v went out although its send failed", m)
			}
		case m.notified && m.status == endpoint.Delivered && lost:
			w.failf("silent loss: %v was said to be delivered", m)
		case m.notified && isFinal(m.status) && m.receiver != nil:
			w.failf("needless failure: %v arrived, and ended as %q", m, statusNames[m.status])
		case m.notified:
		case m.notify && !f.from.closing:
			w.failf("notification: %v got none", m)
		default:
			if unnamed++; m.receiver == nil {
				absent++
			}
			// A killed program reads neither its notifications nor its failures.
			if lost && m.settled && (!m.notify || !f.from.killed) {
				missing = append(missing, m)
			}
		}
	}
	var failed, final int
	for status, n := range f.failures {
		if failed += n; isFinal(endpoint.Status(status)) {
			final += n
		}
	}
	if len(missing) > failed {
		w.failf("silent loss: %d failures were reported, and these did not arrive: %v", failed, missing)
	}
	if failed > unnamed || final > absent {
		w.failf("needless failure: of %d from %v to %v, %d did not arrive, but the reports by status were %v",
			unnamed, f.from.addr, f.to, absent, f.failures)
	}
}

// mayVanish reports whether m met what Linux's protocol has no words for.
func (m *message) mayVanish() bool {
	return m.flow.plain() && (m.mayFail(endpoint.Refused) || m.mayFail(endpoint.PeerRestarted))
}

// checkOrder compares only calls that did not overlap.
func (w *world) checkOrder(f *flow) {
	arrived := slices.DeleteFunc(slices.Clone(f.messages), func(m *message) bool { return m.receiver == nil })
	for _, a := range arrived {
		for _, b := range arrived {
			sentFirst := a.begun == b.begun && a.id < b.id || a.acceptedAt < b.begun
			takenLast := b.takenBy < a.takenFrom || b.takenFrom == a.takenFrom && b.takenBy < a.takenBy
			if sentFirst && takenLast && (a.receiver == b.receiver || !f.plain()) {
				w.failf("order: %v overtook %v", b, a)
				return
			}
		}
	}
}

// checkDrained looks at a process whose calls have all returned.
func (w *world) checkDrained(p *process) {
	state := p.node.State(true)
	for _, s := range state.Sockets {
		if s.Unread != 0 || s.Unacknowledged != 0 || s.Congested {
			w.failf("drain: %v is left with %+v", p.host.addr, s)
		}
	}
	if len(state.Datagrams) > 0 {
		w.failf("drain: %v is left with %+v", p.host.addr, state.Datagrams)
	}
}

// checkRemains looks at a process that has ended.
func (w *world) checkRemains(p *process, state engine.State, graceful bool) {
	if regions := p.node.Regions().Regions(0, math.MaxUint32); len(regions) > 0 || len(state.Sockets) > 0 {
		w.failf("leak: %v left regions %v and sockets %v", p.host.addr, regions, state.Sockets)
	}
	if w.rogue.IsValid() {
		return // there was traffic that the checker did not see
	}
	counters := state.Counters
	counted := tally{accepted: counters["send_queued"] - counters["send_atomic"], abandoned: p.tally.abandoned, read: counters["recv_delivered"], discarded: counters["recv_drop_unread"]}
	for name, n := range counters {
		w.counters[name] += n
		if strings.HasPrefix(name, "send_fail_") {
			counted.failed += n
		}
	}
	if !graceful || counted.failed-p.tally.failed <= p.tally.abandoned {
		counted.failed = p.tally.failed
	}
	if counted != p.tally || counters["recv_queued"] != counted.read+counted.discarded {
		w.failf("counters: %v saw %+v, and counted %+v of %d queued", p.host.addr, p.tally, counted, counters["recv_queued"])
	}
	if n := counters["conn_drop_protocol"]; n > 0 {
		w.failf("protocol: %v accused its peers %d times", p.host.addr, n)
	}
}
