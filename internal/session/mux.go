package session

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/rds"
)

const (
	// defaultTimeout leaves a node time to replace a link that has gone silent.
	defaultTimeout = 30 * time.Second
	// maxPeers limits the sockets that may have dialled this one.
	maxPeers = 1 << 16
)

// Protocol is what a Mux carries. Its functions, and the methods of an [Exchange],
// are called with no lock of the Mux held, and must not block.
type Protocol struct {
	// Name tells the protocol from others on the wire.
	Name byte
	// MaxPayload is the length of the longest payload.
	MaxPayload int
	// Valid reports whether d is well formed. Only such datagrams get further.
	Valid func(d *Datagram) bool
	// Open takes up or refuses an exchange that a peer has started. It may return
	// work, which is then done without a hand-off if possible. Work should be brief:
	// the socket goes unread for its first millisecond or two.
	Open func(s *Session, d *Datagram) Work
	// Timeout is how long a peer may be silent. Zero means 30 s.
	Timeout time.Duration
}

// Work is what [Protocol.Open] leaves to be done.
type Work interface{ Run() }

// Exchange is one end of a stream or call.
type Exchange interface {
	// Receive is called for one datagram at a time, in order.
	Receive(d *Datagram)
	// Fail says that the session has ended.
	Fail(err error)
}

// Mux owns a socket.
type Mux struct {
	// These count the datagrams that were dropped, and the exchanges and sessions
	// that were turned away.
	Malformed, Stray, Refused atomic.Uint64

	socket   *rds.Socket
	protocol Protocol
	// stopped ends, with the reason as its cause, when the socket is of no more use.
	stopped context.Context
	stop    context.CancelCauseFunc
	// closed ends with it, or sooner if Close leaves the socket to finish sending.
	closed     context.Context
	markClosed context.CancelCauseFunc
	closeOnce  sync.Once
	closeErr   error

	// mu guards the fields below, and those of every peer, Session and Waiter. No
	// other lock of this package or its users is taken under it.
	mu                  sync.Mutex
	err                 error // once set, no session begins
	lingering           bool  // Close has returned, and the socket closes when it owes nothing
	peers               map[rds.Addr]*peer
	backlog, maxBacklog int // datagrams, for all peers
	reader
	upkeep
}

// New takes over socket. Nothing is received before Start.
func New(socket *rds.Socket, protocol Protocol) *Mux {
	m := &Mux{socket: socket, protocol: protocol, peers: map[rds.Addr]*peer{}, maxBacklog: maxBacklog}
	m.stopped, m.stop = context.WithCancelCause(context.Background())
	m.closed, m.markClosed = context.WithCancelCause(m.stopped)
	m.in.Buffer = make([]byte, HeaderLen+protocol.MaxPayload)
	m.readCtx, m.interrupt = context.WithCancel(context.Background())
	m.upkeep = newUpkeep(cmp.Or(max(protocol.Timeout, 0), defaultTimeout))
	return m
}

// Start begins to serve the socket.
func (m *Mux) Start() {
	if err := m.socket.SetDeadline(time.Time{}); err != nil {
		m.fail(err)
	}
	_ = m.socket.SetPeerMonitor(true) // an earlier rdsd has none, and then Timeout finds the dead
	m.reading = true
	go m.readInBackground()
	go m.runUpkeep()
}

// Addr returns the socket's address.
func (m *Mux) Addr() rds.Addr { return m.socket.Addr() }

// Stopped returns a context that ends when the Mux has closed or its socket has
// failed. Its cause says which.
func (m *Mux) Stopped() context.Context { return m.closed }

// Dial returns a session with the socket at to that is ready for [Session.Open].
// It waits with w, until ctx ends. The caller sees to it that this wakes w.
func (m *Mux) Dial(ctx context.Context, to rds.Addr, w *Waiter) (*Session, error) {
	to.IP = to.IP.Unmap()
	if to.Port == 0 || to.IP == (netip.Addr{}) {
		return nil, &net.AddrError{Err: "the peer needs an IP address and a port other than 0", Addr: to.String()}
	}
	for ctx.Err() == nil {
		m.mu.Lock()
		if m.err != nil {
			defer m.mu.Unlock()
			return nil, m.err
		}
		p := m.peer(to)
		s, fresh := p.dialled, p.dialled == nil
		if fresh {
			s = p.newSession(randomSession())
			p.dialled = s
		}
		s.idle = 0
		ready := s.ready()
		m.mu.Unlock()
		if ready {
			return s, nil
		}
		if fresh {
			s.probe(kindHello)
		}
		if err := s.await(w, (*Session).ready); err != nil && !errors.Is(err, ErrNotOpened) {
			return nil, err
		}
	}
	return nil, ctx.Err()
}
