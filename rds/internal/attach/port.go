package attach

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/arena"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/pace"
)

const (
	defaultLinger = 3 * time.Second
	// closeMargin is how long past its linger time Close waits for the node.
	closeMargin = 5 * time.Second
)

// Options say which node to attach to, and how.
type Options struct {
	// Node is its IP address and the TCP port of its links.
	Node netip.AddrPort
	Port uint16
	// Embedded also accepts a node that is part of another program.
	Embedded bool
	Spin     time.Duration
	BusyPoll bool
}

// Port is a port of a node in another process.
type Port struct {
	addr netip.AddrPort
	node control.Node
	conn *net.UnixConn
	bell bell
	// listened is closed when the goroutine that listens to the bell has ended.
	listened chan struct{}

	memory []byte
	shared *shared
	// users counts those who may touch memory, the open port among them. The last unmaps it.
	users          atomic.Int64
	closed, hungUp atomic.Bool
	linger         atomic.Int64

	pace                        pace.Pace // guarded by spinning
	sleepers                    sleepers
	readDeadline, writeDeadline deadline

	// calling is held for a whole call, and guards the reply and the fields
	// below. Whoever finds it taken sleeps until it is released.
	calling   atomic.Bool
	contended atomic.Bool
	calls     uint64
	arenas    map[uint32]bool // those that the node has mapped
	// quietAt is one more than the count of events when there was last no notification.
	quietAt atomic.Uint64

	// sendMu and recvMu are taken after calling, and never held across a wait.
	sendMu sync.Mutex
	out    producer
	peer   address
	target bothForms // of the last send
	credit credit

	_      gap
	recvMu sync.Mutex
	in     consumer
	taken  uint64
	source bothForms // of the last receive
}

// bothForms spares a run of datagrams the conversion of their address.
type bothForms struct {
	addr   netip.AddrPort
	packed address
}

var _ endpoint.Port = (*Port)(nil)

// Dial binds a port of another process's node. Where there is none to attach to,
// the error matches [control.ErrNoNode] or [control.ErrUntrusted].
func Dial(options Options) (*Port, error) {
	conn, node, number, err := control.Attach(options.Node, options.Port, layoutVersion, options.Embedded)
	if err != nil {
		return nil, err
	}
	p := &Port{
		addr: netip.AddrPortFrom(options.Node.Addr(), number), node: node, conn: conn,
		listened: make(chan struct{}), pace: pace.New(options.Spin, options.BusyPoll), arenas: map[uint32]bool{},
	}
	if err := p.share(); err != nil {
		conn.Close()
		return nil, fmt.Errorf("attach to %v: %w", node, err)
	}
	p.users.Store(1)
	p.linger.Store(int64(defaultLinger))
	go p.listen()
	// A first call proves that the node has taken the memory.
	if err := p.Set(endpoint.Linger, int64(defaultLinger)); err != nil {
		_, _ = p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Port) share() (err error) {
	if p.bell, err = newBell(p.conn); err != nil {
		return err
	}
	memory, fd, err := arena.Create("gords-socket", sharedSize)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := p.sendDescriptor(fd); err != nil {
		return errors.Join(err, unix.Munmap(memory))
	}
	s := overlay[shared](memory)
	p.memory, p.shared = memory, s
	p.out.cursor = cursor{data: s.sendRing[:], own: &s.sendHead, peer: &s.sendTail}
	p.in.cursor = cursor{data: s.recvRing[:], own: &s.recvTail, peer: &s.recvHead}
	return nil
}

func (p *Port) sendDescriptor(fd int) error {
	_, _, err := p.conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil)
	return err
}

func (p *Port) listen() {
	defer close(p.listened)
	var strokes [64]byte
	for !p.hungUp.Load() {
		if _, err := p.conn.Read(strokes[:]); err != nil {
			p.hungUp.Store(true)
		}
		p.sleepers.wake()
	}
}

// lost explains why the node has hung up.
func (p *Port) lost() error {
	if p.shared.expelled.Load() != 0 {
		return p.corrupt()
	}
	return endpoint.Errorf(syscall.ENETDOWN,
		"%v has stopped, and what it had not delivered is lost; close the socket and Listen again", p.node)
}

func (p *Port) corrupt() error {
	return endpoint.Errorf(syscall.EPROTO, "the memory that the socket shares with %v is corrupt; "+
		"look for a stray write in this program, then close the socket and Listen again", p.node)
}

