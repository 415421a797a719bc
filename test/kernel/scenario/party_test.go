//go:build linux && !gords_portable

package scenario

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// Every party binds these ports. The narrow one congests after a few datagrams.
const (
	mainPort   = 4000
	narrowPort = 4001
	pingPort   = 4002

	wideBuffer   = 2 << 20
	narrowBuffer = 16 << 10
)

// Stack says which RDS a party runs, and how.
type Stack struct {
	Kernel    bool
	Transport rds.Transport
	TOS       uint8
	Lazy      bool
	Paths     int
	Wildcard  bool
	LinkPort  uint16
	Crowd     bool // bind the ports of a crowd too
	LockedKiB int  // if not 0, the party is unprivileged and may lock only this much
}

// Setup is the argument of [Party.Open].
type Setup struct {
	Stack Stack
	Addr  netip.Addr
	Seed  uint64
}

// Party is one address on one stack. Open is its first call.
type Party struct {
	node    *rds.Node // nil on the kernel's stack
	sockets map[uint16]socket
	content *content
	before  goleak.Option

	// Background work runs until Close.
	life    context.Context
	end     context.CancelFunc
	working sync.WaitGroup

	mu       sync.Mutex
	progress Progress
	stopping bool
}

// Open starts the stack and binds the ports.
func (p *Party) Open(setup Setup, _ *None) (err error) {
	p.before, p.content, p.sockets = goleak.IgnoreCurrent(), newContent(setup.Seed), map[uint16]socket{}
	p.life, p.end = context.WithCancel(context.Background())
	p.progress.Arrived = map[uint16][]int{}
	bind := bindKernel
	if stack := setup.Stack; !stack.Kernel {
		bind = p.bindGords
		logger, err := zap.NewDevelopment(zap.AddStacktrace(zap.PanicLevel), zap.WithCaller(false))
		if err != nil {
			return err
		}
		config := rds.Config{Transport: stack.Transport, Paths: stack.Paths, LazyInvalidation: stack.Lazy, Logger: logger}
		name := address.Node{IP: setup.Addr, ID: address.ID(stack.LinkPort)}
		if stack.Wildcard {
			// A kernel still dials the addresses of earlier tests.
			subnet := netip.PrefixFrom(setup.Addr, setup.Addr.BitLen()-8)
			name.IP, config.Allow = netip.IPv6Unspecified(), []netip.Prefix{subnet}
		}
		if p.node, err = rds.NewNode(name.String(), &config); err != nil {
			return err
		}
	}
	for port, readBuffer := range map[uint16]int{mainPort: wideBuffer, narrowPort: narrowBuffer, pingPort: wideBuffer} {
		if p.sockets[port], err = bind(setup, port, readBuffer); err != nil {
			return err
		}
	}
	for port := uint16(crowdPort); port < crowdPort+crowdSize && setup.Stack.Crowd && err == nil; port++ {
		p.sockets[port], err = bind(setup, port, narrowBuffer)
	}
	return err
}

// newBuffer has room to notice a datagram that is too long.
func newBuffer() []byte { return make([]byte, rds.MaxDatagram+1) }

func (p *Party) bindGords(setup Setup, port uint16, readBuffer int) (socket, error) {
	s, err := p.node.Listen(port)
	if err != nil {
		return nil, err
	}
	return &gordsSocket{s, newBuffer()},
		errors.Join(s.SetReadBuffer(readBuffer), s.SetWriteBuffer(wideBuffer), s.SetTOS(setup.Stack.TOS), s.SetLinger(0))
}

func bindKernel(setup Setup, port uint16, readBuffer int) (socket, error) {
	config := afrds.Config{Transport: afrds.TransportTCP, TOS: setup.Stack.TOS, SendBuffer: rds.MaxDatagram, ReceiveBuffer: readBuffer}
	if setup.Stack.Transport == rds.TransportRDMA {
		config.Transport = afrds.TransportRDMA
	}
	s, err := afrds.Listen(netip.AddrPortFrom(setup.Addr, port), config)
	return &kernelSocket{Socket: s, buffer: newBuffer()}, err
}

// Close stops a gords node, and fails if that leaves goroutines behind.
func (p *Party) Close(None, *None) error {
	p.end()
	p.working.Wait()
	if p.node == nil {
		return nil
	}
	var undelivered *rds.DeliveryError
	if err := p.node.Close(); err != nil && !errors.As(err, &undelivered) {
		return err
	}
	for deadline := time.Now().Add(testnet.Patience / 4); ; {
		if err := goleak.Find(p.before); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// patient returns the context for a call that must finish.
func (p *Party) patient() (context.Context, context.CancelFunc) {
	return context.WithTimeout(p.life, testnet.Patience)
}

// Ping sends one ping and waits for its answer.
func (p *Party) Ping(peer netip.Addr, _ *None) error {
	ctx, cancel := p.patient()
	defer cancel()
	to := netip.AddrPortFrom(peer, 0)
	if err := p.sockets[pingPort].send(ctx, to, nil, true); err != nil {
		return err
	}
	pong, err := p.sockets[pingPort].receive(ctx)
	if err == nil && (!sameAddr(pong.from, to) || len(pong.data) != 0) {
		return fmt.Errorf("answer of %d bytes from %v, want none from %v", len(pong.data), pong.from, to)
	}
	return err
}

// Flush waits for a gords node's acknowledgements.
func (p *Party) Flush(None, *None) error {
	ctx, cancel := p.patient()
	defer cancel()
	return p.sockets[mainPort].(*gordsSocket).Flush(ctx)
}

// FlushRegions flushes a gords node's pools.
func (p *Party) FlushRegions(None, *None) error {
	return p.sockets[mainPort].(*gordsSocket).FlushRegions()
}

// Reset breaks a gords node's link.
func (p *Party) Reset(peer netip.Addr, _ *None) error { return p.node.Reset(peer, 0) }

// State describes a gords node, or fills in the kernel's counters.
func (p *Party) State(_ None, state *rds.NodeState) error {
	if p.node != nil {
		*state = p.node.State(rds.StateQuery{Regions: true})
		return nil
	}
	counters, err := afrds.Counters()
	state.Counters = map[string]uint64{}
	for _, counter := range counters {
		state.Counters[counter.Name] = counter.Value
	}
	return err
}
