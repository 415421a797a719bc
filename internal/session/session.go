package session

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"sync/atomic"

	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/rds"
)

// Session is a time during which two sockets both remember each other. Only the
// side that dialled it opens exchanges.
type Session struct {
	peer     *peer
	envelope envelope // of what we send
	ended    atomic.Bool
	// Of the datagrams of exchanges, sent counts those that are sure to precede the next
	// post, and begun those that may. Due is the Position of the last from PostData.
	sent, begun, due atomic.Uint64
	// unconfirmed is about how many bytes PostData has taken since all had last arrived.
	unconfirmed atomic.Int64

	// Guarded by Mux.mu.
	confirmed bool  // the peer has the session too
	err       error // why it ended
	exchanges map[uint64]Exchange
	lastID    uint64
	received  uint64 // datagrams of exchanges
	health

	arrived    Position // as far as the peer has confirmed
	progressAt int      // when that last grew
	// deliveries are being waited for. Asking has those whose answer is still to come,
	// in the order of their questions.
	deliveries map[*Delivery]struct{}
	asking     []*Delivery
}

func randomSession() uint64 { return rand.Uint64() &^ 1 }

// Remote returns the peer's address.
func (s *Session) Remote() rds.Addr { return s.peer.addr }

// Open adds x under a new ID, which it returns. The caller then posts a datagram of
// KindOpen.
func (s *Session) Open(x Exchange) (id uint64, err error) {
	s.peer.mux.mu.Lock()
	defer s.peer.mux.mu.Unlock()
	if s.err != nil {
		return 0, ErrNotOpened
	}
	s.lastID++
	s.exchanges[s.lastID] = x
	return s.lastID, nil
}

// Accept adds x under the ID that the peer chose, unless the session has ended.
func (s *Session) Accept(id uint64, x Exchange) bool {
	s.peer.mux.mu.Lock()
	defer s.peer.mux.mu.Unlock()
	if s.err == nil {
		s.exchanges[id] = x
	}
	return s.err == nil
}

// Remove forgets an exchange. An accepted one posts its last datagram first: when
// a session ends with none left, the peer takes those without an answer as never
// taken up.
func (s *Session) Remove(id uint64) {
	s.peer.mux.mu.Lock()
	defer s.peer.mux.mu.Unlock()
	delete(s.exchanges, id)
}

// Post sends d, or keeps a copy to send as soon as the socket takes it. Datagrams
// leave in the order in which calls of Post returned. If one cannot, the session
// ends. Those who send more than a few bytes first see to [Session.HasRoom].
func (s *Session) Post(d *Datagram) {
	if !s.ended.Load() {
		s.post(d)
	}
}

func (s *Session) post(d *Datagram) {
	s.begun.Add(1)
	s.peer.post(s.envelope, d, nil, nil)
	s.sent.Add(1)
}

// PostAfter carries out op and then sends d. Its failure does not end the session.
// The memory of op is borrowed until done is called, which must not block.
func (s *Session) PostAfter(op *rds.RDMA, d *Datagram, done func(error)) {
	if s.ended.Load() {
		done(errReset)
		return
	}
	s.begun.Add(1)
	s.peer.post(s.envelope, d, op, func(err error) {
		if err == nil {
			s.sent.Add(1)
		} else {
			s.begun.Add(^uint64(0))
		}
		done(err)
	})
}

// HasRoom reports whether all that was posted to the peer has gone to the socket.
func (s *Session) HasRoom() bool { return !s.peer.backlogged.Load() }

// AwaitRoom waits until the session has room or has ended, or w is woken.
func (s *Session) AwaitRoom(w *Waiter) error { return s.await(w, (*Session).HasRoom) }

// ready reports whether an exchange may begin. One that waits while the peer is in
// doubt can be failed as never sent.
func (s *Session) ready() bool { return s.confirmed && !s.inDoubt() && s.HasRoom() }

// await waits once for the peer's state to change, unless done holds.
func (s *Session) await(w *Waiter, done func(*Session) bool) error {
	m := s.peer.mux
	m.mu.Lock()
	defer m.mu.Unlock()
	if s.err == nil && !done(s) {
		entry := wait.Entry{Waker: waker{m, w}}
		s.peer.waiters.Ticket().Add(&entry)
		m.mu.Unlock()
		m.Wait(w)
		m.mu.Lock()
		entry.Remove()
	}
	return s.err
}

// tell posts a datagram of the session's own.
func (s *Session) tell(kind Kind, value uint64, done func(error)) {
	d := Datagram{Kind: kind, Value: value}
	if kind != kindReset {
		d.ID = s.sent.Load()
	}
	s.peer.post(s.envelope, &d, nil, done)
}

// probe is tell for a peer whose port may refuse the datagram.
func (s *Session) probe(kind Kind) {
	s.tell(kind, 0, func(err error) {
		var ended endings
		s.peer.mux.mu.Lock()
		switch {
		case err == nil || s.err != nil:
		case s.confirmed:
			s.suspect(errReset)
		case errors.Is(err, rds.ErrRefused):
			s.end(errRefused, &ended)
		default: // the hello may have gone to a process that has since been replaced
			s.end(ErrNotOpened, &ended)
		}
		s.peer.mux.mu.Unlock()
		ended.report()
	})
}

// end closes the session and takes it from its peer. It is called with Mux.mu held.
func (s *Session) end(err error, ended *endings) {
	p := s.peer
	if p.dialled == s {
		p.dialled = nil
	} else {
		p.accepted = nil
	}
	s.close(err, ended)
	for d := range s.deliveries {
		d.finish(err)
	}
	s.asking = nil
}

// close fails the exchanges, and admits no more. It is called with Mux.mu held.
func (s *Session) close(err error, ended *endings) {
	s.err = cmp.Or(s.err, err)
	s.ended.Store(true)
	for _, x := range s.exchanges {
		*ended = append(*ended, ending{x.Fail, err})
	}
	s.exchanges = nil
	s.peer.waiters.WakeAll()
}

// endings are the calls to make once Mux.mu is released.
type endings []ending

type ending struct {
	tell func(error)
	err  error
}

func (all endings) report() {
	for _, e := range all {
		e.tell(e.err)
	}
}

func ignore(error) {}
