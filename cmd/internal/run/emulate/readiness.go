//go:build linux && !gords_portable

package emulate

import (
	"bytes"
	"cmp"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
)

// maxTokens bounds those in a descriptor's queue.
const maxTokens = 256

// readiness is what a socket has shown through its descriptor.
type readiness struct {
	// tokens have been posted, oldest first. The program may have read some.
	tokens []token
	// news asks for an edge of input, and roomNews for one of output.
	news, roomNews bool
	reader         reader
	// misread counts the reads that have returned 0 for a token which is only for poll.
	misread int
	// lastSender is where the descriptor was at the latest send.
	lastSender struct {
		thread int32
		fd     int
	}
}

// token is a message in the descriptor's queue, and what the program has received if it reads that.
type token struct {
	kind input
	data []byte
}

// reader is how the program has last received.
type reader uint8

const (
	unknownReader reader = iota
	trappedReader
	directReader
)

// review looks at what the program has done to its descriptor without a trap,
// and reports whether the socket is closed.
func (s *socket) review() (closed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return true
	}
	s.dropKilled()
	if s.hungUp() {
		s.close()
		return true
	}
	if len(s.tokens) > 0 && s.allRead() {
		s.settleTokens(nil)
	}
	s.wake()
	return false
}

// showReadiness makes the descriptor agree with the socket. It can take readiness
// away only during a call; c is nil otherwise.
func (s *socket) showReadiness(c *call) {
	if s.closed {
		return
	}
	s.reviewOffer()
	if c != nil && (s.next() == nothing || !s.exposed && len(s.tokens) >= maxTokens/2) {
		_ = s.withdrawTokens(c) // else the next call does it
	}
	switch {
	case s.offerInput():
	case s.next() == nothing:
	case s.exposed:
		s.postInput()
	case len(s.tokens) == 0 || s.news && len(s.tokens) < maxTokens:
		_ = s.post(token{}) // fails only after the last close
	}
	s.news = false
	s.deductAhead()
	s.showRoom(c)
	s.grantCredit()
}

func (s *socket) showRoom(c *call) {
	switch full := s.full(); {
	case full && !s.unwritable && c != nil && s.ballasts >= leastBallasts:
		if theirs, err := c.borrow(&s.descriptor); err == nil { // else the next call does it
			s.setWritable(theirs, false)
		}
	case !full && (s.unwritable || s.roomNews):
		s.roomNews = false
		theirs, err := seccomp.Borrow(s.lastSender.thread, s.lastSender.fd, s.inode)
		if err != nil {
			theirs, err = seccomp.Borrow(int32(s.creator), s.lastSender.fd, s.inode)
		}
		if err == nil {
			s.setWritable(int(theirs), true)
			theirs.Close()
		} else if s.unwritable {
			s.dropBallast()
		}
	}
}

func (s *socket) post(t token) error {
	err := sendNow(s.own, t.data)
	if err == nil {
		s.tokens = append(s.tokens, t)
	}
	return err
}

// postInput gives an exposed descriptor all that a read should find. As on Linux,
// a read returns 0 for a notification.
func (s *socket) postInput() {
	if s.guarded && len(s.tokens) > 0 {
		return
	}
	s.guarded = s.guarded && s.queues.Removing()
	kind := s.next()
	isPosted := func(t token) bool { return t.kind == kind }
	spurious := kind == hint && s.reader == directReader
	if kind != datagram && !spurious && !slices.ContainsFunc(s.tokens, isPosted) {
		_ = s.post(token{kind: kind}) // if the queue is full, it is readable
	}
	s.postDatagrams()
	if len(s.tokens) == 0 && !spurious {
		_ = s.post(token{}) // fails only after the last close
	}
}

