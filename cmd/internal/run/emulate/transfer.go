//go:build linux && !gords_portable

package emulate

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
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

// transfers are the RDMA operations of a socket.
type transfers struct {
	operations     map[uint64]*operation // by the token of their message
	lastToken      uint64
	operationBytes int
}

// operation is RDMA that the program has started.
type operation struct {
	token  uint64
	notify bool
	// local is the node's memory. What a read or an atomic puts there goes to target at the end.
	local  []byte
	target *seccomp.Memory
	// done, unless it is nil, gets the outcome of a read whose datagram waits for that.
	done chan error
}

func (t *transfers) full() bool {
	return len(t.operations) >= maxOperations || t.operationBytes >= maxOperationBytes
}

// prepareRDMA carries out the requests of a send, as far as they precede it.
func (s *socket) prepareRDMA(c *call, asked *requests, m *outgoing) (err error) {
	if asked.cookie != nil {
		if m.Cookie = rds.Cookie(native.Uint64(asked.cookie)); s.regions.find(m.Cookie) == 0 {
			return unix.EINVAL
		}
	}
	if asked.operation != nil {
		if err := s.prepareOperation(c, asked.operation, m); err != nil {
			return err
		}
	}
	switch {
	case asked.atomic != nil:
		return s.prepareAtomic(c, asked.atomicKind, asked.atomic, m)
	case asked.mapping != nil:
		m.Cookie, err = s.register(c, asked.mapping, m.Addr)
		m.mapped = err == nil
	}
	return err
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
		err = op.receiveInto(c, size, spans...)
	} else {
		op.local, err = rds.Alloc(size)
	}
	if err != nil {
		return err
	}
	m.RDMA.Local, m.Token = [][]byte{op.local}, s.addOperation(op)
	m.Flags |= rds.Notify
	s.startNotifications()
	if op.target != nil {
		if !op.notify && !m.RDMA.NoFence && !m.RDMA.Silent {
			op.done = make(chan error, 1)
			m.read = op
		}
		return nil
	}
	m.RDMA.Op = rds.RemoteWrite
	if err := c.Read(op.local, spans...); err != nil {
		return err
	}
	return c.Check()
}

// postponeRead is for a fenced read that asks for no completion. The program learns
// of its end from the owner, by any way, so the datagram must not leave before the
// data is in the program's memory. It then reads one byte again, to spend the key.
func (s *socket) postponeRead(m *outgoing) {
	last := *m.RDMA
	last.Local = [][]byte{make([]byte, 1)}
	s.postponeTransfer(m)
	s.postpone(&outgoing{Message: rds.Message{Addr: m.Addr, Data: m.Data, RDMA: &last}, read: m.read}, false)
}

// postponeTransfer adds a message's read or write to the backlog, without its datagram.
func (s *socket) postponeTransfer(m *outgoing) {
	transfer := outgoing{Message: m.Message}
	transfer.Data, transfer.RDMA.Silent = nil, true
	s.postpone(&transfer, false)
}

// await reports whether a read has succeeded. If not, its own failure is reported.
func (op *operation) await(ctx context.Context) bool {
	select {
	case err := <-op.done:
		return err == nil
	case <-ctx.Done():
		return false
	}
}

// receiveInto prepares an operation whose result is size bytes for the given spans.
func (op *operation) receiveInto(c *call, size int, spans ...span) error {
	target, err := c.OpenMemory(spans...)
	if err != nil {
		return err
	}
	if op.local, err = rds.Alloc(size); err != nil {
		target.Close()
		return err
	}
	op.target = &target
	return nil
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
		op.target.Close()
	}
	_ = rds.Free(op.local) // cannot fail for what Alloc gave
}

// releaseMemory is for a socket whose port has closed.
func (s *socket) releaseMemory() {
	for key := range s.staged {
		s.unstage(key)
	}
	for token, op := range s.operations {
		s.removeOperation(token, op)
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
	if op.target != nil && err == nil && !s.closed {
		_, err = op.target.WriteAt(op.local, 0)
	}
	s.removeOperation(token, op)
	if op.done != nil {
		op.done <- err
	}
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
