//go:build linux && !gords_portable

package ib

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/verbs"
)

// Linux's ports in rdma_cm's TCP port space, which stand for its one TCP port.
const (
	portIPv4 = 18634
	portIPv6 = 16385
)

// addressCheck is how often a wildcard looks for addresses that have come or gone.
const addressCheck = 2 * time.Second

// linkPort replaces 0 with the default.
func (s *service) linkPort(port uint16) uint16 {
	return cmp.Or(port, s.config.Port, wire.DefaultLinkPort)
}

// rdmaPort returns where the node with a link port listens on ip.
func rdmaPort(ip netip.Addr, linkPort uint16) netip.AddrPort {
	switch {
	case linkPort != wire.DefaultLinkPort:
		return netip.AddrPortFrom(ip, linkPort)
	case ip.Is4():
		return netip.AddrPortFrom(ip, portIPv4)
	}
	return netip.AddrPortFrom(ip, portIPv6)
}

// hostAddresses leaves out those that every interface has, or that no device can have.
func hostAddresses() (ips []netip.Addr, err error) {
	addrs, err := net.InterfaceAddrs()
	for _, addr := range addrs {
		prefix, err := netip.ParsePrefix(addr.String())
		if err == nil && prefix.Addr().IsGlobalUnicast() {
			ips = append(ips, prefix.Addr())
		}
	}
	return ips, err
}

// openDevice sets s.local, and returns its device. A wildcard takes the first that has an address.
func (s *service) openDevice() (verbs.Device, error) {
	provider := cmp.Or(s.config.Provider, verbs.System())
	candidates := []netip.Addr{s.config.Addr}
	err := fmt.Errorf("%w: this host has only loopback and link-local addresses", verbs.ErrUnavailable)
	if s.config.Addr.IsUnspecified() {
		var listErr error
		candidates, listErr = s.config.Addresses()
		err = cmp.Or(listErr, err)
	}
	for _, s.local = range candidates {
		var device verbs.Device
		device, err = provider.Open(s.local)
		if !errors.Is(err, verbs.ErrUnavailable) {
			return device, err
		}
	}
	return nil, err
}

// source returns the local address for a link to peer, and the device's view of it.
func (s *service) source(local, peer netip.Addr) (_ netip.Addr, _ verbs.Origin, err error) {
	switch {
	case !s.config.Addr.IsUnspecified():
		local = s.local
	case !local.IsValid():
		local, err = hostaddr.Source(peer)
		if err != nil {
			return local, nil, err
		}
	}
	if !peer.IsValid() || peer.Is4() != local.Is4() {
		return local, nil, fmt.Errorf("RDMA from %v to %v: %w (use one address family)", local, peer, unix.EAFNOSUPPORT)
	}
	origin, err := s.origin(local)
	return local, origin, err
}

func (s *service) origin(local netip.Addr) (verbs.Origin, error) {
	if local == s.local {
		return s.domain.device, nil
	}
	return s.domain.device.At(local)
}

func (s *service) openListener(local netip.Addr) (verbs.Listener, error) {
	origin, err := s.origin(local)
	if err != nil {
		return nil, err
	}
	address := rdmaPort(local, s.linkPort(s.config.ListenPort))
	listener, err := origin.Listen(address.Port())
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return nil, fmt.Errorf("listen for RDMA on %v: %w (the kernel's rds_rdma or another process holds the port; "+
			"see \"rdma resource show cm_id\", and stop it or give all nodes another port)", address, err)
	case err != nil:
		return nil, fmt.Errorf("listen for RDMA on %v: %w", address, err)
	}
	return listener, nil
}

// followAddresses brings served up to date with the device's other addresses.
func (s *service) followAddresses(served map[netip.Addr]context.CancelFunc) {
	present, err := s.config.Addresses()
	if err != nil {
		return
	}
	for ip, stop := range served {
		if !slices.Contains(present, ip) {
			stop()
			delete(served, ip)
		}
	}
	for _, ip := range present {
		if ip == s.local || served[ip] != nil {
			continue
		}
		listener, err := s.openListener(ip)
		if err != nil { // as for each address of another card, whose peers use TCP
			continue
		}
		ctx, stop := context.WithCancel(s.ctx)
		served[ip] = stop
		s.running.Go(func() { s.serve(ctx, listener) })
	}
}

// startServing takes over the listener of s.local.
func (s *service) startServing(first verbs.Listener) {
	s.running.Go(func() { s.serve(s.ctx, first) })
	if !s.config.Addr.IsUnspecified() {
		return
	}
	served := map[netip.Addr]context.CancelFunc{}
	s.followAddresses(served)
	s.running.Go(func() {
		for sleep(s.ctx, addressCheck) {
			s.followAddresses(served)
		}
	})
}
