package attach

import (
	"fmt"
	"syscall"

	"github.com/gords/gords/internal/arena"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/wire"
)

// Register implements [endpoint.Port].
func (p *Port) Register(buf []byte, access mr.Access, once bool) (cookie mr.Cookie, err error) {
	r := request{call: call{op: opRegister, access: access}, buffers: [][]byte{buf}}
	if once {
		r.traits = useOnce
	}
	err = p.call(untilClose(), &r, func(answer *reply, _ error) { cookie = mr.Cookie(answer.value) })
	return cookie, err
}

// Unregister implements [endpoint.Port].
func (p *Port) Unregister(cookie mr.Cookie) error {
	return p.call(untilClose(), &request{call: call{op: opUnregister, cookie: cookie}}, nil)
}

// FlushRegions implements [endpoint.Port].
func (p *Port) FlushRegions() error {
	return p.call(untilClose(), &request{call: call{op: opFlushRegions}}, nil)
}

// placeOf gives an empty buffer, which may be anywhere, the zero place.
func placeOf(buf []byte) place {
	a, offset, ok := arena.Find(buf)
	if !ok || len(buf) == 0 {
		return place{}
	}
	return place{uint64(a.ID), uint64(offset), uint64(len(buf))}
}

// shareArenas has the node map the arenas of those buffers. It is called with calling.
func (p *Port) shareArenas(w patience, buffers [][]byte) error {
	for _, buf := range buffers {
		a, _, ok := arena.Find(buf)
		switch {
		case len(buf) > wire.MaxPayload:
			return endpoint.Errorf(syscall.EMSGSIZE,
				"a buffer of %d bytes is over the limit of %d for RDMA; split it", len(buf), wire.MaxPayload)
		case len(buf) == 0 || ok && p.arenas[a.ID]:
			continue
		case !ok:
			return endpoint.Errorf(syscall.EFAULT,
				"the socket is attached to %v, which cannot reach this memory; take regions and RDMA buffers from rds.Alloc", p.node)
		}
		if err := p.shareArena(w, a); err != nil {
			return err
		}
		p.arenas[a.ID] = true
	}
	return nil
}

// shareArena is not cut short by a deadline: the node pairs descriptors with
// calls by their order, so none may go without its call.
func (p *Port) shareArena(w patience, a *arena.Arena) error {
	if err := p.sendDescriptor(a.Descriptor); err != nil {
		if stopped := p.stopped(w); stopped != nil {
			return stopped
		}
		return fmt.Errorf("share memory with %v: %w", p.node, err)
	}
	if err := p.complete(untilClose(), &request{call: call{op: opShareArena, value: uint64(a.ID)}}); err != nil {
		return err
	}
	return p.shared.reply.err()
}
