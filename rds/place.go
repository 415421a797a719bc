package rds

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"

	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/rds/tcp"
)

// A node's place is its IP address, or [hostaddr.Wildcard], and its link port. It is
// how this process and others find the node.

// local is an address to bind, as a program wrote it.
type local struct {
	Addr
	// freeLinkPort stands for @0.
	freeLinkPort bool
}

// resolveLocal reads a host and what may follow it, such as "@20001".
func resolveLocal(host string, port uint16, suffix string) (l local, err error) {
	l.IP, l.Port = hostaddr.Wildcard, port
	l.Node, err = parseNodeID(suffix)
	l.freeLinkPort = suffix != "" && l.Node == 0
	if err == nil && strings.TrimSpace(host) != "" {
		l.IP, err = hostaddr.Resolve(host)
	}
	if l.IP.IsUnspecified() {
		l.IP = hostaddr.Wildcard
	}
	if err == nil && l.Node.IsDrawn() {
		err = syserr.Errorf(syscall.EINVAL, "@%v names a connection of some node, and cannot be bound; give a link port, or @0 for a free one", l.Node)
	}
	return l, err
}

// place returns that of the node for addr.
func (c *Config) place(addr Addr) netip.AddrPort {
	return netip.AddrPortFrom(addr.IP, cmp.Or(addr.Node.LinkPort(), c.Port, DefaultPort))
}

// describePlace is for an error message.
func describePlace(place netip.AddrPort) string {
	text := place.Addr().String()
	if place.Addr().IsUnspecified() {
		text = "every address"
	}
	if place.Port() != DefaultPort {
		text += fmt.Sprint(" with link port ", place.Port())
	}
	return text
}

// overlap reports whether two nodes cannot both run.
func overlap(a, b netip.AddrPort) bool {
	return a.Port() == b.Port() && (a.Addr() == b.Addr() || a.Addr().IsUnspecified() || b.Addr().IsUnspecified())
}

// withLinkPort calls start for l or, if that leaves its link port open, for free ones.
func withLinkPort[T any](l local, start func(Addr) (T, error)) (result T, err error) {
	if !l.freeLinkPort {
		return start(l.Addr)
	}
	// Another process may take the port between the two steps.
	const attempts = 8
	for range attempts {
		var port uint16
		port, err = tcp.FreePort(l.IP)
		if err != nil {
			break
		}
		l.Node = NodeID(port)
		result, err = start(l.Addr)
		if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	return result, err
}

// nodeFor returns the node of this process that serves addr, or nil. It is called with running.mu.
func (c *Config) nodeFor(addr Addr) *Node {
	place := c.place(addr)
	found := cmp.Or(running.nodes[place], running.nodes[netip.AddrPortFrom(hostaddr.Wildcard, place.Port())])
	if found != nil || addr.Node != 0 || c.Port != 0 {
		return found
	}
	// Whoever names no port at all gets the one that another call has set in Config.Port.
	for _, n := range running.nodes {
		if n.place == netip.AddrPortFrom(addr.IP, n.config.Port) && (found == nil || n.place.Port() < found.place.Port()) {
			found = n
		}
	}
	return found
}

// lockNodes takes running.mu, at a time when no node that is in the way of addr is
// stopping, and returns the one that serves it, if any.
func (c *Config) lockNodes(addr Addr) *Node {
	for {
		running.mu.Lock()
		found := c.nodeFor(addr)
		var stopping *Node
		for _, n := range running.nodes {
			if n.stopping && (n == found || overlap(n.place, c.place(addr))) {
				stopping = n
			}
		}
		if stopping == nil {
			return found
		}
		running.mu.Unlock()
		<-stopping.stopped
	}
}

// hasNode reports whether a node of this process serves addr.
func (c *Config) hasNode(addr Addr) bool {
	n := c.lockNodes(addr)
	running.mu.Unlock()
	return n != nil
}

// checkVacant returns an error if a node of this process is in the way. It is called with running.mu.
func checkVacant(place netip.AddrPort) error {
	for taken := range running.nodes {
		switch {
		case taken != place && place.Addr().IsUnspecified() && overlap(taken, place):
			return syserr.Errorf(syscall.EADDRINUSE, "this process already has a node on %v, which a wildcard would include; "+
				"start only the wildcard, or give it another link port", describePlace(taken))
		case overlap(taken, place):
			return syserr.Errorf(syscall.EADDRINUSE,
				"this process already has a node on %v; share it through Listen, close it first, or choose another link port", describePlace(taken))
		}
	}
	return nil
}
