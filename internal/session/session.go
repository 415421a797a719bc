package session

import (
	"cmp"
	"context"
	"crypto/x509"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/gords/gords/rds"
)

// Session is a time during which two sockets both remember each other. Only the
// side that dialled it opens exchanges.
type Session struct {
	// Revision is the peer's, and is set before the first exchange.
	Revision uint64
	// Skew is that of its hello. [Protocol.Open] may lower it.
	Skew time.Duration

	mux         *Mux
	peer        *peer
	envelope    envelope // of what we send
	ended       atomic.Bool
	certificate atomic.Pointer[x509.Certificate]
	// Of the datagrams of exchanges, sent counts those that are sure to precede the next
	// post, and begun those that may. Due is the Position of the last from PostData.
	sent, begun, due atomic.Uint64
	// unconfirmed is about how many bytes PostData has taken since all had last arrived.
	unconfirmed atomic.Int64

	greeted, confirmed bool  // we have told the peer of it, and know that the peer has it
	verdict            error // why it will end, once what has arrived is read
	err                error // why it ended
	exchanges          map[uint64]Exchange
	lastID             uint64
	received           uint64   // datagrams of exchanges
	arrived            Position // as far as the peer has confirmed
	deliveries         map[uint64]*Delivery
	// These are ticks: of the peer's last datagram, the last life of an exchange, the last
	// growth of arrived, our last heartbeat, and the verdict.
	heardAt, activeAt, progressAt, beatAt, condemnedAt int
}

func randomSession() uint64 { return rand.Uint64() &^ 1 }

// Remote returns the peer's address.
func (s *Session) Remote() rds.Addr { return s.peer.addr }

// Certificate returns that of the node that dialled an accepted session, or nil.
func (s *Session) Certificate() *x509.Certificate { return s.certificate.Load() }

var epoch = time.Now()

// Now reads this process's clock, as a hello has it.
func Now() time.Duration { return time.Since(epoch) }

// SkewOf returns our clock less a reading of the peer's. Ours runs a little slow here,
// so that the least skew is always a recent one, however the clocks drift.
func SkewOf(sent, now time.Duration) time.Duration { return now/1024*1023 - sent }

// Accept adds x under the ID that the peer chose, unless the session has ended.
func (s *Session) Accept(id uint64, x Exchange) bool {
	s.mux.mu.Lock()
	defer s.mux.mu.Unlock()
	if s.err == nil {
		s.exchanges[id] = x
	}
	return s.err == nil
}

// Remove forgets an exchange. An accepted one posts its last datagram first: when a
// session ends with none left, the peer takes those without an answer as never taken up.
func (s *Session) Remove(id uint64) {
	s.mux.mu.Lock()
	defer s.mux.unlock()
	delete(s.exchanges, id)
	s.activeAt = s.mux.now
}

// Post sends d, or keeps a copy to send as soon as the socket takes it. Datagrams
// leave in the order in which calls of Post returned. If one cannot, the session
// ends. Those who send more than a few bytes first see to [Session.HasRoom].
func (s *Session) Post(d *Datagram) bool {
	if s.ended.Load() {
		return false
	}
	s.begun.Add(1)
	s.peer.post(s.envelope, d, nil, 0)
	s.sent.Add(1)
	return true
}

// PostAfter carries out op and then sends d. Its failure does not end the session.
// The memory of op is borrowed until done is called, which must not block.
func (s *Session) PostAfter(op *rds.RDMA, d *Datagram, done func(error)) {
	s.mux.mu.Lock()
	defer s.mux.unlock()
	if s.err != nil {
		s.mux.later(func() { done(errReset) })
		return
	}
	s.begun.Add(1)
	token := s.peer.expect(func(err error) {
		if err == nil {
			s.sent.Add(1)
		} else {
			s.begun.Add(^uint64(0))
		}
		s.mux.later(func() { done(err) })
	})
	s.mux.later(func() { s.peer.post(s.envelope, d, op, token) })
}

// HasRoom reports whether all that was posted to the peer has gone to the socket.
func (s *Session) HasRoom() bool { return !s.peer.backlogged.Load() }

// AwaitRoom waits until the session has room or has ended, or as [Mux.Wait] does.
func (s *Session) AwaitRoom(ctx context.Context, w *Waiter) error {
	s.mux.mu.Lock()
	defer s.mux.mu.Unlock()
	if s.err == nil && !s.HasRoom() {
		s.peer.waiters[w] = true
		s.mux.wait(ctx, w)
		delete(s.peer.waiters, w)
	}
	return s.err
}

// tell posts a datagram of the session's own. Done, unless it is nil, learns its fate.
func (s *Session) tell(d Datagram, done func(error)) {
	if d.Kind == kindHeartbeat || d.Kind == kindBye {
		d.ID = s.sent.Load()
	}
	token := s.peer.expect(done)
	s.mux.later(func() { s.peer.post(s.envelope, &d, nil, token) })
}

// end closes the session and takes it from its peer.
func (s *Session) end(err error) {
	if p := s.peer; p.dialled == s {
		p.dialled = nil
	} else if p.accepted == s {
		p.accepted = nil
	}
	s.close(err)
	for _, d := range s.deliveries {
		d.finish(err)
	}
}

// close fails the exchanges, and admits no more.
func (s *Session) close(err error) {
	s.err = cmp.Or(s.err, err)
	s.ended.Store(true)
	for _, x := range s.exchanges {
		s.mux.later(func() { x.Fail(err) })
	}
	s.exchanges = nil
	s.peer.wakeAll()
}
