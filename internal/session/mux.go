package session

import (
	"cmp"
	"context"
	"errors"
	"net"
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
	Name       byte // on the wire
	MaxPayload int
	// Valid reports whether d is well formed. Only such datagrams get further.
	Valid func(d *Datagram) bool
	// Open takes up or refuses an exchange that a peer has started. It may return
	// work, which may block, and is done without a hand-off if possible.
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

// Mux owns a socket. Unexported methods in this package are called with its lock, unless
// they take that themselves or say otherwise.
type Mux struct {
	// These count the datagrams that were dropped, and the exchanges and sessions turned away.
	Malformed, Stray, Refused atomic.Uint64

	socket   *rds.Socket
	protocol Protocol
	// stopped ends, with the reason as its cause, when the socket is of no more use.
	// Closed ends with it, or sooner if Close leaves the socket to finish sending.
	stopped, closed  context.Context
	stop, markClosed context.CancelCauseFunc
	closeOnce        func() error
	brief            atomic.Pointer[context.Context]
	// asking is held from a question to the node until its answer has been acted on. No
	// caller waits for it, and it comes before mu.
	asking sync.Mutex

	// mu guards the fields below, and those of every peer, Session, Delivery and Waiter.
	// No other lock of this package or its users is taken under it.
	mu                  sync.Mutex
	deferred            []func()
	err                 error // once set, no session begins
	lingering           bool  // Close has returned, and the socket closes when it owes nothing
	peers               map[rds.Addr]*peer
	nodes               map[rds.Addr]map[*peer]bool // the same, by their address with port 0
	backlog, maxBacklog int                         // datagrams, for all peers
	expected            map[uint64]func(error)      // notifications, by token
	lastToken           uint64
	reader
	clock
}

// New takes over socket. Nothing is received before Start.
func New(socket *rds.Socket, protocol Protocol) *Mux {
	m := &Mux{
		socket: socket, protocol: protocol, maxBacklog: maxBacklog, clock: newClock(cmp.Or(max(protocol.Timeout, 0), defaultTimeout)),
		peers: map[rds.Addr]*peer{}, nodes: map[rds.Addr]map[*peer]bool{}, expected: map[uint64]func(error){},
	}
	m.stopped, m.stop = context.WithCancelCause(context.Background())
	m.closed, m.markClosed = context.WithCancelCause(m.stopped)
	m.readCtx, m.interrupt = context.WithCancel(context.Background())
	m.closeOnce, m.vacant.L = sync.OnceValue(m.close), &m.mu
	m.in.Buffer = make([]byte, HeaderLen+protocol.MaxPayload)
	return m
}

// Start begins to serve the socket.
func (m *Mux) Start() {
	_ = m.socket.SetDeadline(time.Time{}) // a receive meets the error again
	go m.standBy()
	go m.takeNotifications()
}

// Addr returns the socket's address.
func (m *Mux) Addr() rds.Addr { return m.socket.Addr() }

// Stopped returns a context that ends when the Mux has closed or its socket has
// failed. Its cause says which.
func (m *Mux) Stopped() context.Context { return m.closed }

// later has f called by unlock.
func (m *Mux) later(f func()) { m.deferred = append(m.deferred, f) }

func (m *Mux) unlock() {
	deferred := m.deferred
	m.deferred = nil
	m.mu.Unlock()
	for _, f := range deferred {
		f()
	}
}

// Dial returns a session with the socket at to that is ready for [Session.Open].
// It waits with w, until ctx ends. The caller sees to it that this wakes w.
func (m *Mux) Dial(ctx context.Context, to rds.Addr, w *Waiter) (*Session, error) {
	to.IP = to.IP.Unmap()
	if to.Port == 0 || !to.IP.IsValid() {
		return nil, &net.AddrError{Err: "the peer needs an IP address and a port other than 0", Addr: to.String()}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.err == nil && ctx.Err() == nil {
		p := m.peer(to)
		if p.dialled == nil {
			p.dialled = p.newSession(randomSession())
			go p.dialled.greet(kindHello, m.socket.Redial)
		}
		s, change := p.dialled, p.waiters.Ticket()
		if s.confirmed && s.verdict == nil && !s.inDoubt() && s.HasRoom() {
			s.activeAt = m.now
			return s, nil
		}
		if s.confirmed && s.verdict == nil && s.inDoubt() { // what waits here can be failed as never sent
			m.mu.Unlock()
			node, _ := m.socket.Redial(ctx, to) // without an answer, the timeout decides
			m.mu.Lock()
			if node.Err != nil {
				return nil, node.Err
			}
		}
		m.await(change, w)
		if alias, ok := errors.AsType[aliasError](s.err); ok {
			to = alias.addr
		} else if errors.Is(s.err, errSilent) || !s.confirmed && s.err != nil && !errors.Is(s.err, ErrNotOpened) {
			return nil, s.err
		}
	}
	return nil, cmp.Or(ctx.Err(), m.err)
}