// enter keeps the shared memory mapped until leave, unless the port is closed.
func (p *Port) enter() error {
	for !p.closed.Load() {
		if n := p.users.Load(); n > 0 && p.users.CompareAndSwap(n, n+1) {
			return nil
		}
	}
	return net.ErrClosed
}

func (p *Port) leave() {
	if p.users.Add(-1) == 0 {
		_ = unix.Munmap(p.memory) // it is a whole mapping
	}
}

// rouse has the node look at the shared memory.
func (p *Port) rouse() {
	if p.shared.asleep.Load() != 0 && p.shared.asleep.Swap(0) != 0 {
		p.bell.ring()
	}
}

// Addr implements [endpoint.Port].
func (p *Port) Addr() netip.AddrPort { return p.addr }

func (p *Port) zone() string { return p.addr.Addr().Zone() }

// pack checks the one thing about an address that the node cannot see.
func (p *Port) pack(to netip.AddrPort) (address, error) {
	if ip := to.Addr(); ip.Zone() != "" && ip.Zone() != p.zone() && ip.IsLinkLocalUnicast() {
		return address{}, endpoint.Errorf(syscall.EINVAL,
			"%v is not on the link of %v; listen on a link-local address with the same zone", ip, p.addr.Addr())
	}
	return packAddress(to), nil
}

// Connect implements [endpoint.Port].
func (p *Port) Connect(peer netip.AddrPort) error {
	to, err := p.pack(peer)
	if err != nil {
		return err
	}
	return p.call(untilClose(), &request{call: call{op: opConnect, to: to}}, func(_ *reply, err error) {
		if err == nil {
			p.sendMu.Lock()
			defer p.sendMu.Unlock()
			p.peer, p.target = to, bothForms{packed: to}
		}
	})
}

// Cancel implements [endpoint.Port].
func (p *Port) Cancel(to netip.AddrPort) error {
	packed, err := p.pack(to)
	if err != nil {
		return err
	}
	return p.call(untilClose(), &request{call: call{op: opCancel, to: packed}}, nil)
}

// Set implements [endpoint.Port].
func (p *Port) Set(option endpoint.Option, value int64) error {
	r := request{call: call{op: opSet, option: option, value: uint64(value)}}
	return p.call(untilClose(), &r, func(_ *reply, err error) {
		if err == nil && option == endpoint.Linger {
			p.linger.Store(value)
		}
	})
}

// SetReadDeadline implements [endpoint.Port].
func (p *Port) SetReadDeadline(t time.Time) error { return p.setDeadline(&p.readDeadline, t) }

// SetWriteDeadline implements [endpoint.Port].
func (p *Port) SetWriteDeadline(t time.Time) error { return p.setDeadline(&p.writeDeadline, t) }

func (p *Port) setDeadline(d *deadline, t time.Time) error {
	if p.closed.Load() {
		return net.ErrClosed
	}
	d.set(t, &p.sleepers)
	return nil
}

// Flush implements [endpoint.Port].
func (p *Port) Flush(ctx context.Context) (failures []endpoint.Failure, err error) {
	r := request{call: call{op: opStartFlush}}
	err = p.insist(p.writing(ctx), 0, &r, func(answer *reply, _ error) {
		r.op, r.value = opResumeFlush, answer.value
		failures = answer.takeFailures(p.zone())
	})
	return failures, err
}

// Close implements [endpoint.Port].
func (p *Port) Close() (failures []endpoint.Failure, err error) {
	if p.closed.Swap(true) {
		return nil, net.ErrClosed
	}
	defer p.leave()
	// The plain calls do not enter. They look at closed under these locks.
	for _, mu := range []*sync.Mutex{&p.sendMu, &p.recvMu} {
		mu.Lock()
		mu.Unlock() //nolint:staticcheck // it waits for whoever is inside
	}
	p.readDeadline.set(time.Time{}, &p.sleepers)
	p.writeDeadline.set(time.Time{}, &p.sleepers)
	p.sleepers.wake()

	// Hanging up ends every wait, so a frozen node cannot hold Close for ever.
	linger := time.Duration(p.linger.Load())
	timer := time.AfterFunc(max(linger, linger+closeMargin), func() { p.conn.Close() })
	err = p.exchange(patience{ctx: context.Background(), pastClose: true}, &request{call: call{op: opClose}},
		func(answer *reply, _ error) { failures = answer.takeFailures(p.zone()) })
	if !timer.Stop() && err != nil {
		err = fmt.Errorf("%v %w", p.node, control.ErrFrozen)
	}
	p.conn.Close()
	<-p.listened
	return failures, err
}