func (s *socket) postDatagrams() {
	posted, size := 0, 0
	for _, t := range s.tokens {
		posted, size = posted+number(t.kind == datagram), size+len(t.data)
	}
	limit := maxTokens
	switch {
	case s.guarded:
		limit = 1 - len(s.tokens)
	case s.reader == trappedReader: // each such call takes them all back
		limit = 1
	}
	for ; posted < limit && size < s.receiveBuffer && (posted < len(s.ahead) || s.readAhead()); posted++ {
		data := s.ahead[posted].Data
		err := s.post(token{datagram, data})
		if errors.Is(err, unix.EMSGSIZE) {
			s.emulator.remark(s.emulator.log.Warn, "a datagram is too large for the copy of an RDS descriptor, so that only "+
				"recv or the preloaded library can take it; raise net.core.wmem_max to 1048576")
		}
		if err != nil {
			return
		}
		size += len(data)
	}
}

// withdrawTokens takes them back through the program's end.
func (s *socket) withdrawTokens(c *call) error {
	if len(s.tokens) == 0 {
		return nil
	}
	theirs, err := c.borrow(&s.descriptor)
	if err != nil {
		return err
	}
	longest := slices.MaxFunc(s.tokens, func(a, b token) int { return len(a.data) - len(b.data) })
	buffer := make([]byte, len(longest.data))
	var withdrawn [][]byte
	for range s.tokens {
		size, err := takeNow(theirs, buffer)
		if err != nil {
			break
		}
		withdrawn = append(withdrawn, slices.Clone(buffer[:size]))
	}
	s.settleTokens(withdrawn)
	return nil
}

// settleTokens consumes what the program has read: all but the withdrawn tokens.
// Its reads may have come between ours, so those are known by their contents.
func (s *socket) settleTokens(withdrawn [][]byte) {
	position := 0
	for _, t := range s.tokens {
		position += number(t.kind == datagram)
	}
	for _, t := range slices.Backward(s.tokens) {
		position -= number(t.kind == datagram)
		if last := len(withdrawn) - 1; last >= 0 && bytes.Equal(withdrawn[last], t.data) {
			withdrawn = withdrawn[:last]
			continue
		}
		if s.removedByLibrary() {
			continue
		}
		s.reader = directReader
		s.misread += number(s.exposed && t.kind <= hint)
		if t.kind == datagram {
			s.dropAhead(position)
		} else {
			s.consume(t.kind, 1)
		}
	}
	s.tokens = slices.Delete(s.tokens, 0, len(s.tokens))
}

// passExposed serves the calls after which reads may not be trapped.
func (s *socket) passExposed(c *call) (int, error) {
	if s.exposed {
		return 0, errPass
	}
	if err := s.endOffers(c); err != nil {
		return 0, err
	}
	s.expose(s.emulator.epoll)
	return 0, cmp.Or(s.withdrawTokens(c), errPass)
}

// exposePassed exposes the sockets that a send on another socket passes on.
func (e *Emulator) exposePassed(c *call) {
	count := uint64(1)
	if c.Syscall() == unix.SYS_SENDMMSG {
		count = batchLength(c)
	}
	for i := range count {
		if c.header.read(c, c.Arg(1)+i*sizeofBatchEntry) != nil {
			return
		}
		messages, _ := c.header.readControl(c) // the kernel refuses the call if this fails
		for _, m := range messages {
			if m.Header.Level != unix.SOL_SOCKET || m.Header.Type != unix.SCM_RIGHTS {
				continue
			}
			for rest := m.Data; len(rest) >= 4; rest = rest[4:] {
				if c.fd = int(native.Uint32(rest)); c.fd >= firstReserved && c.fd <= lastReserved {
					s, _ := e.socketAt(&c.Call, c.fd) // its memory was just read
					s.exposeThrough(c)
				}
			}
		}
	}
}

// exposeFetched exposes the socket that pidfd_getfd is about to copy, if it is one.
// The kernel refuses the call for whatever fails here.
func (e *Emulator) exposeFetched(c *call) {
	defer c.giveBack()
	c.fd = c.Int(1)
	borrowed, inode, err := c.BorrowFetched()
	if err == nil {
		c.borrowed = borrowed
		e.lookup(inode).exposeThrough(c)
	}
}

func (s *socket) exposeThrough(c *call) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		_, _ = s.passExposed(c) // fails only if another thread has closed the descriptor
		s.showReadiness(c)
		c.giveBack()
	}
}
