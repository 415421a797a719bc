package emulate

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/rds"
)

const (
	// sizeofRDMAArgs is that of struct rds_rdma_args.
	sizeofRDMAArgs = 56
	// Operations in flight hold copies, so these many make the socket full.
	maxOperations     = 512
	maxOperationBytes = 64 << 20
)

// transfers is the RDMA state of a socket.
type transfers struct {
	regions map[uint32]*region // by key
	// pulled is when pullBefore last began a pass.
	pulled time.Time

	operations     map[uint64]*operation // by the token of their message
	lastToken      uint64
	operationBytes int
}

// operation is RDMA that the program has started.
type operation struct {
	token  uint64
	notify bool
	// local is the node's memory. For a read or an atomic it is the data of target.
	local  []byte
	target *shadow
}

func (t *transfers) full() bool {
	return len(t.operations) >= maxOperations || t.operationBytes >= maxOperationBytes
}

// prepareRDMA carries out the requests of a send, as far as they precede it.
func (s *socket) prepareRDMA(c *call, asked *requests, m *outgoing) (err error) {
	var offered *region
	if asked.cookie != nil {
		if offered = s.regions[rds.Cookie(native.Uint64(asked.cookie)).Key()]; offered == nil {
			return unix.EINVAL
		}
		offered.offered = false
	}
	s.pushRegions(asked.cookie != nil || asked.mapping != nil || asked.operation != nil)
	if asked.operation != nil {
		if err := s.prepareOperation(c, asked.operation, m); err != nil {
			return err
		}
	}
	switch {
	case asked.atomic != nil:
		return s.prepareAtomic(c, asked.atomicKind, asked.atomic, m)
	case asked.mapping != nil:
		if m.Cookie, err = s.register(c, asked.mapping); err != nil {
			return err
		}
		m.mapped, s.regions[m.Cookie.Key()].offered = true, true
	case offered != nil:
		m.Cookie, offered.offered = rds.Cookie(native.Uint64(asked.cookie)), true
	}
	return nil
}

// undoRDMA is for a message that was not accepted.
func (s *socket) undoRDMA(m *outgoing) {
	if m.mapped {
		_ = s.unregister(m.Cookie) // no peer has the cookie, so it is live
	}
	if op := s.operations[m.Token]; op != nil {
		s.removeOperation(m.Token, op)
	}
}

func (s *socket) prepareOperation(c *call, args []byte, m *outgoing) error {
	remote, vector, flags := parseSpan(args[8:]), parseSpan(args[24:]), afrds.Flags(native.Uint64(args[40:]))
	switch {
	case remote.Len > maxMessage || vector.Len > maxSegments:
		return unix.EMSGSIZE
	case vector.Len == 0:
		return unix.EINVAL
	}
	spans, size, err := readLocalVector(c, vector, remote.Len)
	if err != nil {
		return err
	}
	op := &operation{token: native.Uint64(args[48:]), notify: flags&afrds.Notify != 0}
	m.RDMA = &rds.RDMA{
		Op: rds.RemoteRead, Cookie: rds.Cookie(native.Uint64(args)), Offset: remote.Addr,
		NoFence: flags&afrds.Fence == 0, Silent: flags&afrds.Silent != 0 && len(m.Data) == 0,
	}
	if flags&afrds.Write == 0 {
		if op.target, err = s.newShadow(c, spans, size); err != nil {
			return err
		}
		op.local = op.target.data
	} else if op.local, err = rds.Alloc(size); err != nil {
		return err
	}
	m.RDMA.Local, m.Token = [][]byte{op.local}, s.addOperation(op)
	m.Flags |= rds.Notify
	s.startNotifications()
	if op.target != nil {
		return nil
	}
	m.RDMA.Op = rds.RemoteWrite
	if err := c.Read(op.local, spans...); err != nil {
		return err
	}
	return c.Check()
}

// readLocalVector reads the local segments of an operation, of at most limit bytes.
func readLocalVector(c *call, vector span, limit uint64) (spans []span, size int, err error) {
	b := make([]byte, vector.Len*unix.SizeofIovec)
	if err := c.Read(b, spanOf(vector.Addr, len(b))); err != nil {
		return nil, 0, err
	}
	for ; len(b) > 0; b = b[unix.SizeofIovec:] {
		segment := parseSpan(b)
		if segment.Len == 0 || segment.Len > limit-uint64(size) {
			return nil, 0, unix.EINVAL
		}
		spans, size = append(spans, segment), size+int(segment.Len)
	}
	return spans, size, nil
}

// addOperation returns the token for the operation's message, which is never 0.
func (t *transfers) addOperation(op *operation) uint64 {
	if t.operations == nil {
		t.operations = map[uint64]*operation{}
	}
	t.lastToken++
	t.operations[t.lastToken] = op
	t.operationBytes += len(op.local)
	return t.lastToken
}

func (t *transfers) removeOperation(token uint64, op *operation) {
	delete(t.operations, token)
	t.operationBytes -= len(op.local)
	if op.target != nil {
		op.target.release()
	} else {
		_ = rds.Free(op.local) // cannot fail for what Alloc gave
	}
}

// releaseMemory is for a socket whose port has closed.
func (t *transfers) releaseMemory() {
	for _, r := range t.regions {
		r.release()
	}
	t.regions = nil
	for token, op := range t.operations {
		t.removeOperation(token, op)
	}
}

// fail ends an accepted message that its port has refused.
func (s *socket) fail(m *outgoing, err error) {
	if m.Token != 0 {
		s.complete(m.Token, m.Addr, err)
	} else {
		s.lose(m.Addr, 1, err)
	}
}

func (s *socket) complete(token uint64, to rds.Addr, err error) {
	op := s.operations[token]
	if op.target != nil && !s.closed {
		op.target.pull()
	}
	s.removeOperation(token, op)
	if !s.closed && (op.notify || s.reportErrors && err != nil) {
		s.completed = append(s.completed, afrds.Completion{Token: op.token, Status: statusOf(err)})
		s.news = true
	} else if err != nil {
		s.lose(to, 1, err)
	}
}

func statusOf(err error) afrds.Status {
	switch {
	case err == nil:
		return afrds.Success
	case errors.Is(err, rds.ErrRemoteAccess):
		return afrds.RemoteError
	case errors.Is(err, rds.ErrCanceled):
		return afrds.Canceled
	case errors.Is(err, rds.ErrDropped) || errors.Is(err, rds.ErrPeerRestarted) || errors.Is(err, rds.ErrNodeRestarted):
		return afrds.Dropped
	}
	return afrds.OtherError
}
