package engine

import (
	"context"
	"math"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/wire"
)

const (
	defaultReadBuffer  = 4 << 20
	defaultWriteBuffer = 8 << 20
	defaultLinger      = 3 * time.Second
	maxBuffer          = 1 << 30

	firstPort = 2
	// Free ports are picked from firstEphemeral up to firstReplyPort. The rest
	// serve for confirmation pings while nobody has bound them.
	firstEphemeral = 32768
	firstReplyPort = math.MaxUint16 - math.MaxUint8
)

// Port is a bound RDS port.
type Port struct {
	node   *Node
	number uint16
	pid    int
	proxy  *Proxy // nil if the owner is in this process

	// closing means that calls fail and nothing more is received. The number
	// stays bound until the port has lingered.
	closing             bool
	lingerEnd           time.Time
	peer                netip.AddrPort
	tos                 uint8
	linger              time.Duration
	timestamps, monitor bool
	hasSent, hasPinged  bool
	hasRegistered       bool

	readBuffer, unread     int
	arrivals               sequence.Ring[arrival]
	packer                 packer
	congestedAt            time.Duration
	arrived, arrivedAtTick uint    // a count of arrivals, to notice idleness
	paused                 []*link // kernel links that wait for this port to drain
	loan                   *loan   // a blocked receiver's buffer
	taking                 Arrived

	writeBuffer, unacknowledged int
	flows                       map[netip.AddrPort]*flow
	lastFlow                    *flow
	run                         Run
	ledger

	readers, writers, notified  waitQueue
	readDeadline, writeDeadline deadline
}

var _ endpoint.Port = (*Port)(nil)

// Bind opens a port. Zero picks a free one.
func (n *Node) Bind(number uint16) (*Port, error) {
	n.mu.Lock()
	defer n.unlock()
	switch {
	case n.closing:
		return nil, net.ErrClosed
	case number == wire.ProbePort:
		return nil, endpoint.Errorf(syscall.EINVAL, "port 1 belongs to the protocol; choose one from 2 up, or 0 for a free one")
	case number == 0:
		if number = n.freePort(); number == 0 {
			return nil, endpoint.Errorf(syscall.EADDRINUSE, "all ports are bound; close some sockets")
		}
	case n.ports[number] != nil:
		return nil, endpoint.Errorf(syscall.EADDRINUSE,
			"port %d is bound by a socket of process %d; choose another, or 0 for a free one", number, n.ports[number].pid)
	}
	p := &Port{
		node: n, number: number, pid: os.Getpid(), linger: defaultLinger,
		readBuffer: defaultReadBuffer, writeBuffer: defaultWriteBuffer, flows: map[netip.AddrPort]*flow{},
	}
	n.ports[number] = p
	return p, nil
}

func (n *Node) freePort() uint16 {
	const span = firstReplyPort - firstPort
	start := firstEphemeral - firstPort + n.random.IntN(firstReplyPort-firstEphemeral)
	for i := range span {
		if number := uint16(firstPort + (start+i)%span); n.ports[number] == nil {
			return number
		}
	}
	return 0
}

func (n *Node) port(number uint16) *Port {
	if n.lastPort == nil || n.lastPort.number != number {
		n.lastPort = n.ports[number]
	}
	return n.lastPort
}

// Addr implements [endpoint.Port].
func (p *Port) Addr() netip.AddrPort { return netip.AddrPortFrom(p.node.config.Addr, p.number) }

// SetPID records which process owns the port, if it is not this one.
func (p *Port) SetPID(pid int) {
	p.node.mu.Lock()
	defer p.node.unlock()
	p.pid = pid
}

// locked runs f with the node's lock, which the caller does not hold, unless the
// port is closed.
func (p *Port) locked(f func() error) error {
	p.node.mu.Lock()
	defer p.node.unlock()
	if p.closing {
		return net.ErrClosed
	}
	return f()
}

// interrupted returns why a call cannot go on, if it cannot.
func (p *Port) interrupted(ctx context.Context, d *deadline) error {
	switch {
	case p.closing:
		return net.ErrClosed
	case d.passed:
		return os.ErrDeadlineExceeded
	}
	return ctx.Err()
}

// Connect implements [endpoint.Port].
func (p *Port) Connect(peer netip.AddrPort) error {
	return p.locked(func() (err error) {
		if peer != (netip.AddrPort{}) {
			if peer, err = p.node.destination(peer); err != nil {
				return err
			}
		}
		p.peer = peer
		return nil
	})
}

// Set implements [endpoint.Port].
func (p *Port) Set(option endpoint.Option, value int64) error {
	return p.locked(func() error { return p.set(option, value) })
}

