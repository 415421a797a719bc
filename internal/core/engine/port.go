package engine

import (
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/account"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/syserr"
)

const (
	defaultReadBuffer = 4 << 20
	// One destination gets half of this, which must cover the 4 MiB that TCP has in
	// flight and what has arrived but is not yet acknowledged.
	defaultWriteBuffer = 12 << 20
)

// Port is a bound RDS port.
type Port struct {
	node *Node
	// local is unspecified if the port has no single address.
	local   netip.Addr
	number  uint16
	pid     atomic.Int64
	account account.Account
	inbox   *inbox.Inbox
	// retry, if the owner is in another process, stands in for waiting. It is set
	// before the first call.
	retry func(wait.Ticket)

	reads, writes calls
	monitor       atomic.Bool
	remote        atomic.Pointer[address.Socket] // never nil
	// latest is the flow that was last looked up, and unflushed the one that a
	// flush last found busy.
	latest, unflushed atomic.Pointer[path.Flow]

	// regionsMu is held to read around calls on the port's regions, and to write
	// while it ends them all. It may be held while a device works.
	regionsMu  sync.RWMutex
	hasRegions atomic.Bool
	release    func()

	loans

	// heldMu guards held. It comes after mu, and before the locks of paths.
	heldMu sync.Mutex
	held   heldFlows

	// mu guards the fields below, and comes before the locks of peers and paths.
	mu        sync.Mutex
	flows     map[address.Socket]*path.Flow // nil until the first send
	loopbacks []loopback
	tos       uint8
	linger    time.Duration
	lingerEnd time.Time
}

var _ endpoint.Port = (*Port)(nil)

func newPort(n *Node, local netip.Addr, number uint16) *Port {
	p := &Port{node: n, local: local, number: number, linger: endpoint.DefaultLinger, inbox: inbox.New(number, defaultReadBuffer, &n.inboxes, &n.counters)}
	p.account.Counters, p.inbox.Monitor.Account = &n.counters, &p.account
	p.inbox.BindTo(p.narrowed())
	p.account.Limit.Store(defaultWriteBuffer)
	p.pid.Store(int64(os.Getpid()))
	p.remote.Store(new(address.Socket))
	p.reads.Wake, p.writes.Wake = p.reads.Interrupts.WakeAll, p.writes.Interrupts.WakeAll
	p.reads.Partner, p.writes.Partner = &p.inbox.Partner, &p.inbox.Partner
	p.release = sync.OnceFunc(p.giveUpAll)
	p.initLoans()
	return p
}

// Addr implements [endpoint.Port].
func (p *Port) Addr() address.Socket {
	return address.Socket{IP: p.local, Port: p.number, ID: p.node.id}
}

// narrowed returns the port's address if its node has others, and else an invalid one.
func (p *Port) narrowed() netip.Addr {
	if p.local == p.node.config.Addr {
		return netip.Addr{}
	}
	return p.local
}

// SetPID records which process owns the port, if it is not this one.
func (p *Port) SetPID(pid int) { p.pid.Store(int64(pid)) }

// closed means that calls fail and nothing more is received. The number stays
// bound until the port has lingered.
func (p *Port) closed() bool { return p.account.Closed.Load() }

// locked runs f with the lock, unless the port is closed.
func (p *Port) locked(f func() error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed() {
		return net.ErrClosed
	}
	return f()
}

// Connect implements [endpoint.Port].
func (p *Port) Connect(peer address.Socket) error {
	return p.locked(func() (err error) {
		if peer != (address.Socket{}) {
			if peer, err = p.destination(peer); err != nil {
				return err
			}
		}
		p.remote.Store(&peer)
		p.inbox.Connect(peer)
		return nil
	})
}

// Set implements [endpoint.Port].
func (p *Port) Set(option endpoint.Option, value int64) error {
	return p.locked(func() error { return p.set(option, value) })
}

func (p *Port) set(option endpoint.Option, value int64) error {
	if err := option.Check(value); err != nil {
		return err
	}
	switch option {
	case endpoint.ReadBuffer:
		p.inbox.SetLimit(int(value))
	case endpoint.WriteBuffer:
		p.account.SetLimit(value)
	case endpoint.Linger:
		if value < 0 {
			return syserr.Errorf(syscall.EINVAL, "linger time is negative; give 0 not to linger")
		}
		p.linger = time.Duration(value)
	case endpoint.TOS:
		if p.flows != nil && uint8(value) != p.tos {
			return syserr.Errorf(syscall.EINVAL, "the socket has sent with TOS %d; set it before the first send", p.tos)
		}
		p.tos = uint8(value)
	case endpoint.Timestamps:
		p.inbox.SetTimestamps(value != 0)
	case endpoint.CongestionMonitor:
		p.monitor.Store(value != 0)
	case endpoint.PeerMonitor:
		p.inbox.Monitor.Set(value != 0)
	default:
		return syserr.Errorf(syscall.ENOPROTOOPT, "option %d is unknown; the node may be of an older release", option)
	}
	return nil
}

// SetReadDeadline implements [endpoint.Port].
func (p *Port) SetReadDeadline(t time.Time) error {
	return p.locked(func() error { p.reads.Set(t); return nil })
}

// SetWriteDeadline implements [endpoint.Port].
func (p *Port) SetWriteDeadline(t time.Time) error {
	return p.locked(func() error { p.writes.Set(t); return nil })
}
