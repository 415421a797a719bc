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
	"errors"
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

// Linux's ports in rdma_cm's TCP port space.
const (
	portIPv4 = 18634
	portIPv6 = 16385
)

const (
	// maxHandshakes is how many requests are answered at a time; the others wait.
	maxHandshakes = 64
	acceptTimeout = 10 * time.Second
)

// Config describes the transport of one node.
type Config struct {
	// Addr is the node's address, which must be on an RDMA device.
	Addr netip.Addr
	// Port is the rdma_cm port of this node and its peers. Zero means Linux's:
	// 18634 for IPv4 and 16385 for IPv6.
	Port uint16
	// SendSlots and RecvSlots are the sizes of each queue pair, from 4 to 4096.
	// Zero means 128. A link gets less if the device has no room for them.
	SendSlots, RecvSlots int
	// Logger receives the device's faults, and the reason if it holds no keys.
	// Nil means silence.
	Logger *zap.Logger
	// Distrust, if set, is kept at the reason why the device is not trusted with
	// keys: nil until it has been tried, and empty if it is trusted.
	Distrust *atomic.Pointer[string]
	// Provider stands in for this host's devices in the project's tests.
	Provider verbs.Provider
}

// service is the transport.
type service struct {
	local    netip.Addr
	port     uint16
	size     ringSize
	handler  transport.Handler
	domain   *domain
	keys     *keys
	logger   *zap.Logger
	listener verbs.Listener
	counters *counters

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
	s := &service{
		local: config.Addr.Unmap(), port: cmp.Or(config.Port, portIPv6), handler: handler,
		size: ringSize{cmp.Or(config.SendSlots, defaultSlots), cmp.Or(config.RecvSlots, defaultSlots)},
	}
	if s.local.Is4() {
		s.port = cmp.Or(config.Port, portIPv4)
	}
	if !s.local.IsValid() || s.local.IsUnspecified() {
		return nil, fmt.Errorf("RDMA needs one address of this host, not %v: %w", s.local, unix.EINVAL)
	}
	if min(s.size.sends, s.size.recvs) < minSlots || max(s.size.sends, s.size.recvs) > maxSlots {
		return nil, fmt.Errorf("%v: %w (each must be from %d to %d)", s.size, unix.EINVAL, minSlots, maxSlots)
	}
	device, err := cmp.Or(config.Provider, verbs.System()).Open(s.local)
	if err != nil {
		return nil, err
	}
	s.domain = newDomain(device)
	s.keys = newKeys(s.domain)
	s.logger = cmp.Or(config.Logger, zap.NewNop()).With(zap.String("device", s.domain.attributes.Name))
	s.size = s.size.atMost(s.domain.attributes.MaxWork)
	if err := s.bind(); err != nil {
		_ = s.domain.release()
		return nil, err
	}
	s.counters = &counters{handler: handler}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	s.close = sync.OnceValue(s.stop)
	distrust := cmp.Or(config.Distrust, new(atomic.Pointer[string]))
	distrust.Store(nil)
	s.running.Go(func() { s.proveKeys(distrust) })
	select {
	case <-s.keys.judged:
	case <-time.After(proofWait):
	}
	s.running.Go(s.serve)
	s.running.Go(s.watchDevice)
	return s, nil
}

func (s *service) bind() error {
	// Better to know now than to refuse each peer.
	trial, err := s.domain.newBuffers(s.size.bytes())
	if err != nil {
		return fmt.Errorf("no room for one RDMA connection: %w", err)
	}
	if err := trial.Close(); err != nil {
		return err
	}
	s.listener, err = s.domain.device.Listen(s.port)
	address := netip.AddrPortFrom(s.local, s.port)
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("listen for RDMA on %v: %w (the kernel's rds_rdma or another process holds the port; "+
			"see \"rdma resource show cm_id\", and stop it or give all nodes another port)", address, err)
	case err != nil:
		return fmt.Errorf("listen for RDMA on %v: %w", address, err)
	}
	return nil
}

func (s *service) serve() {
	places := make(chan struct{}, maxHandshakes)
	for {
		endpoint, data, err := s.listener.Next(s.ctx)
		if err != nil {
			if s.ctx.Err() == nil {
				s.handler.Lost(fmt.Errorf("%s: %w", s.domain.attributes.Name, err))
			}
			return
		}
		places <- struct{}{}
		s.running.Go(func() {
			defer func() { <-places }()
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
	s.domain.windows.stop()
	s.keys.stop()
	return errors.Join(s.listener.Close(), s.domain.release())
}
