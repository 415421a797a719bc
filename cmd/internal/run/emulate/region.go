package emulate

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/rds"
)

const (
	// sizeofRegionArgs is that of struct rds_get_mr_args.
	sizeofRegionArgs = 32
	// pageSize is the one by which Linux limits a region, on most machines.
	pageSize = 4096
)

// region is memory that the program has registered.
type region struct {
	*shadow
	cookie  rds.Cookie
	useOnce bool
	// offered says that its cookie has gone out with a datagram.
	offered bool
}

// getRegion serves the options whose value has a struct rds_get_mr_args at an offset.
func (s *socket) getRegion(v optionValue, offset int) error {
	if v.size != offset+sizeofRegionArgs {
		return unix.EINVAL
	}
	args, err := v.argument(v.addr+uint64(offset), sizeofRegionArgs)
	if err == nil {
		_, err = s.register(v.call, args)
	}
	return err
}

func (s *socket) register(c *call, args []byte) (rds.Cookie, error) {
	place, cookieAddr, flags := parseSpan(args), native.Uint64(args[16:]), afrds.Flags(native.Uint64(args[24:]))
	switch {
	case s.port == nil:
		return 0, unix.ENOTCONN
	case place.Len == 0 || place.Addr+place.Len < place.Addr:
		return 0, unix.EINVAL
	case place.Len > maxMessage+pageSize-place.Addr%pageSize:
		return 0, unix.EMSGSIZE
	}
	h, err := s.newShadow(c, []span{place}, int(place.Len))
	if err != nil {
		return 0, err
	}
	r := &region{shadow: h, useOnce: flags&afrds.UseOnce != 0}
	const plain = rds.RemoteRead | rds.RemoteWrite
	wanted := rds.Region{Data: h.data, Access: plain, UseOnce: r.useOnce}
	if place.Addr%wordSize == 0 {
		wanted.Access |= rds.RemoteAtomic
	}
	cookie, err := s.port.Register(wanted)
	if errors.Is(err, unix.EOPNOTSUPP) { // the first release of rdsd has no atomics
		wanted.Access = plain
		cookie, err = s.port.Register(wanted)
	}
	if err != nil {
		h.release()
		return 0, err
	}
	s.retire(cookie.Key()) // a device may reuse the key of a spent region at once
	r.cookie, s.regions[cookie.Key()] = cookie, r
	if cookieAddr != 0 {
		if err := c.store(cookieAddr, native.AppendUint64(nil, uint64(cookie))); err != nil {
			_ = s.unregister(cookie) // no peer has the cookie, so it is live
			return 0, err
		}
	}
	return cookie, nil
}

// newShadow also has the port record arrivals, for pullBefore.
func (s *socket) newShadow(c *call, spans []span, size int) (*shadow, error) {
	if s.regions == nil {
		s.regions, s.timed = map[uint32]*region{}, true
		if err := s.apply(s.port); err != nil {
			return nil, err
		}
	}
	return newShadow(c, spans, size)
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

// unregister goes by the key alone, as Linux does: a program may have added an
// offset to the cookie.
func (s *socket) unregister(cookie rds.Cookie) error {
	r := s.regions[cookie.Key()]
	if r == nil {
		return unix.EINVAL
	}
	defer s.retire(cookie.Key())
	return s.port.Unregister(r.cookie)
}

// retire forgets a region that peers can no longer reach, if there is one.
func (s *socket) retire(key uint32) {
	if r := s.regions[key]; r != nil {
		r.pull()
		r.release()
		delete(s.regions, key)
	}
}

// pullBefore brings the program all that RDMA had stored when a datagram arrived.
// Any datagram may announce any region, but one pass serves all that were queued.
func (s *socket) pullBefore(arrival time.Time) {
	if len(s.regions)+len(s.operations) == 0 {
		return
	}
	now := time.Now()
	// The second test guards against a clock that was set back.
	if !arrival.IsZero() && arrival.Before(s.pulled) && now.Round(0).Sub(arrival) > now.Sub(s.pulled) {
		return
	}
	s.pulled = now
	for key, r := range s.regions {
		if r.useOnce {
			if live, err := s.port.Registered(r.cookie); !live && err == nil {
				s.retire(key)
				continue
			}
		}
		r.pull()
	}
	for _, op := range s.operations {
		if op.target != nil {
			op.target.pull()
		}
	}
}

// pushRegions brings the node what the program has stored, since any datagram
// may invite a peer to read any region. Sends with RDMA are taken not to concern
// use-once regions that were offered before, or each request would cost as much
// as all that are open.
func (s *socket) pushRegions(withRDMA bool) {
	for _, r := range s.regions {
		if !withRDMA || !r.useOnce || !r.offered {
			r.push()
		}
	}
}
