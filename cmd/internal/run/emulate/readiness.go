package emulate

import (
	"cmp"
	"fmt"

	"golang.org/x/sys/unix"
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
	if !s.full() {
		s.discardWrites()
	}
	if s.hungUp() {
		s.close()
		return true
	}
	if s.tokenRead() {
		s.consume(s.token, 1)
	}
	s.wake()
	return false
}

func (s *socket) discardWrites() {
	if s.drain() {
		s.emulator.remark(s.emulator.log.Warn,
			"the program wrote to a copy of an RDS descriptor, and the data is lost; Linux's RDS refuses write too, so use send")
	}
}

// showReadiness makes the descriptor agree with the socket. It can take readiness
// away only during a call; c is nil otherwise.
func (s *socket) showReadiness(c *call) {
	if s.closed {
		return
	}
	if s.posted && c != nil && s.next() == nothing {
		_ = s.withdrawToken(c) // else the next call does it
	}
	if !s.posted && s.next() != nothing {
		s.postToken()
	}
	switch full := s.full(); {
	case !full && s.ballasted:
		s.discardWrites()
	case full && !s.ballasted && c != nil:
		if theirs, err := c.borrow(&s.descriptor); err == nil { // else the next call does it
			s.addBallast(theirs)
		}
	}
}

func (s *socket) postToken() {
	s.token = nothing
	if s.exposed {
		s.token = s.next()
	}
	if s.token == datagram {
		payload := make([]byte, s.head.Size)
		err := s.peekDatagram(payload)
		if err == nil {
			err = s.post(payload)
		}
		if err == nil {
			return
		}
		s.token = nothing
		if errnoOf(err) == unix.EMSGSIZE {
			s.emulator.remark(s.emulator.log.Warn, fmt.Sprintf("read on a copy of an RDS descriptor returns 0 in place of "+
				"a datagram of %d bytes; use recv, or raise net.core.wmem_max", len(payload)))
		}
	}
	_ = s.post(nil) // fails only after the last close
}

func (s *socket) withdrawToken(c *call) error {
	if !s.posted {
		return nil
	}
	theirs, err := c.borrow(&s.descriptor)
	if err == nil && !s.withdraw(theirs) {
		s.consume(s.token, 1)
	}
	return err
}

// passExposed serves the calls after which reads may not be trapped.
func (s *socket) passExposed(c *call) (int, error) {
	if s.exposed {
		return 0, errPass
	}
	s.expose(s.emulator.epoll)
	return 0, cmp.Or(s.withdrawToken(c), errPass)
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
					e.socketAt(&c.Call, c.fd).exposeThrough(c)
				}
			}
		}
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
