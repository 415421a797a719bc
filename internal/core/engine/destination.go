package engine

import (
	"net/netip"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/syserr"
)

// checkAddr returns an error unless ip can be that of one host.
func checkAddr(ip netip.Addr) error {
	switch {
	case !ip.IsValid():
		return syserr.Errorf(syscall.EINVAL, "no IP address given")
	case ip.IsUnspecified():
		return syserr.Errorf(syscall.EINVAL, "%v is a wildcard, which can only be bound; name one address, such as 127.0.0.1", ip)
	case ip.IsMulticast() || ip == netip.AddrFrom4([4]byte{255, 255, 255, 255}):
		return syserr.Errorf(syscall.EINVAL, "%v is not one host, and RDS has no multicast; name a unicast address", ip)
	case needsZone(ip) && ip.Zone() == "":
		return syserr.Errorf(syscall.EINVAL, "%v is link-local and needs its interface; write it like %[1]v%%eth0", ip)
	}
	return nil
}

func needsZone(ip netip.Addr) bool { return ip.Is6() && ip.IsLinkLocalUnicast() }

// checkLocal returns an error unless a port of the node can have ip as its address.
func (n *Node) checkLocal(ip netip.Addr) error {
	if ip == n.config.Addr {
		return nil
	}
	err := checkAddr(ip)
	if err == nil && (!n.config.Peers.Wildcard || !hostaddr.IsOwn(ip)) {
		return syserr.Errorf(syscall.EADDRNOTAVAIL, "%v is not an address of this host; choose one that `ip address` lists", ip)
	}
	return err
}

// destination checks an address and returns it in the form that peers are known by.
func (p *Port) destination(to address.Socket) (_ address.Socket, err error) {
	n := p.node
	switch {
	case n.config.Peers.Client && p.isOwn(to.Node()):
		return to, nil
	case to.ID == address.ID(n.config.Peers.DefaultLinkPort):
		to.ID = 0
	case to.ID != 0 && to.ID.LinkPort() == 0 && !to.ID.IsDrawn():
		return to, syserr.Errorf(syscall.EINVAL, "Addr.Node is %v, which is no link port and came from no receive; leave it 0", to.ID)
	}
	to.IP = to.IP.Unmap()
	if !needsZone(to.IP) {
		to.IP = to.IP.WithZone("")
	}
	if p.local.IsUnspecified() {
		to.IP, err = n.reachFromAny(to.Node())
	} else {
		to.IP, err = reachFrom(p.local, to.IP)
	}
	if err == nil && !n.config.Peers.Allows(to.IP) && !p.isOwn(to.Node()) {
		err = syserr.Errorf(syscall.EACCES, "%v is not in the node's allow-list; add it to Config.Allow (--allow)", to.IP)
	}
	return to, err
}

// reachFrom returns ip as a socket on one address knows it.
func reachFrom(local, ip netip.Addr) (netip.Addr, error) {
	if ip.Zone() != "" && ip.Zone() != local.Zone() {
		return ip, syserr.Errorf(syscall.EINVAL, "%v is not on the link of %v; listen on a link-local address with the same zone", ip, local)
	}
	if needsZone(ip) {
		ip = ip.WithZone(local.Zone())
	}
	err := checkAddr(ip)
	if err == nil && ip.Is4() != local.Is4() {
		err = syserr.Errorf(syscall.EOPNOTSUPP,
			"one of %v and %v is IPv4 and the other IPv6; listen on an address of the peer's family", local, ip)
	}
	return ip, err
}

// reachFromAny is reachFrom for a socket with no single address. A wildcard knows
// link-local peers only by their aliases, since attached sockets have no room for a zone.
func (n *Node) reachFromAny(to address.Node) (netip.Addr, error) {
	switch {
	case !needsZone(to.IP) || !n.config.Peers.Wildcard:
		return hostaddr.Canonical(to.IP), checkAddr(to.IP)
	case to.ID.IsDrawn():
		return to.IP.WithZone(""), nil
	}
	return to.IP, syserr.Errorf(syscall.EINVAL,
		"%v is link-local, and a socket on all addresses only answers those; listen on a link-local address of that link", to.IP.WithZone(""))
}

// isOwn reports whether the port reaches a node with no link, because it is this one at
// the same address. Between two of its addresses, a wildcard has links as two nodes do.
func (p *Port) isOwn(to address.Node) bool {
	n := p.node
	return to.ID == n.id && (to.IP == p.local || p.local.IsUnspecified() && n.config.Peers.Wildcard && hostaddr.IsOwn(to.IP))
}
