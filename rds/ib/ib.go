//go:build linux && !gords_portable

// Package ib carries RDS over InfiniBand and RoCE, as Linux's rds_rdma does.
//
// Each link is one reliable connected queue pair, set up through rdma_cm. The
// package loads libibverbs and librdmacm when it is first used, and needs cgo.
//
// It is a part of package rds, and may change with any release.
package ib

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
)

const (
	// maxHandshakes is how many requests are answered at a time; the others wait.
	maxHandshakes = 64
	acceptTimeout = 10 * time.Second
)

// Config describes the transport of one node.
type Config struct {
	// Addr is the node's address, which must be on an RDMA device. An unspecified one
	// stands for all addresses of one device: the first that has any.
	Addr netip.Addr
	// Port is the link port of this node and its peers. Zero and 16385 mean Linux's
	// ports of rdma_cm: 18634 for IPv4 and 16385 for IPv6.
	Port uint16
	// ListenPort, if it is set, replaces Port for this node.
	ListenPort uint16
	// DialOnly means that the node accepts no links.
	DialOnly bool
	// SendSlots and RecvSlots are the sizes of each queue pair, from 4 to 4096.
	// Zero means 128. A link gets less if the device has no room for them, and
	// one between gords nodes uses at most 16 receives.
	SendSlots, RecvSlots int
	// Logger receives the device's faults, and the reason if it holds no keys.
	// Nil means silence.
	Logger *zap.Logger
	// Distrust, if set, is kept at the reason why the device is not trusted with
	// keys: nil until it has been tried, and empty if it is trusted.
	Distrust *atomic.Pointer[string]
	// Provider stands in for this host's devices in the project's tests.
	Provider verbs.Provider
	// Addresses stands in for the list of its addresses.
	Addresses func() ([]netip.Addr, error)
}

// service is the transport.
type service struct {
	config   Config
	local    netip.Addr // by which the device was opened
	size     ringSize
	handler  transport.Handler
	domain   *domain
	keys     *keys
	logger   *zap.Logger
	counters *counters
	// handshakes has a token for each request that is being answered.
	handshakes chan struct{}

	ctx     context.Context
	cancel  context.CancelCauseFunc
	running sync.WaitGroup // the goroutines that call the handler
	close   func() error
}

// Listen starts accepting links, and reports them to handler. It fails at once,
// with the cause and its remedy, if RDMA cannot work at the address.
func Listen(config Config, handler transport.Handler) (transport.Transport, error) {
	s, err := listen(config, handler)
	if err != nil {
		return nil, err
	}
	return s, nil
}

func listen(config Config, handler transport.Handler) (*service, error) {
	config.Addr = config.Addr.Unmap()
	if config.Addresses == nil {
		config.Addresses = hostAddresses
	}
	s := &service{
		config: config, handler: handler, handshakes: make(chan struct{}, maxHandshakes),
		size: ringSize{cmp.Or(config.SendSlots, defaultSlots), cmp.Or(config.RecvSlots, defaultSlots)},
	}
	if !config.Addr.IsValid() {
		return nil, fmt.Errorf("RDMA needs an address of this host: %w", unix.EINVAL)
	}
	if min(s.size.sends, s.size.recvs) < minSlots || max(s.size.sends, s.size.recvs) > maxSlots {
		return nil, fmt.Errorf("%v: %w (each must be from %d to %d)", s.size, unix.EINVAL, minSlots, maxSlots)
	}
	device, err := s.openDevice()
	if err != nil {
		return nil, err
	}
	s.domain = newDomain(device)
	s.logger = cmp.Or(config.Logger, zap.NewNop()).With(zap.String("device", s.domain.attributes.Name))
	s.size = s.size.atMost(s.domain.attributes.MaxWork)
	listener, err := s.bind()
	if err != nil {
		_ = s.domain.release()
		return nil, err
	}
	s.counters = &counters{handler: handler}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	s.keys = newKeys(s.domain, newWindows(s))
	s.close = sync.OnceValue(s.stop)
	distrust := cmp.Or(config.Distrust, new(atomic.Pointer[string]))
	distrust.Store(nil)
	s.running.Go(func() { s.proveKeys(distrust) })
	select {
	case <-s.keys.judged:
	case <-time.After(proofWait):
	}
	if listener != nil {
		s.startServing(listener)
	}
	s.running.Go(s.watchDevice)
	return s, nil
}

// bind returns the listener of s.local, or nil if the node only dials.
func (s *service) bind() (verbs.Listener, error) {
	// Better to know now than to refuse each peer.
	trial, err := s.domain.newBuffers(s.size.baseBytes())
	if err != nil {
		return nil, fmt.Errorf("no room for one RDMA connection: %w", err)
	}
	err = trial.Close()
	if err != nil || s.config.DialOnly {
		return nil, err
	}
	return s.openListener(s.local)
}

// serve closes the listener when ctx ends.
func (s *service) serve(ctx context.Context, listener verbs.Listener) {
	defer listener.Close()
	for {
		endpoint, data, err := listener.Next(ctx)
		if err != nil { // ctx has ended, or watchDevice reports the cause
			return
		}
		s.handshakes <- struct{}{}
		s.running.Go(func() {
			defer func() { <-s.handshakes }()
			s.answer(endpoint, data)
		})
	}
}

// watchDevice names what the device reports, which links would know only by its effects.
func (s *service) watchDevice() {
	for {
		select {
		case event := <-s.domain.device.Events():
			s.counters.add(deviceEvents, 1)
			if event.IsFault() {
				s.counters.add(deviceFaults, 1)
				s.logger.Warn("the RDMA device reports a fault", zap.Error(event))
			}
		case <-s.domain.device.Removed():
			s.handler.Lost(fmt.Errorf("%s: %w", s.domain.attributes.Name, verbs.ErrRemoved))
			return
		case <-s.ctx.Done():
			return
		}
	}
}

func (s *service) Registrar() mr.Registrar { return s.keys }

// Close releases the device as soon as the last link and registration has gone.
func (s *service) Close() error { return s.close() }

func (s *service) stop() error {
	s.cancel(net.ErrClosed)
	s.running.Wait()
	s.counters.stop()
	s.domain.sections.stop()
	s.domain.pool.stop()
	s.keys.windows.stop()
	s.keys.stop()
	return s.domain.release()
}
