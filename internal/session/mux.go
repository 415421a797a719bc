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
	// maxUnpushed is how many receives a datagram may be held for.
	maxUnpushed = 32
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
	held             atomic.Bool // a datagram may be waiting for a push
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
		socket: socket, protocol: protocol, maxBacklog: maxBacklog,
		peers: map[rds.Addr]*peer{}, nodes: map[rds.Addr]map[*peer]bool{}, expected: map[uint64]func(error){},
	}
	timeout := cmp.Or(max(protocol.Timeout, 0), defaultTimeout)
	m.period = max(min(100*time.Millisecond, timeout/(3*heartbeatTicks)), time.Millisecond)
	m.timeoutTicks = max(int(timeout/m.period), 3*heartbeatTicks)
	m.beginTick()
	m.stopped, m.stop = context.WithCancelCause(context.Background())
	m.closed, m.markClosed = context.WithCancelCause(m.stopped)
	m.readCtx, m.interrupt = context.WithCancel(context.Background())
	m.closeOnce, m.vacant.L = sync.OnceValue(m.close), &m.mu
	m.message.Data = make([]byte, HeaderLen+protocol.MaxPayload)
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

// unlock also pushes what is held, unless a waiter or a datagram is about to add to it.
func (m *Mux) unlock() {
	if m.held.Load() && (m.waking == 0 && !m.readable || m.unpushed >= maxUnpushed) {
		m.held.Store(false)
		m.unpushed = 0
		defer m.socket.Push()
	}
	deferred := m.deferred
	m.deferred = nil
	m.mu.Unlock()
	for _, f := range deferred {
		f()
	}
}

// Open adds an exchange to the session with the socket at to, for which it waits with w
// until ctx ends. It calls begin under the lock. The caller then posts a KindOpen.
func (m *Mux) Open(ctx context.Context, to rds.Addr, w *Waiter, begin func(s *Session, id uint64) Exchange) error {
	to.IP = to.IP.Unmap()
	if to.Port == 0 || !to.IP.IsValid() {
		return &net.AddrError{Err: "the peer needs an IP address and a port other than 0", Addr: to.String()}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.err == nil && ctx.Err() == nil {
		p := m.peer(to)
		if p.dialled == nil {
			p.dialled = p.newSession(randomSession())
			go p.dialled.greet(kindHello, m.socket.Redial)
		}
		s := p.dialled
		if s.confirmed && s.verdict == nil && !s.inDoubt() && s.HasRoom() {
			s.lastID++
			s.exchanges[s.lastID] = begin(s, s.lastID)
			s.activeAt = m.now
			return nil
		}
		p.waiters[w] = true
		if s.confirmed && s.verdict == nil && s.inDoubt() { // what waits here can be failed as never sent
			m.mu.Unlock()
			node, _ := m.socket.Redial(ctx, to) // without an answer, the timeout decides
			m.mu.Lock()
			if node.Err != nil {
				delete(p.waiters, w)
				return node.Err
			}
		}
		m.wait(ctx, w)
		delete(p.waiters, w)
		if alias, ok := errors.AsType[aliasError](s.err); ok {
			to = alias.addr
		} else if errors.Is(s.err, errSilent) || !s.confirmed && s.err != nil && !errors.Is(s.err, ErrNotOpened) {
			return s.err
		}
	}
	return cmp.Or(ctx.Err(), m.err)
}
