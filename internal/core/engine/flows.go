package engine

import (
	"net"
	"slices"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/syserr"
)

// flowTo returns the flow to a destination, which it opens if need be.
func (p *Port) flowTo(to address.Socket) (*path.Flow, error) {
	to, err := p.orConnected(to)
	if err != nil {
		return nil, err
	}
	if f := p.latest.Load(); f != nil && f.To == to {
		return f, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	f := p.flows[to]
	if f == nil {
		f, err = p.openFlow(to)
		if err != nil {
			return nil, err
		}
	}
	p.latest.Store(f)
	return f, nil
}

// orConnected puts the connected peer in place of the zero value.
func (p *Port) orConnected(to address.Socket) (address.Socket, error) {
	if to != (address.Socket{}) {
		return to, nil
	}
	to = *p.remote.Load()
	if !to.IsValid() {
		return to, syserr.Errorf(syscall.ENOTCONN, "no destination; give an address, or Connect the socket")
	}
	return to, nil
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
	to, err := p.destination(to)
	switch {
	case p.closed():
		return nil, net.ErrClosed
	case err != nil || p.flows[to] != nil:
		return p.flows[to], err
	}
	f := p.newFlow(to)
	news, err := p.place(f)
	if err != nil {
		return nil, err
	}
	if news != nil {
		p.inbox.Monitor.Add(news)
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

func (p *Port) newFlow(to address.Socket) *path.Flow {
	f := path.NewFlow(&p.account, p.number, to, p.tos)
	f.Local = p.narrowed()
	return f
}

// place gives a new flow its path, and returns the presence of its peer if that is another
// node. It is called with the lock.
func (p *Port) place(f *path.Flow) (*presence.Presence, error) {
	if !p.isOwn(f.To.Node()) {
		return p.node.peers.AddFlow(f)
	}
	p.loopbackAt(f.To.Node()).Add(f)
	p.node.clock.keepRunning()
	return nil, nil
}

// loopback is a port's path to its own node, at one address.
type loopback struct {
	*path.Path
	own address.Node
}

func (p *Port) loopbackAt(own address.Node) *path.Path {
	i := slices.IndexFunc(p.loopbacks, func(l loopback) bool { return l.own == own })
	if i < 0 {
		i = len(p.loopbacks)
		p.loopbacks = append(p.loopbacks, loopback{path.NewLoopback(&p.node.env, own), own})
	}
	return p.loopbacks[i].Path
}

// tick reports whether the port has flows.
func (p *Port) tick() bool {
	p.inbox.Tick()
	p.mu.Lock()
	defer p.mu.Unlock()
	for to, f := range p.flows {
		retired := f.Tick()
		if retired {
			delete(p.flows, to)
			p.latest.Store(nil)
			p.unflushed.Store(nil)
		}
	}
	p.loopbacks = slices.DeleteFunc(p.loopbacks, func(l loopback) bool {
		l.Tick()
		unused := !l.Status().HasFlows
		if unused {
			l.CloseLoopback()
		}
		return unused
	})
	return len(p.flows) > 0 || len(p.loopbacks) > 0
}
