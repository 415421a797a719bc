package session

import (
	"math"
	"time"
)

// How a sender learns that its datagrams have arrived.
//
// Each heartbeat is a receipt: it says how many datagrams of exchanges its sender has
// received. One that asks for a receipt is answered at once. The peer's node also
// acknowledges that heartbeat, which is all that comes if its program is stopped. But
// the node does the same for a program that has replaced the peer, so its word counts
// only once such a program has had time to answer with a reset.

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

// neverSent is that of a datagram that was posted after its session had ended.
const neverSent Position = math.MaxUint64

// PostData is [Session.Post] for a datagram whose loss [Mux.Close] must report.
func (s *Session) PostData(d *Datagram) Position {
	if s.ended.Load() {
		return neverSent
	}
	s.post(d)
	s.unconfirmed.Add(int64(len(d.Payload)))
	position := s.begun.Load()
	for due := s.due.Load(); due < position && !s.due.CompareAndSwap(due, position); {
		due = s.due.Load()
	}
	return Position(position)
}

// Arrived reports whether the peer is known to have all datagrams up to a position.
func (s *Session) Arrived(position Position) bool {
	s.peer.mux.mu.Lock()
	defer s.peer.mux.mu.Unlock()
	return s.arrived >= position
}

// Delivery follows what a session has posted, until it has arrived or is lost.
type Delivery struct {
	session *Session
	// It waits for all up to end, and has failed only if something up to data is lost.
	data, end Position
	// final means that it also waits for the fate of a bye or reset.
	final   bool
	settled chan struct{}
	waiter  Waiter

	// Guarded by Mux.mu. Times are values of upkeep.now.
	startedAt, settledAt int
	hasFate              bool
	fate                 error // what the peer's node said
	// asked is the least that the answer to its last question will say.
	asked    Position
	askAgain bool
	owes     bool // it counts in peer.owed
	done     bool
	err      error
}

// Deliver starts to follow all that was posted. Of that, the caller cares for what
// lies up to data.
func (s *Session) Deliver(data Position) *Delivery {
	m := s.peer.mux
	m.mu.Lock()
	d := s.newDelivery(data, Position(s.begun.Load()))
	err := s.err
	if err != nil {
		d.finish(err)
		m.mu.Unlock()
		close(d.settled)
		return d
	}
	question := d.ask()
	m.mu.Unlock()
	s.tell(kindHeartbeat, question, d.settle)
	return d
}

// newDelivery is called with Mux.mu held, like the unexported methods of Delivery.
func (s *Session) newDelivery(data, end Position) *Delivery {
	d := &Delivery{session: s, data: data, end: end, settled: make(chan struct{}), startedAt: s.peer.mux.now, owes: data > s.arrived}
	if d.owes {
		s.peer.owed++
	}
	return d
}

// Wait returns nil once the peer's node has the data. It waits for as long as the peer
// is heard from, and after that returns [ErrStillSending].
func (d *Delivery) Wait() error {
	s, m := d.session, d.session.peer.mux
	m.mu.Lock()
	defer m.mu.Unlock()
	for !d.done {
		again, question := d.askAgain && s.err == nil, uint64(0)
		if again {
			question = d.ask()
		}
		m.mu.Unlock()
		if again {
			s.tell(kindHeartbeat, question, nil)
		}
		m.Wait(&d.waiter)
		m.mu.Lock()
	}
	return d.err
}

// Settled is closed when the socket holds none of the datagrams any more.
func (d *Delivery) Settled() <-chan struct{} { return d.settled }

// ask returns the Value of a heartbeat that asks for a receipt.
func (d *Delivery) ask() uint64 {
	s := d.session
	d.asked, d.askAgain = Position(s.sent.Load()), false
	s.deliveries[d] = struct{}{}
	s.asking = append(s.asking, d)
	return s.received | wantsReceipt
}

// settle takes the word of the peer's node. It is called with no lock.
func (d *Delivery) settle(fate error) {
	m := d.session.peer.mux
	m.mu.Lock()
	defer m.mu.Unlock()
	d.hasFate, d.fate, d.settledAt = true, fate, m.now
	d.discharge()
	d.review()
	close(d.settled)
}

// noteReceipt is called with Mux.mu held.
func (s *Session) noteReceipt(position Position) {
	if position > s.arrived {
		s.arrived, s.progressAt = position, s.peer.mux.now
	}
	if s.arrived >= Position(s.due.Load()) {
		s.unconfirmed.Store(0)
	}
	for len(s.asking) > 0 && s.asking[0].asked <= s.arrived {
		d := s.asking[0]
		s.asking[0], s.asking = nil, s.asking[1:]
		d.review()
		if !d.done { // its question overtook a datagram of another goroutine
			d.askAgain = true
			s.peer.mux.wake(&d.waiter)
		}
	}
}

// review ends the wait if its result is known, or if the peer has been silent.
func (d *Delivery) review() {
	s, m := d.session, d.session.peer.mux
	allowed := min(patience+time.Duration(min(s.unconfirmed.Load(), 1<<30))*patiencePerByte, maxPatience)
	silent := m.now-max(d.startedAt, s.peer.heardAt) >= m.ticks(allowed)
	stalled := m.now-max(d.startedAt, s.progressAt) > m.timeoutTicks
	switch {
	case d.done:
	case s.arrived >= d.end && (d.hasFate || !d.final):
		d.finish(nil)
	case d.hasFate && m.now-d.settledAt <= m.ticks(answerTime):
	case d.hasFate && d.fate == nil:
		s.noteArrival(d)
	case d.hasFate:
		d.finish(d.fate)
	case (silent || stalled) && d.final && s.arrived >= d.data:
		d.finish(nil) // the peer will find out by itself that we are gone
	case silent || stalled:
		d.conclude(ErrStillSending)
	}
}

// noteArrival acts on the word of the peer's node, which nobody has contradicted.
func (s *Session) noteArrival(d *Delivery) {
	d.finish(nil)
	s.noteReceipt(max(d.end, d.asked))
}

// finish ends the wait for good. An error is none if the data had arrived before it.
func (d *Delivery) finish(err error) {
	if err != nil && d.session.arrived < d.data {
		err = &lossError{err}
	} else {
		err = nil
	}
	d.discharge()
	d.conclude(err)
}

func (d *Delivery) conclude(err error) {
	d.done, d.err = true, err
	delete(d.session.deliveries, d)
	d.session.peer.mux.wake(&d.waiter)
}

func (d *Delivery) discharge() {
	if d.owes {
		d.owes = false
		d.session.peer.owed--
	}
}
