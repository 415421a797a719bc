//go:build linux && !gords_portable

package emulate

import (
	"bytes"
	"slices"
	"time"

	"github.com/gords/gords/rds"
)

// staging holds the regions that a device has to reach, for a kernel peer. A device
// reaches only memory of this process. So such a region is for one use: it is copied
// whole when it is sent, and what the peer has written is copied back when it ends.
type staging struct {
	staged map[uint32]*stagedRegion // by key
	// checked is when unstageSpent last began a pass.
	checked time.Time
}

type stagedRegion struct {
	*region
	// copy is what the device reaches, and lent what that held at the start.
	copy, lent []byte
}

// written returns the part of the copy from the first change to the last. A key is for
// one operation, which has no gaps, so the peer has written all of that.
func (r *stagedRegion) written() (part []byte, offset int) {
	const step = 64
	from, to := 0, len(r.copy)
	for _, n := range []int{step, 1} {
		for to-from >= n && bytes.Equal(r.copy[from:from+n], r.lent[from:from+n]) {
			from += n
		}
		for to-from >= n && bytes.Equal(r.copy[to-n:to], r.lent[to-n:to]) {
			to -= n
		}
	}
	return r.copy[from:to], from
}

func (s *socket) stage(r *region, size int, access rds.Access) (rds.Cookie, error) {
	if s.staged == nil {
		s.staged, s.timed = map[uint32]*stagedRegion{}, true
		if err := s.apply(s.port); err != nil {
			return 0, err
		}
	}
	data, err := rds.Alloc(size)
	if err != nil {
		return 0, err
	}
	// No peer has the cookie yet, so the node may refuse before anything is copied.
	cookie, err := s.port.Register(rds.Region{Data: data, Access: access, UseOnce: true})
	if err == nil {
		_, err = r.ReadAt(data, 0)
	}
	if err != nil {
		_ = rds.Free(data) // which unregisters it
		return 0, err
	}
	s.unstage(cookie.Key()) // a device may reuse the key of a spent region at once
	s.staged[cookie.Key()] = &stagedRegion{r, data, slices.Clone(data)}
	return cookie, nil
}

// unstage ends a staged region that peers can no longer reach, if there is one.
func (t *staging) unstage(key uint32) {
	r := t.staged[key]
	if r == nil {
		return
	}
	if part, offset := r.written(); len(part) > 0 {
		_, _ = r.WriteAt(part, int64(offset)) // fails only if the program has let go of the memory
	}
	r.Release()
	_ = rds.Free(r.copy) // cannot fail for what no operation has borrowed
	delete(t.staged, key)
}

// unstageSpent ends those that a datagram may have spent. One pass serves all
// datagrams that had arrived.
func (s *socket) unstageSpent(arrival time.Time) {
	if len(s.staged) == 0 {
		return
	}
	now := time.Now()
	// The second test guards against a clock that was set back.
	if !arrival.IsZero() && arrival.Before(s.checked) && now.Round(0).Sub(arrival) > now.Sub(s.checked) {
		return
	}
	s.checked = now
	for key, r := range s.staged {
		if live, err := s.port.Registered(r.cookie); !live && err == nil {
			s.unstage(key)
		}
	}
}
