package engine

import (
	"net/netip"
	"syscall"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/rds/internal/endpoint"
)

// flow is the traffic of one port to one destination.
type flow struct {
	port *Port
	to   netip.AddrPort
	conn *conn // nil if the destination is on this node
	// queued is the flow's share of the send buffer, and unasked how much of
	// it was queued since an acknowledgement was last asked for.
	queued, unasked int
	usedAt          ticks
	// credit is what an owner in another process may still send without asking.
	credit int
	// stalledIn is where the flow waits for its destination to clear, if it does.
	stalledIn *cong.Waiters[*flow]
	// monitored means that the port gets a notification then, and noticed that
	// one is unread.
	monitored, noticed bool
}

// destination checks an address and returns it in the form that peers are known by.
func (n *Node) destination(to netip.AddrPort) (netip.AddrPort, error) {
	ip, local := to.Addr().Unmap(), n.config.Addr
	zone := ""
	if ip.IsLinkLocalUnicast() {
		if zone = local.Zone(); ip.Zone() != "" && ip.Zone() != zone {
			return to, endpoint.Errorf(syscall.EINVAL,
				"%v is not on the link of %v; listen on a link-local address with the same zone", ip, local)
		}
	}
	ip = ip.WithZone(zone)
	if err := checkAddr(ip); err != nil {
		return to, err
	}
	if ip.Is4() != local.Is4() {
		return to, endpoint.Errorf(syscall.EOPNOTSUPP,
			"one of %v and %v is IPv4 and the other IPv6; listen on an address of the peer's family", local, ip)
	}
	if ip != local && !n.config.allows(ip) {
		return to, endpoint.Errorf(syscall.EACCES, "%v is not in the node's allow-list; add it to Config.Allow", ip)
	}
	return netip.AddrPortFrom(ip, to.Port()), nil
}

func (p *Port) flowTo(to netip.AddrPort) (*flow, error) {
	if to == (netip.AddrPort{}) {
		if to = p.peer; !to.IsValid() {
			return nil, endpoint.Errorf(syscall.ENOTCONN, "no destination; set Message.Addr, or Connect the socket")
		}
	}
	if f := p.lastFlow; f != nil && f.to == to {
		return f, nil
	}
	f := p.flows[to]
	if f == nil {
		var err error
		if f, err = p.openFlow(to); err != nil {
			return nil, err
		}
	}
	p.lastFlow = f
	return f, nil
}

func (p *Port) openFlow(to netip.AddrPort) (*flow, error) {
	n := p.node
	to, err := n.destination(to)
	if err != nil {
		return nil, err
	}
	if f := p.flows[to]; f != nil {
		return f, nil
	}
	n.keepUp()
	f := &flow{port: p, to: to, usedAt: n.clock}
	if to.Addr() != n.config.Addr {
		if f.conn, err = n.connTo(to.Addr(), p.tos); err != nil {
			return nil, err
		}
		f.conn.flows++
	}
	p.flows[to], p.hasSent = f, true
	return f, nil
}

// route returns the connection that carries the flow now, or nil for a local one.
func (f *flow) route() *conn {
	c := f.conn
	for c != nil && c.redirect != nil {
		c = c.redirect
	}
	return c
}

func (f *flow) forget() {
	f.unstall()
	if x := f.port.proxy; x != nil {
		x.mailbox.Revoke()
	}
	if f.conn != nil {
		f.conn.flows--
	}
	delete(f.port.flows, f.to)
	f.port.lastFlow = nil
}

// congested reports whether the destination takes nothing at the moment.
func (f *flow) congested(c *conn) bool {
	if c == nil {
		return f.port.node.congestion.Congested(f.to.Port())
	}
	return c.holdsBack(f.to.Port())
}

// hasRoom applies the send buffer. A flow may hold as much as stays free, so
// each stuck destination takes at most half of what the earlier ones left. One
// datagram may overshoot, and that must not stop a flow with nothing queued.
func (f *flow) hasRoom() bool {
	p := f.port
	return f.queued < p.writeBuffer-p.unacknowledged || f.queued == 0 && p.unacknowledged <= 2*p.writeBuffer+overhead
}

// stall arranges for resume to be called when the destination clears.
func (f *flow) stall(c *conn) {
	f.unstall()
	f.stalledIn = &f.port.node.stalled
	if c != nil {
		f.stalledIn = &c.stalled
		c.redial() // only a link can bring the news
	}
	f.stalledIn.Add(f.to.Port(), f)
}

func (f *flow) unstall() {
	if f.stalledIn != nil {
		f.stalledIn.Remove(f)
		f.stalledIn = nil
	}
}

func (f *flow) resume() {
	p := f.port
	f.stalledIn = nil
	p.node.wakeAll(&p.writers)
	if f.monitored && !f.noticed {
		f.noticed = true
		p.notify(endpoint.Notification{Peer: f.to, Uncongested: true})
	}
	f.monitored = false
}
