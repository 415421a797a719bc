package peer

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/hostaddr"
)

// HostWatcher is [hostaddr.Watch], or stands in for it. It does not call changed itself.
type HostWatcher func(changed func([]hostaddr.Local)) (locals []hostaddr.Local, stop func(), err error)

// host is what a node knows of its host's addresses. It finds out only once it has a
// use for them, which a node with one address and no wildcard among its peers never has.
type host struct {
	table *Table

	mu     sync.Mutex // comes after a peer's, and before a path's task's
	locals []hostaddr.Local
	stop   func() // nil unless they are watched
	err    error  // why they cannot be
}

// watch begins that, unless it has been tried, and returns why it failed.
func (h *host) watch() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.stop != nil || h.err != nil {
		return h.err
	}
	watch := h.table.config.WatchHost
	if watch == nil {
		h.err = errors.ErrUnsupported
		return h.err
	}
	locals, stop, err := watch(h.changed)
	if err != nil {
		h.err = fmt.Errorf("this host's addresses cannot be listed: %w; allow the process netlink sockets", err)
		log := h.table.env.Log.Info
		if h.table.config.Wildcard { // a client may never meet a peer with two
			log = h.table.env.Log.Warn
		}
		log("no failover between networks", zap.Error(h.err))
		return h.err
	}
	h.stop = stop
	h.set(locals)
	return nil
}

func (h *host) close() {
	h.mu.Lock()
	stop := h.stop
	h.stop, h.err = nil, net.ErrClosed
	h.mu.Unlock()
	if stop != nil {
		stop()
	}
}

// set is called with the lock.
func (h *host) set(locals []hostaddr.Local) {
	h.locals = locals
	if !h.table.config.Wildcard {
		return
	}
	var list []netip.Addr
	for _, l := range locals {
		if l.Up && !l.Temporary && l.IP.IsGlobalUnicast() && len(list) < wire.MaxAddresses {
			list = append(list, l.IP)
		}
	}
	h.table.env.Announce(list)
}

func (h *host) changed(locals []hostaddr.Local) {
	h.mu.Lock()
	lost, gained := onlyUpIn(h.locals, locals), onlyUpIn(locals, h.locals)
	h.set(locals)
	h.mu.Unlock()
	// Each container that starts brings a link-local address, and no new way to a peer.
	mended := slices.ContainsFunc(gained, netip.Addr.IsGlobalUnicast)
	if mended || len(lost) > 0 {
		h.table.each(func(p *Peer) { p.takeHostNews(lost, mended) })
	}
}

// onlyUpIn returns the addresses that are up in a and not in b.
func onlyUpIn(a, b []hostaddr.Local) (only []netip.Addr) {
	up := map[netip.Addr]bool{}
	for _, l := range b {
		up[l.IP] = up[l.IP] || l.Up
	}
	for _, l := range a {
		if l.Up && !up[l.IP] {
			only = append(only, l.IP)
		}
	}
	return only
}

// find describes an address, and reports whether it is known to be the host's.
func (h *host) find(ip netip.Addr) (s source, owned bool) {
	s.ip = ip.WithZone("")
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, l := range h.locals {
		if l.IP == s.ip {
			return source{l.IP, l.Interface}, true
		}
	}
	return s, false
}
