//go:build linux && !gords_portable

package client

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/pace"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/memory/arena"
)

const (
	// dialPatience is how long a node may take to accept the shared memory.
	dialPatience = 10 * time.Second
	// exitPatience is how long a node that hung up with no farewell may take to exit.
	exitPatience = 2 * time.Second
)

// Options say which node to attach to, and how.
type Options struct {
	// Node is the IP address to bind, which a wildcard may serve, and the node's link port.
	Node netip.AddrPort
	Port uint16
	// RefuseIDs keeps datagrams whose source has an ID from the port.
	RefuseIDs bool
	// Embedded also accepts a node that is part of another program.
	Embedded bool
	// Reattach makes the port outlive its node, and bind again on the next one.
	Reattach bool
	// Accept, if set, judges the settings of each node before a port of it is bound.
	Accept   control.Acceptor
	Spin     time.Duration
	BusyPoll bool
}

// Port is a port of a node in another process.
//
// Locks are taken in this order: the turn of a destination or of those who receive, the
// calling turn, sendMu, recvMu, the ledger's, the lender's. Only turns are held while
// waiting for the node. Ringing a bell, which never blocks, is done under any of them.
type Port struct {
	options Options
	addr    address.Socket
	// closeMargin is how long past its linger time Close waits for the node, and
	// revokeAfter how long Unregister does.
	closeMargin, revokeAfter time.Duration

	// current is replaced with sendMu and recvMu, and is one of its own users.
	current atomic.Pointer[attachment]
	closed  atomic.Bool
	// refusal is why the next node will not have the port.
	refusal atomic.Pointer[error]
	linger  atomic.Int64

	pace                        pace.Pace // guarded by spinning
	waiters                     [shm.Topics]wait.Queue
	readDeadline, writeDeadline limit
	// Of the calls that wait for a datagram or a notification, only one each listens to the bell.
	receiving, notified turn

	lender   arena.Lender
	ledger   ledger
	expected expectations

	// restoring is held while the next node gets the settings, and comes before all other locks.
	restoring sync.Mutex

	sendMu   sync.Mutex
	peer     shm.Address
	settings map[endpoint.Option]int64
	target   bothForms // of the last send

	_      shm.Gap
	recvMu sync.Mutex
	// unread holds, as their user, the attachments that have not been read to the end.
	unread []*attachment
	source bothForms // of the last receive
}

// bothForms spares a run of datagrams the conversion of their address.
type bothForms struct {
	addr   address.Socket
	packed shm.Address
}

var _ endpoint.Port = (*Port)(nil)

// Dial binds a port of another process's node. Where there is none to attach to,
// the error matches [control.ErrNoNode] or [control.ErrUntrusted].
func Dial(options Options) (*Port, error) {
	p := &Port{
		options: options, closeMargin: 5 * time.Second, revokeAfter: time.Second,
		pace: pace.New(options.Spin, options.BusyPoll), receiving: newTurn(), notified: newTurn(),
		settings: map[endpoint.Option]int64{},
	}
	p.readDeadline.Wake, p.writeDeadline.Wake = p.readDeadline.passed.WakeAll, p.writeDeadline.passed.WakeAll
	p.initLender()
	p.ledger.init(p.zone(), &p.lender)
	p.linger.Store(int64(endpoint.DefaultLinger))
	a, err := p.dial(options.Port)
	if err != nil {
		return nil, err
	}
	p.addr = a.addr
	p.install(a)
	go p.supervise(a)
	return p, nil
}

// enter returns the current attachment, for the caller to leave, unless the port is closed.
func (p *Port) enter() (*attachment, error) {
	for !p.closed.Load() {
		a := p.current.Load()
		entered := a.enter()
		if entered {
			return a, nil
		}
	}
	return nil, net.ErrClosed
}

// failure returns why no attachment will follow a, which is down, or nil if one may.
func (p *Port) failure(a *attachment) error {
	if !p.options.Reattach || a.expelled() {
		return a.reason()
	}
	if refusal := p.refusal.Load(); refusal != nil {
		return *refusal
	}
	return nil
}

// attached calls do with the current attachment, and again with each next one for
// as long as it finds them down. If pending is set, it returns the flags and the expiry
// of what waits meanwhile. With DontWait, that is ErrFull.
func (p *Port) attached(w patience, pending func() (endpoint.Flags, time.Time), do func(*attachment) error) error {
	for {
		a, err := p.enter()
		if err != nil {
			return err
		}
		err = do(a)
		if !errors.Is(err, errDown) {
			a.leave()
			return err
		}
		var flags endpoint.Flags
		if pending != nil {
			flags, w.end = pending()
			w.late = endpoint.ErrExpired
		}
		if flags&endpoint.DontWait != 0 && p.failure(a) == nil && p.current.Load() == a {
			err = endpoint.ErrFull
		} else {
			err = a.awaitPort(w, func() bool { return p.superseded(a) })
		}
		if err == nil {
			err = p.failure(a)
		}
		a.leave()
		if err != nil {
			return err
		}
	}
}

// superseded reports whether there is no point in waiting for a's successor any longer.
func (p *Port) superseded(a *attachment) bool { return p.current.Load() != a || p.failure(a) != nil }

// call has the node carry out r, however long that takes.
func (p *Port) call(r *request) error {
	return p.attached(untilClose(), nil, func(a *attachment) error { return a.call(untilClose(), r) })
}

