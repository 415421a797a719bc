package engine

import (
	"context"
	"net"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/mr"
)

// Register implements [endpoint.Port].
func (p *Port) Register(buf []byte, access mr.Access, useOnce bool) (mr.Cookie, error) {
	if arena.Holds(buf) {
		return p.RegisterRegion(arena.Region{Data: buf, Size: len(buf), Access: access, UseOnce: useOnce})
	}
	p.regionsMu.RLock()
	defer p.regionsMu.RUnlock()
	if p.closed() {
		return 0, net.ErrClosed
	}
	p.hasRegions.Store(true)
	return p.node.Regions().Register(p.number, buf, access, useOnce)
}

// Owns reports whether a cookie is that of a live region of the port.
func (p *Port) Owns(cookie mr.Cookie) bool { return p.node.Regions().Owns(p.number, cookie) }

// SetKeeper names the way to the port's owner. It comes before RegisterForeign.
func (p *Port) SetKeeper(k *lease.Keeper) {
	p.regionsMu.RLock()
	defer p.regionsMu.RUnlock()
	if !p.closed() {
		p.hasRegions.Store(true)
		p.node.env.Regions.SetKeeper(p.number, k)
	}
}

// RegisterForeign is Register for memory that only the port's owner can touch, and that
// has the given address there.
func (p *Port) RegisterForeign(address uintptr, size int, access mr.Access, useOnce bool) (mr.Cookie, error) {
	p.regionsMu.RLock()
	defer p.regionsMu.RUnlock()
	if p.closed() {
		return 0, net.ErrClosed
	}
	return p.node.Regions().RegisterForeign(p.number, address, size, access, useOnce)
}

// NeedsDeviceKey reports whether the node's device holds keys, and the peer at to is not
// known to manage without, as it would have to for a foreign region.
func (p *Port) NeedsDeviceKey(to address.Socket) bool {
	if p.node.Regions().Domain() == 0 {
		return false
	}
	f, err := p.flowTo(to)
	return err == nil && !f.AsksOwners()
}

// Unregister implements [endpoint.Port]. It ends the region even while the port lingers.
func (p *Port) Unregister(cookie mr.Cookie) (err error) {
	defer p.lender.EndRegion(cookie)
	p.regionsMu.RLock()
	defer p.regionsMu.RUnlock()
	if p.hasRegions.Load() || !p.closed() { // or the number may be another port's
		err = p.node.env.Regions.Free(p.number, cookie, p.closed())
	}
	if p.closed() {
		return net.ErrClosed
	} else if err != nil {
		p.node.counters.Inc(stats.MRFreeUnknown)
	}
	return err
}

// FlushRegions implements [endpoint.Port].
func (p *Port) FlushRegions() error {
	if p.closed() {
		return net.ErrClosed
	}
	p.node.Regions().Flush()
	return nil
}

// EndRegions frees all of the port's regions and withdraws its batches. It returns when
// nothing touches the memory of either.
func (x *Proxy) EndRegions() {
	x.endBatches()
	x.Port.endRegions()
}

// CheckSend says why a send with an RDMA operation would fail or wait, and queues nothing.
func (x *Proxy) CheckSend(m *endpoint.Outgoing) error {
	_, err := x.Port.admit(context.Background(), m, m.Len(), func(f *path.Flow, mode path.Mode) error {
		return f.Check(m.Transfer.Size(), mode)
	})
	return err
}

func (p *Port) endRegions() {
	p.regionsMu.Lock()
	defer p.regionsMu.Unlock()
	if p.hasRegions.Swap(false) {
		p.node.env.Regions.FreeAll(p.number)
		p.node.Regions().OnSpend(p.number, nil) // while the number is still ours
		p.lender.EndRegions()
	}
}

func (p *Port) checkRDMA(m *endpoint.Outgoing, payload int) error {
	if m.Cookie != 0 && !p.Owns(m.Cookie) {
		return syserr.Errorf(syscall.EINVAL,
			"cookie %#x is not a live one of this socket; clear Message.Cookie, or pass another's in the payload", uint64(m.Cookie))
	}
	t := m.Transfer
	if t == nil {
		return nil
	}
	switch {
	case t.Op != mr.RemoteRead && t.Op != mr.RemoteWrite:
		return syserr.Errorf(syscall.EINVAL, "the RDMA operation is of no kind; set Op to RemoteRead or RemoteWrite")
	case m.Cookie != 0:
		return syserr.Errorf(syscall.EINVAL, "a message has both a cookie and an RDMA operation; send them in two")
	case t.Silent && payload > 0:
		return syserr.Errorf(syscall.EINVAL, "a silent RDMA operation sends no datagram; leave out the payload, or Silent")
	}
	return t.CheckSize()
}
