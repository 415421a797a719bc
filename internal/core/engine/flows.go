package engine

import (
	"net"
	"net/netip"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/syserr"
)

// checkAddr returns an error unless ip can be that of a node.
func checkAddr(ip netip.Addr) error {
	switch {
	case !ip.IsValid():
		return syserr.Errorf(syscall.EINVAL, "no IP address given")
	case ip.IsUnspecified():
		return syserr.Errorf(syscall.EINVAL,
			"%v is a wildcard, and RDS knows a node by one address; name it, such as 127.0.0.1", ip)
	case ip.IsMulticast() || ip == netip.AddrFrom4([4]byte{255, 255, 255, 255}):
		return syserr.Errorf(syscall.EINVAL, "%v is not one host, and RDS has no multicast; name a unicast address", ip)
	case ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "":
		return syserr.Errorf(syscall.EINVAL, "%v is link-local and needs its interface; write it like %[1]v%%eth0", ip)
	}
	return nil
}

// destination checks an address and returns it in the form that peers are known by.
func (n *Node) destination(to address.Socket) (address.Socket, error) {
	ip, local := to.IP.Unmap(), n.config.Addr
	zone := ""
	if ip.IsLinkLocalUnicast() {
		zone = local.Zone()
		if ip.Zone() != "" && ip.Zone() != zone {
			return to, syserr.Errorf(syscall.EINVAL,
				"%v is not on the link of %v; listen on a link-local address with the same zone", ip, local)
		}
	}
	ip = ip.WithZone(zone)
	if err := checkAddr(ip); err != nil {
		return to, err
	}
	if ip.Is4() != local.Is4() {
		return to, syserr.Errorf(syscall.EOPNOTSUPP,
			"one of %v and %v is IPv4 and the other IPv6; listen on an address of the peer's family", local, ip)
	}
	if ip != local && !n.config.Peers.Allows(ip) {
		return to, syserr.Errorf(syscall.EACCES, "%v is not in the node's allow-list; add it to Config.Allow", ip)
	}
	to.IP = ip
	return to, nil
}

// isOwn reports whether a name that destination has returned is this node's.
func (n *Node) isOwn(name address.Node) bool { return name == address.Node{IP: n.config.Addr} }

// flowTo returns the flow to a destination, which it opens if need be.
func (p *Port) flowTo(to address.Socket) (*path.Flow, error) {
	if to == (address.Socket{}) {
		to = *p.remote.Load()
		if !to.IsValid() {
			return nil, syserr.Errorf(syscall.ENOTCONN, "no destination; set Message.Addr, or Connect the socket")
		}
	}
	if f := p.latest.Load(); f != nil && f.To == to {
		return f, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	f := p.flows[to]
	if f == nil {
		var err error
		f, err = p.openFlow(to)
		if err != nil {
			return nil, err
		}
	}
	p.latest.Store(f)
	return f, nil
}

// knownFlow is flowTo for the fast paths, which leave opening and errors to Send.
func (p *Port) knownFlow(to address.Socket) *path.Flow {
	if to == (address.Socket{}) {
		to = *p.remote.Load()
	}
	f := p.latest.Load()
	if f == nil || f.To != to {
		p.mu.Lock()
		f = p.flows[to]
		p.latest.Store(f)
		p.mu.Unlock()
	}
	if p.writes.Passed() {
		return nil
	}
	return f
}

func (p *Port) openFlow(to address.Socket) (*path.Flow, error) {
	n := p.node
	to, err := n.destination(to)
	switch {
	case p.closed():
		return nil, net.ErrClosed
	case err != nil || p.flows[to] != nil:
		return p.flows[to], err
	}
	f := path.NewFlow(&p.account, p.number, to, p.tos)
	if n.isOwn(to.Node()) {
		if p.loopback == nil {
			p.loopback = path.NewLoopback(&n.env)
		}
		p.loopback.Add(f)
		n.clock.keepRunning()
	} else {
		presence, err := n.peers.AddFlow(f)
		if err != nil {
			return nil, err
		}
		p.inbox.Monitor.Add(presence)
	}
	if to.Port == wire.PingPort {
		p.inbox.ExpectPongs()
	}
	if p.flows == nil {
		p.flows = map[address.Socket]*path.Flow{}
	}
	p.flows[to] = f
	return f, nil
}

// tick reports whether the port has flows.
func (p *Port) tick() bool {
	p.inbox.Tick()
	p.mu.Lock()
	defer p.mu.Unlock()
	for to, f := range p.flows {
		if f.Tick() {
			delete(p.flows, to)
			p.latest.Store(nil)
			p.unflushed.Store(nil)
		}
	}
	if p.loopback != nil {
		p.loopback.Tick()
	}
	return len(p.flows) > 0
}
