//go:build linux && !gords_portable

package emulate

import (
	"cmp"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
)

// The kernel tells nobody that a trapped thread has a signal, so a call that waits
// is looked at after a quarter of its age. Once that would be over latestLook, it
// joins the sleepers.
const (
	soonestLook = 2 * time.Millisecond
	latestLook  = 25 * time.Millisecond
	// lookSpacing keeps the looks at very many threads to a small part of a core.
	lookSpacing = 250 * time.Microsecond
)

// obstacle is why a call cannot go on.
type obstacle uint8

const (
	noInput obstacle = iota
	noRoom
	congestion
)

// wait is the state of a call that blocks.
type wait struct {
	obstacle obstacle
	// timeout counts from since, and is 0 if there is none.
	timeout time.Duration
	since   time.Time
	// timer is nil unless the call is among its socket's waiters.
	timer *time.Timer
	// pid is the caller's, once it has joined the sleepers.
	pid int
}

// block returns errWait, or the error of a call that must not wait.
func (s *socket) block(c *call, flags int, o obstacle) error {
	refusal, timeout := unix.EAGAIN, s.receiveTimeout
	switch o {
	case noRoom:
		timeout = s.sendTimeout
	case congestion:
		refusal, timeout = unix.ENOBUFS, 0
	}
	if flags&unix.MSG_DONTWAIT != 0 {
		return refusal
	}
	if c.timer == nil {
		if nonblocking, err := c.nonblocking(&s.descriptor); nonblocking || err != nil {
			return cmp.Or(err, error(refusal))
		}
		c.since = time.Now()
	}
	c.obstacle, c.timeout = o, timeout
	return errWait
}

func (s *socket) keep(c *call) {
	s.waiters = append(s.waiters, c)
	c.timer = time.AfterFunc(c.untilTimeout(soonestLook), func() { s.look(c) })
}

// untilTimeout returns the time that the call has left, if that is under limit.
func (w *wait) untilTimeout(limit time.Duration) time.Duration {
	if w.timeout > 0 {
		return min(limit, w.timeout-time.Since(w.since))
	}
	return limit
}

// look ends a waiting call if it has a signal or its time is up.
func (s *socket) look(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.timer == nil {
		return
	}
	if pause := max(time.Since(c.since)/4, soonestLook); pause < latestLook {
		c.timer.Reset(c.untilTimeout(pause))
	} else {
		c.timer.Reset(c.untilTimeout(math.MaxInt64))
		if c.pid == 0 {
			caller, _ := c.Identity() // Signalled meets the same error
			c.pid = caller.PID
		}
		s.emulator.sleepers.add(c.timer, c.pid) // first, so that no signal falls in between
	}
	switch signalled, err := c.Signalled(); {
	case err != nil:
		s.end(c, err)
	case signalled:
		s.end(c, seccomp.Restart)
	case c.timeout > 0 && time.Since(c.since) >= c.timeout:
		s.end(c, unix.ETIMEDOUT)
	}
}

func (s *socket) end(c *call, err error) {
	s.forget(c)
	c.finish(0, err)
}

func (s *socket) forget(c *call) {
	if c.pid != 0 {
		s.emulator.sleepers.remove(c.timer)
	}
	c.timer.Stop()
	c.timer = nil
	i := slices.Index(s.waiters, c)
	s.waiters = slices.Delete(s.waiters, i, i+1)
}

// dropKilled lets go of the descriptor for calls whose threads have gone.
func (s *socket) dropKilled() {
	for _, c := range slices.Backward(s.waiters) {
		if err := c.Check(); err != nil {
			s.end(c, err)
		}
	}
}

// wake tries the calls again that may now go on, and shows what is left to poll.
func (s *socket) wake() {
	for i := 0; i < len(s.waiters); i++ {
		c := s.waiters[i]
		if (c.obstacle == noInput && s.next() > cookies || c.obstacle == noRoom && !s.full()) && s.attempt(c) {
			s.forget(c)
			i--
		}
	}
	s.showReadiness(nil)
}

// uncongested tells the program, and its calls that wait, that a port has cleared.
func (s *socket) uncongested(port uint16) {
	if cleared := s.refused & congestionBit(port); cleared != 0 {
		s.refused &^= cleared
		s.news, s.roomNews = true, true
		if s.monitor {
			s.cleared |= cleared
		} else {
			s.hinted = true
		}
	}
	s.retryCongested()
}

func (s *socket) retryCongested() {
	for _, c := range s.waiters {
		if c.obstacle == congestion {
			c.obstacle = noRoom
		}
	}
}

func congestionBit(port uint16) uint64 { return 1 << (port % 64) }
