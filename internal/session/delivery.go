package session

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"time"
)

// A sender learns that its datagrams have arrived from the answer to a heartbeat behind
// them. The peer's node also acknowledges that heartbeat, which is all that comes if its
// program is stopped. But the node does the same for a program that has replaced the peer,
// so its word counts only once such a program has had time to answer with a reset.

const (
	// patience is how long a wait for a delivery outlasts the last word from the peer.
	// It is short, since net/http closes a stream on behalf of a request that has timed out.
	patience = 500 * time.Millisecond
	// Data that queues on a slow link holds up TCP's acknowledgements, and so the peer's
	// heartbeats. Each byte on its way adds to the patience, up to a limit.
	patiencePerByte, maxPatience = 30 * time.Microsecond, 2500 * time.Millisecond
	// answerTime is how long the peer's program has to speak after its node has.
	answerTime = 100 * time.Millisecond
)

// Position is a place in the order of a session's datagrams. Zero is before the first.
type Position uint64

// PostData is [Session.Post] for a datagram whose loss [Mux.Close] must report.
func (s *Session) PostData(d *Datagram) Position {
	if !s.Post(d) {
		return math.MaxUint64 // which never arrives
	}
	s.unconfirmed.Add(int64(len(d.Payload)))
	position := s.begun.Load()
	for due := s.due.Load(); due < position && !s.due.CompareAndSwap(due, position); {
		due = s.due.Load()
	}
	return Position(position)
}

// Arrived reports whether the peer is known to have all datagrams up to a position.
func (s *Session) Arrived(position Position) bool {
	s.mux.mu.Lock()
	defer s.mux.mu.Unlock()
	return s.arrived >= position
}

func (s *Session) noteReceipt(position Position) {
	if position > s.arrived {
		s.arrived, s.progressAt = position, s.mux.now
	}
	if s.arrived >= Position(s.due.Load()) {
		s.unconfirmed.Store(0)
	}
}

// Delivery follows what a session has posted, until it has arrived or is lost.
type Delivery struct {
	// Settled is closed when the socket holds none of the datagrams any more.
	Settled chan struct{}

	session *Session
	number  uint64 // which the answer repeats
	// It has failed only if something up to data is lost. All up to sent precede its heartbeat.
	data, sent           Position
	waiter               Waiter
	startedAt, settledAt int
	hasFate, owes, done  bool // owes means that it counts in peer.owed
	fate, err            error
}

// Deliver starts to follow all that was posted. Of that, the caller cares for what
// lies up to data.
func (s *Session) Deliver(data Position) *Delivery {
	s.mux.mu.Lock()
	defer s.mux.unlock()
	return s.deliver(data)
}

func (s *Session) deliver(data Position) *Delivery {
	m := s.mux
	m.lastToken++
	d := &Delivery{Settled: make(chan struct{}), session: s, number: m.lastToken, data: data, sent: Position(s.sent.Load()), startedAt: m.now}
	if s.err != nil {
		d.finish(s.err)
		close(d.Settled)
		return d
	}
	d.setOwing(data > s.arrived)
	s.deliveries[d.number] = d
	s.tell(Datagram{Kind: kindHeartbeat, Value: s.received, Payload: binary.BigEndian.AppendUint64(nil, d.number)}, func(fate error) {
		d.hasFate, d.fate, d.settledAt = true, fate, m.now
		d.setOwing(false)
		close(d.Settled)
	})
	return d
}

// Wait returns nil once the peer's node has the data. It waits for as long as the peer
// is heard from, and after that returns [ErrStillSending].
func (d *Delivery) Wait() error {
	m := d.session.mux
	m.mu.Lock()
	defer m.mu.Unlock()
	for !d.done {
		m.wait(context.Background(), &d.waiter)
	}
	return d.err
}

// review ends the wait if the word of the peer's node stands, or the peer has been silent.
func (d *Delivery) review() {
	s, m := d.session, d.session.mux
	allowed := min(patience+time.Duration(min(s.unconfirmed.Load(), 1<<30))*patiencePerByte, maxPatience)
	silent := m.now-max(d.startedAt, s.peer.heardAt) >= int(allowed/m.period)
	stalled := m.now-max(d.startedAt, s.progressAt) > m.timeoutTicks
	switch {
	case d.hasFate && m.now-d.settledAt > int(answerTime/m.period):
		d.finish(d.fate)
	case !d.hasFate && (silent || stalled):
		d.setOwing(d.data > s.arrived)
		d.conclude(ErrStillSending)
	}
}

// finish ends the wait for good. An error is none if the data had arrived before it.
func (d *Delivery) finish(err error) {
	d.setOwing(false)
	switch {
	case err == nil:
		d.session.noteReceipt(d.sent)
	case d.session.arrived < d.data:
		d.conclude(fmt.Errorf("the peer may lack some of what was sent: %w", err))
		return
	}
	d.conclude(nil)
}

func (d *Delivery) conclude(err error) {
	d.done, d.err = true, err
	delete(d.session.deliveries, d.number)
	d.session.mux.wake(&d.waiter)
}

func (d *Delivery) setOwing(owes bool) {
	if owes && !d.owes {
		d.session.peer.owed++
	} else if d.owes && !owes {
		d.session.peer.owed--
	}
	d.owes = owes
}