func (p *Port) set(option endpoint.Option, value int64) error {
	if (option == endpoint.ReadBuffer || option == endpoint.WriteBuffer) && (value < 1 || value > maxBuffer) {
		return endpoint.Errorf(syscall.EINVAL, "a buffer of %d bytes is out of range; choose from 1 byte to 1 GiB", value)
	}
	switch option {
	case endpoint.ReadBuffer:
		p.readBuffer = int(value)
		p.updateCongestion()
	case endpoint.WriteBuffer:
		p.writeBuffer = int(value)
		p.node.wakeAll(&p.writers)
	case endpoint.Linger:
		if value < 0 {
			return endpoint.Errorf(syscall.EINVAL, "linger time is negative; give 0 not to linger")
		}
		p.linger = time.Duration(value)
	case endpoint.TOS:
		if p.hasSent && uint8(value) != p.tos {
			return endpoint.Errorf(syscall.EINVAL, "the socket has sent with TOS %d; set it before the first send", p.tos)
		}
		p.tos = uint8(value)
	case endpoint.Timestamps:
		p.timestamps = value != 0
	case endpoint.CongestionMonitor:
		p.monitor = value != 0
	default:
		return endpoint.Errorf(syscall.ENOPROTOOPT, "option %d is unknown; the node may be of an older release", option)
	}
	return nil
}

// SetReadDeadline implements [endpoint.Port].
func (p *Port) SetReadDeadline(t time.Time) error {
	return p.locked(func() error { p.readDeadline.set(p, t); return nil })
}

// SetWriteDeadline implements [endpoint.Port].
func (p *Port) SetWriteDeadline(t time.Time) error {
	return p.locked(func() error { p.writeDeadline.set(p, t); return nil })
}

type deadline struct {
	at     time.Time
	timer  *time.Timer
	passed bool
}

func (d *deadline) set(p *Port, t time.Time) {
	d.at = t
	left := time.Until(t)
	d.passed = !t.IsZero() && left <= 0
	switch {
	case d.passed:
		p.wakeCalls()
		fallthrough
	case t.IsZero():
		stopTimer(d.timer)
	case d.timer == nil:
		// Setting it anew copes with a call that was already due for an earlier time.
		d.timer = p.node.after(left, func() { d.set(p, d.at) })
	default:
		d.timer.Reset(left)
	}
}

func stopTimer(t *time.Timer) {
	if t != nil {
		t.Stop()
	}
}

func (p *Port) wakeCalls() {
	p.node.wakeAll(&p.readers)
	p.node.wakeAll(&p.writers)
	p.node.wakeAll(&p.notified)
}

// Close implements [endpoint.Port].
func (p *Port) Close() (failures []endpoint.Failure, err error) {
	err = p.locked(func() error {
		p.beginClose()
		failures = p.finishClose(context.Background())
		return nil
	})
	return failures, err
}

func (p *Port) beginClose() {
	p.closing, p.lingerEnd = true, time.Now().Add(p.linger)
	p.readDeadline.set(p, time.Time{})
	p.writeDeadline.set(p, time.Time{})
	if p.loan != nil && p.loan.link != nil { // or its datagram could go to the next owner of the number
		p.loan.link.returnLoan()
	}
	for p.arrivals.Len() > 0 {
		p.node.count(recvDropUnread)
		p.dequeue().block.release()
	}
	p.updateCongestion()
	p.wakeCalls()
	p.askAcks()
}

// finishClose lingers, at most until ctx ends, and releases the port. It unlocks.
func (p *Port) finishClose(ctx context.Context) []endpoint.Failure {
	ctx, cancel := context.WithDeadline(ctx, p.lingerEnd)
	defer cancel()
	for p.unacknowledged > 0 && ctx.Err() == nil {
		p.node.wait(ctx, &p.writers, nil)
	}
	p.release()
	for ; p.notifications.Len() > 0; p.notifications.Pop() {
		if n := p.notifications.At(0); n.Status != endpoint.Delivered {
			p.recordFailure(n.Peer, n.Status)
		}
	}
	return p.takeFailures()
}

// release gives up all that the port holds. It may be repeated.
func (p *Port) release() {
	n := p.node
	if n.ports[p.number] != p {
		return
	}
	swept := map[*conn]bool{}
	for _, f := range p.flows {
		if c := f.route(); f.queued > 0 && !swept[c] {
			swept[c] = true
			c.withdraw(func(f *flow) bool { return f.port == p }, endpoint.Undelivered)
		}
		f.forget()
	}
	if p.hasRegistered {
		n.regions.FreeAll(p.number)
		n.revoke(func(id regionID) bool { return id.owner == p.number })
	}
	p.packer.release()
	p.readers.unwatch()
	p.writers.unwatch()
	p.notified.unwatch()
	delete(n.ports, p.number)
	n.lastPort = nil
}