// callUnlessDown is call for what the end of a node has done anyway.
func (p *Port) callUnlessDown(w patience, c shm.Call) error {
	return p.attached(w, nil, func(a *attachment) error {
		err := a.call(w, &request{Call: c})
		if errors.Is(err, errDown) {
			return p.failure(a)
		}
		return err
	})
}

// Addr implements [endpoint.Port].
func (p *Port) Addr() address.Socket { return p.addr }

func (p *Port) zone() string { return p.options.Node.Addr().Zone() }

func (p *Port) pack(to address.Socket) shm.Address {
	packed := shm.Pack(to)
	if zone := to.IP.Zone(); zone != "" && zone != p.zone() && to.IP.IsLinkLocalUnicast() {
		packed.Valid = shm.OtherLink
	}
	return packed
}

// Connect implements [endpoint.Port].
func (p *Port) Connect(peer address.Socket) error {
	return p.call(&request{Call: shm.Call{Op: shm.OpConnect, To: p.pack(peer)}})
}

// Cancel implements [endpoint.Port].
func (p *Port) Cancel(to address.Socket) error {
	return p.callUnlessDown(untilClose(), shm.Call{Op: shm.OpCancel, To: p.pack(to)})
}

// Set implements [endpoint.Port].
func (p *Port) Set(option endpoint.Option, value int64) error {
	c := shm.Call{Op: shm.OpSet, Option: option, Value: uint64(value)}
	switch {
	case option == endpoint.ReadBuffer, option == endpoint.WriteBuffer, option == endpoint.Timestamps, option == endpoint.TOS:
		return p.setOrKeep(c)
	case option != endpoint.Linger || value < 0:
		return p.call(&request{Call: c})
	}
	// This is how a program hastens Close, so it must not wait for a node that is
	// stopped or away. Close tells the node again.
	p.linger.Store(value)
	if err := p.callUnlessDown(briefly(p.revokeAfter), c); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return nil
}

// setOrKeep does not wait for a node that is away, but leaves the option to the next.
func (p *Port) setOrKeep(c shm.Call) error {
	if err := c.Option.Check(int64(c.Value)); err != nil {
		return err
	}
	return p.attached(untilClose(), nil, func(a *attachment) error {
		err := a.call(untilClose(), &request{Call: c})
		if !errors.Is(err, errDown) {
			return err
		}
		p.restoring.Lock()
		defer p.restoring.Unlock()
		if p.superseded(a) {
			return err
		}
		p.remember(&c)
		return nil
	})
}

// remember keeps what the node has accepted, for sends and for the next node.
func (p *Port) remember(c *shm.Call) {
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	if c.Op == shm.OpConnect {
		p.peer, p.target = c.To, bothForms{packed: c.To}
	} else if c.Option != endpoint.CheckRegion {
		p.settings[c.Option] = int64(c.Value)
	}
}

// SetReadDeadline implements [endpoint.Port].
func (p *Port) SetReadDeadline(t time.Time) error { return p.setDeadline(&p.readDeadline, t) }

// SetWriteDeadline implements [endpoint.Port].
func (p *Port) SetWriteDeadline(t time.Time) error { return p.setDeadline(&p.writeDeadline, t) }

func (p *Port) setDeadline(d *limit, t time.Time) error {
	if p.closed.Load() {
		return net.ErrClosed
	}
	d.Set(t)
	return nil
}

// Close implements [endpoint.Port].
func (p *Port) Close() ([]endpoint.Failure, error) {
	wasClosed := p.closed.Swap(true)
	if wasClosed {
		return nil, net.ErrClosed
	}
	p.ledger.reports.Closed.Store(true)
	// The plain calls do not enter. They look at closed under these locks.
	p.sendMu.Lock()
	p.recvMu.Lock()
	a, unread := p.current.Load(), p.unread
	p.unread = nil
	a.incoming.SealAll()
	p.recvMu.Unlock()
	p.sendMu.Unlock()
	defer a.leave()
	for _, old := range unread {
		old.leave()
	}
	p.readDeadline.Set(time.Time{})
	p.writeDeadline.Set(time.Time{})
	p.wake(shm.TopicPort)

	err := p.closeAttachment(a)
	return p.ledger.reports.TakeFailures(), err
}

// closeAttachment returns when the node can touch no lent memory any more.
func (p *Port) closeAttachment(a *attachment) error {
	linger := time.Duration(p.linger.Load())
	w := briefly(max(linger, linger+p.closeMargin)).pastClose()
	settle := func(w patience) bool { return a.awaitPort(w, a.settled.Load) == nil }

	r := request{Call: shm.Call{Op: shm.OpClose, Value: uint64(linger)}}
	err := a.call(w, &r)
	switch {
	case r.answered:
		a.conn.Close()
		settle(forever())
		return err
	case !errors.Is(err, errDown):
		err = a.frozen()
	case p.failure(a) == nil: // the node's last report is due
		if settle(w) {
			return nil
		}
		err = a.frozen()
	default:
		err = a.nodesReason()
		if a.regionsEnded.Load() {
			p.lender.EndRegions()
		}
		if p.lender.Lending() && settle(w) {
			return err
		}
	}

	a.setDown()
	_ = a.calling.take(a, forever()) // every call returns at once now
	defer a.calling.give()
	if !p.lender.Lending() {
		a.conn.Close()
		return err
	}
	// The node may yet say that it has let go, and the pages can be reused.
	_ = a.conn.CloseWrite()
	return errors.Join(err, p.lender.RevokeAll())
}
