//go:build linux && !gords_portable

package emulate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/preload"
	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/rds"
)

// input is a kind of thing to receive. A greater one comes first.
type input uint8

const (
	nothing input = iota
	// hint is only for poll: a port has cleared that refused a send.
	hint
	cookies
	datagram
	failure
	congestionUpdate
	completions
)

// inbox is what a socket has for the program. Datagrams stay in the port until
// the program has them, so that they count towards congestion and survive a fault.
type inbox struct {
	// ahead has those that were taken early, for the library or to be the tokens of an exposed descriptor.
	ahead []early
	// head describes the port's first datagram, if hasHead is set.
	head      rds.Message
	hasHead   bool
	headError error
	// emptied asks the receiving goroutine to wait for a datagram.
	emptied chan struct{}

	completed []afrds.Completion
	// refused has the congestion bits of sends that failed, until they are in cleared.
	refused, cleared uint64
	hinted           bool
	// released holds the cookies of zero-copy sends.
	released []uint32
}

// early is a datagram that has left the port. If it has a slot, its data is in that.
type early struct {
	rds.Message
	slot preload.Slot
}

func (b *inbox) bytesAhead() (bytes int) {
	for i := range b.ahead {
		bytes += b.ahead[i].Size
	}
	return bytes
}

func (s *socket) dropAhead(i int) {
	if slot := s.ahead[i].slot; slot != 0 {
		s.queues.Release(slot)
	}
	s.ahead = slices.Delete(s.ahead, i, i+1)
}

func (b *inbox) next() input {
	switch {
	case len(b.completed) > 0:
		return completions
	case b.cleared != 0:
		return congestionUpdate
	case len(b.ahead) > 0 || b.hasHead:
		return datagram
	case b.headError != nil:
		return failure
	case len(b.released) > 0:
		return cookies
	case b.hinted:
		return hint
	}
	return nothing
}

// first describes the next datagram, of which there must be one.
func (b *inbox) first() *rds.Message {
	if len(b.ahead) > 0 {
		return &b.ahead[0].Message
	}
	return &b.head
}

// consume removes count things of a kind, which the program has got.
func (s *socket) consume(kind input, count int) {
	s.news = true // the port does not tell of arrivals, so each that is left gets its edge now
	switch kind {
	case hint:
		s.hinted = false
	case completions:
		s.completed = s.completed[count:]
	case congestionUpdate:
		s.cleared = 0
	case cookies:
		s.released = s.released[count:]
	case datagram:
		if len(s.ahead) > 0 {
			s.dropAhead(0)
		} else {
			s.dropHead()
		}
	case failure:
		s.headError = nil
		s.refreshHead()
	}
}

func (s *socket) dropHead() {
	s.head = rds.Message{Flags: rds.DontWait}
	_ = s.port.RecvMsg(context.Background(), &s.head) // the next peek meets the same error
	s.hasHead = false
	s.refreshHead()
}

// readAhead moves the port's first datagram to ahead, if it has one.
func (s *socket) readAhead() bool {
	if !s.hasHead {
		return false
	}
	m := s.head
	m.Data = make([]byte, m.Size)
	if s.peekHead(m.Data) != nil {
		return false
	}
	s.ahead = append(s.ahead, early{Message: m})
	s.dropHead()
	return true
}

// refreshHead looks for a datagram unless it knows of one.
func (s *socket) refreshHead() {
	if s.port == nil || s.hasHead || s.headError != nil {
		return
	}
	s.head = rds.Message{Flags: rds.DontWait | rds.Peek}
	switch err := s.port.RecvMsg(context.Background(), &s.head); {
	case err == nil:
		s.hasHead = true
		s.awaitPreceding()
	case errors.Is(err, rds.ErrNodeRestarted):
		s.noteRestart()
		s.refreshHead()
	case errors.Is(err, unix.EAGAIN):
		select {
		case s.emptied <- struct{}{}:
		default:
		}
	default:
		s.headError = err
	}
}

// noteRestart tells the operator, since programs for Linux know no such error.
func (s *socket) noteRestart() {
	s.emulator.log.Warn(fmt.Sprintf("the node of %v has ended; the socket goes on with the next one, but may have missed datagrams", s.port.Addr()))
}

// peekDatagram copies the start of the first datagram.
func (s *socket) peekDatagram(into []byte) error {
	if len(s.ahead) == 0 {
		return s.peekHead(into)
	}
	copy(into, s.ahead[0].Data)
	return nil
}

// peekHead first brings the program the staged regions that the datagram may announce.
func (s *socket) peekHead(into []byte) error {
	s.unstageSpent(s.head.Time)
	return s.port.RecvMsg(context.Background(), &rds.Message{Data: into, Flags: rds.DontWait | rds.Peek})
}

func (s *socket) startReceiving() {
	s.emptied = make(chan struct{}, 1)
	s.refreshHead()
	s.workers.Go(func() {
		for range s.emptied {
			err := s.port.RecvMsg(context.Background(), &rds.Message{Flags: rds.Peek})
			if errors.Is(err, rds.ErrNodeRestarted) { // refreshHead meets any other error again
				s.noteRestart()
			}
			s.mu.Lock()
			if !s.closed {
				s.refreshHead()
				s.wake()
			}
			s.mu.Unlock()
		}
	})
}

func (s *socket) stopReceiving() { close(s.emptied) }

// putCompletions returns how many it has reported, which is at least one.
func (b *inbox) putCompletions(w *controlWriter) int {
	const size = 16
	count := min(len(b.completed), max(1, w.left()/unix.CmsgSpace(size)))
	for _, done := range b.completed[:count] {
		w.put(unix.SOL_RDS, cmsgRDMAStatus, native.AppendUint64(native.AppendUint64(nil, done.Token), uint64(done.Status)))
	}
	return count
}

// putCookies returns how many it has reported.
func (b *inbox) putCookies(w *controlWriter) int {
	const batch, size = 8, 4 + 4*8
	if len(b.released) == 0 || w.left() < unix.CmsgSpace(size) {
		return 0
	}
	count := min(len(b.released), batch)
	body := native.AppendUint32(make([]byte, 0, size), uint32(count))
	for _, cookie := range b.released[:count] {
		body = native.AppendUint32(body, cookie)
	}
	w.put(unix.SOL_RDS, cmsgZeroCopyCompletion, body[:size])
	return count
}

// putAncillary reports what comes with the first datagram.
func (s *socket) putAncillary(w *controlWriter) {
	m := s.first()
	if m.Cookie != 0 {
		w.put(unix.SOL_RDS, cmsgRDMADest, native.AppendUint64(nil, uint64(m.Cookie)))
	}
	arrived := m.Time
	if s.timestamp != 0 && !arrived.IsZero() {
		w.put(unix.SOL_SOCKET, uint32(s.timestamp), appendTime(nil, arrived.UnixNano(), time.Microsecond))
	}
	if count := s.trace[0]; count > 0 {
		const inQueue = 2 // the only one of the three points that a node measures
		var body [32]byte
		copy(body[:], s.trace[:1+count])
		for i, point := range s.trace[1 : 1+count] {
			if point == inQueue && !arrived.IsZero() {
				native.PutUint64(body[8+8*i:], uint64(max(time.Since(arrived), 0)))
			}
		}
		w.put(unix.SOL_RDS, cmsgLatency, body[:])
	}
}
