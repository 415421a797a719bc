//go:build linux && !gords_portable

package emulate

import (
	"hash/maphash"
	"time"

	"github.com/gords/gords/rds"
)

// staging holds the regions that a device has to reach, for a kernel peer. A device
// reaches only memory of this process. So such a region is for one use: it is copied
// whole when it is sent, and copied back whole when it ends, if the peer has written.
type staging struct {
	staged map[uint32]*stagedRegion // by key
	// checked is when unstageSpent last began a pass.
	checked time.Time
}

type stagedRegion struct {
	*region
	copy []byte
	// sum is that of what was copied in.
	sum uint64
}

var sumSeed = maphash.MakeSeed()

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
	s.staged[cookie.Key()] = &stagedRegion{r, data, maphash.Bytes(sumSeed, data)}
	return cookie, nil
}

// unstage ends a staged region that peers can no longer reach, if there is one.
func (t *staging) unstage(key uint32) {
	r := t.staged[key]
	if r == nil {
		return
	}
	if maphash.Bytes(sumSeed, r.copy) != r.sum {
		_, _ = r.WriteAt(r.copy, 0) // fails only if the program has let go of the memory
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
