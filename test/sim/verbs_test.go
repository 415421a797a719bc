package sim

import (
	"errors"
	"net/netip"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/mr"
)

const maxPosts = 4

var (
	errNoDevice = errors.New("the simulated device is gone")
	errFlushed  = errors.New("the simulated queue pair closed")
	errPinLimit = errors.New("the simulated device cannot pin that much")
)

// verbsEnd is an end that is a [transport.Verbs].
type verbsEnd struct {
	*end
	tos uint8
}

// queuePair is the state that only such an end uses.
type queuePair struct {
	posts       []*post
	completions []transport.Completion
}

// post is a transfer, which takes its turn in the stream and moves in pieces.
type post struct {
	transport.Transfer
	position, size, moved int
}

func (v verbsEnd) TOS() uint8 { return v.tos }

func (v verbsEnd) Post(t *transport.Transfer) error {
	v.enter("Post")
	defer v.network.mu.Unlock()
	size := (&endpoint.Payload{More: t.Local}).Len()
	switch {
	case size > v.network.pinLimit:
		return errPinLimit
	case len(v.posts) == maxPosts:
		return transport.ErrFull
	}
	v.posts = append(v.posts, &post{Transfer: *t, position: v.written, size: size})
	kick(v.network.changed)
	return nil
}

func (verbsEnd) SetSpinning(bool) {}

func (v verbsEnd) Completions(dst []transport.Completion) []transport.Completion {
	v.network.mu.Lock()
	defer v.network.mu.Unlock()
	dst = append(dst, v.completions...)
	v.completions = v.completions[:0]
	return dst
}

// aheadOfPost returns how many bytes are in flight before the oldest transfer,
// or in all if there is none.
func (e *end) aheadOfPost() (ahead int, some bool) {
	if len(e.posts) == 0 {
		return e.inFlight(), false
	}
	return e.inFlight() - (e.written - e.posts[0].position), true
}

// carryPost moves up to limit bytes of the oldest transfer, and returns how many.
func (e *end) carryPost(limit int) int {
	p := e.posts[0]
	remote := e.other.station.keys[p.Key].resolve(p)
	if remote == nil {
		e.complete(transport.ErrRemoteAccess)
		e.sever(true, true)
		return 0
	}
	n := min(limit, p.size-p.moved)
	remote = remote[p.moved:][:n]
	skip := p.moved
	for _, segment := range p.Local {
		local := segment[min(skip, len(segment)):]
		skip -= len(segment) - len(local)
		if p.Write {
			remote = remote[copy(remote, local):]
		} else {
			remote = remote[copy(local, remote):]
		}
	}
	// A link that is cut at this byte loses the completion.
	if p.moved += n; p.moved == p.size && e.fuse != n {
		e.complete(nil)
	}
	return n
}

func (e *end) complete(err error) {
	e.completions = append(e.completions, transport.Completion{ID: e.posts[0].ID, Err: err})
	e.posts = e.posts[1:]
	e.notify()
}

func (e *end) flushPosts() {
	for len(e.posts) > 0 {
		e.complete(errFlushed)
	}
}

// registration is an [mr.Registration].
type registration struct {
	station *station
	key     uint32
	buf     []byte
	address uint64
	access  mr.Access
}

func (s *station) Register(buf []byte, address uint64, access mr.Access) (mr.Registration, error) {
	n := s.network
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lastKey++
	r := &registration{s, n.lastKey, buf, address, access}
	s.keys[r.key] = r
	return r, nil
}

func (*station) OpenWindow([]byte, uint64, mr.Access, func(uint32) bool) mr.Window { return nil }

func (s *station) MaxRegions() int { return 1 << 16 }

// A station never issues a key again, and lets every peer use it.
func (s *station) ReuseDistance() int             { return 1 << 16 }
func (s *station) SetTrust(func(netip.Addr) bool) {}
func (s *station) Admit(netip.Addr)               {}

func (r *registration) SetAside(bool) bool { return r.Close() == nil }

func (r *registration) Key() uint32 { return r.key }

func (r *registration) Close() error {
	r.station.network.mu.Lock()
	defer r.station.network.mu.Unlock()
	delete(r.station.keys, r.key)
	return nil
}

// resolve returns the memory that p names, or nil. So may r be.
func (r *registration) resolve(p *post) []byte {
	right := mr.RemoteRead
	if p.Write {
		right = mr.RemoteWrite
	}
	if r == nil || r.access&right == 0 || p.Offset < r.address || p.Offset-r.address+uint64(p.size) > uint64(len(r.buf)) {
		return nil
	}
	return r.buf[p.Offset-r.address:][:p.size]
}
