//go:build linux && !gords_portable

package emulate

import (
	"net"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/rds"
)

const (
	// sizeofRegionArgs is that of struct rds_get_mr_args.
	sizeofRegionArgs = 32
	// pageSize is the one by which Linux limits a region, on most machines.
	pageSize = 4096
)

// regions are the live ones of a socket. The node ends them without the socket's lock.
type regions struct {
	// revoked is set at the program's last close, which comes before the port's.
	revoked atomic.Bool

	mu    sync.Mutex
	byKey map[uint32]*region
}

// region is memory that the program has registered. It implements [rds.Memory],
// so each operation of a peer is carried out there when it comes.
type region struct {
	all    *regions
	memory seccomp.Memory
	// These are guarded by all.mu.
	cookie rds.Cookie
	ended  bool
}

func (r *region) ReadAt(buf []byte, offset int64) (int, error) {
	if r.all.revoked.Load() {
		return 0, net.ErrClosed
	}
	return r.memory.ReadAt(buf, offset)
}

func (r *region) WriteAt(buf []byte, offset int64) (int, error) {
	if r.all.revoked.Load() {
		return 0, net.ErrClosed
	}
	return r.memory.WriteAt(buf, offset)
}

func (r *region) Release() {
	r.memory.Close()
	r.all.mu.Lock()
	defer r.all.mu.Unlock()
	r.ended = true
	if key := r.cookie.Key(); r.all.byKey[key] == r {
		delete(r.all.byKey, key)
	}
}

func (rs *regions) add(r *region, cookie rds.Cookie) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.byKey == nil {
		rs.byKey = map[uint32]*region{}
	}
	if !r.ended {
		r.cookie, rs.byKey[cookie.Key()] = cookie, r
	}
}

// find goes by the key alone, as Linux does: a program may have added an offset to
// the cookie. It returns the cookie as it was issued, or 0.
func (rs *regions) find(cookie rds.Cookie) rds.Cookie {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if r := rs.byKey[cookie.Key()]; r != nil {
		return r.cookie
	}
	return 0
}

// getRegion serves the options whose value has a struct rds_get_mr_args at an offset.
func (s *socket) getRegion(v optionValue, offset int) error {
	if v.size != offset+sizeofRegionArgs {
		return unix.EINVAL
	}
	args, err := v.argument(v.addr+uint64(offset), sizeofRegionArgs)
	if err == nil {
		_, err = s.register(v.call, args, rds.Addr{})
	}
	return err
}

// register is given the destination if the region is part of a send.
func (s *socket) register(c *call, args []byte, to rds.Addr) (cookie rds.Cookie, err error) {
	place, cookieAddr := parseSpan(args), native.Uint64(args[16:])
	useOnce := afrds.Flags(native.Uint64(args[24:]))&afrds.UseOnce != 0
	switch {
	case s.port == nil:
		return 0, unix.ENOTCONN
	case place.Len == 0 || place.Addr+place.Len < place.Addr:
		return 0, unix.EINVAL
	case place.Len > maxMessage+pageSize-place.Addr%pageSize:
		return 0, unix.EMSGSIZE
	}
	r := &region{all: &s.regions}
	if r.memory, err = c.OpenMemory(place); err != nil {
		return 0, err
	}
	access := rds.RemoteRead | rds.RemoteWrite
	if useOnce && to.IP.IsValid() && s.port.NeedsDeviceKey(to) {
		cookie, err = s.stage(r, int(place.Len), access)
	} else {
		if place.Addr%wordSize == 0 {
			access |= rds.RemoteAtomic
		}
		cookie, err = s.port.RegisterMemory(r, int(place.Len), access, useOnce)
	}
	if err != nil {
		r.Release()
		return 0, err
	}
	s.regions.add(r, cookie)
	if cookieAddr != 0 {
		if err := c.store(cookieAddr, native.AppendUint64(nil, uint64(cookie))); err != nil {
			_ = s.unregister(cookie) // no peer has the cookie, so it is live
			return 0, err
		}
	}
	return cookie, nil
}

func (s *socket) freeRegion(v optionValue) error {
	args, err := v.exactly(16)
	if err != nil {
		return err
	}
	cookie, flags := rds.Cookie(native.Uint64(args)), afrds.Flags(native.Uint64(args[8:]))
	if s.port == nil {
		return unix.EINVAL
	}
	if cookie != 0 {
		if err := s.unregister(cookie); err != nil || flags&afrds.Invalidate == 0 {
			return err
		}
	}
	return s.port.FlushRegions()
}

func (s *socket) unregister(cookie rds.Cookie) error {
	if cookie = s.regions.find(cookie); cookie == 0 {
		return unix.EINVAL
	}
	defer s.unstage(cookie.Key())
	return s.port.Unregister(cookie)
}
