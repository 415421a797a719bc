//go:build linux && !gords_portable

package emulate

import (
	"context"
	"sync"

	"github.com/gords/gords/rds"
)

// notifications is how a socket takes those of its port. A goroutine waits for
// them, and a call can make it hand over what it has.
type notifications struct {
	// interrupt ends the goroutine's wait. It is nil if there is no goroutine.
	interrupt context.CancelFunc
	// taking guards taken, and is held throughout that wait.
	taking sync.Mutex
	taken  []rds.Notification
}

func (s *socket) startNotifications() {
	if s.interrupt == nil {
		s.interrupt = func() {}
		s.workers.Go(s.takeNotifications)
	}
}

// takeNotifications runs until the port fails or closes.
func (s *socket) takeNotifications() {
	for failed := false; !failed; {
		ctx, cancel := context.WithCancel(context.Background())
		s.mu.Lock()
		s.interrupt = cancel
		s.taking.Lock()
		s.mu.Unlock()
		n, err := s.port.RecvNotification(ctx, 0)
		if err == nil {
			s.taken = append(s.taken, n)
		}
		s.taking.Unlock()
		failed = err != nil && ctx.Err() == nil
		cancel()

		s.mu.Lock()
		s.collectNotifications()
		if failed {
			s.interrupt = nil
			s.retryCongested() // those calls meet the error too
		}
		s.wake()
		s.mu.Unlock()
	}
}

// awaitPreceding takes the completions that came before the port's first datagram,
// which may be the peer's answer to one of those operations.
func (s *socket) awaitPreceding() {
	if len(s.operations) > 0 && s.interrupt != nil {
		s.interrupt()
		s.collectNotifications()
	}
}

// collectNotifications acts on all that have come.
func (s *socket) collectNotifications() {
	s.taking.Lock()
	defer s.taking.Unlock()
	for {
		n, err := s.port.RecvNotification(context.Background(), rds.DontWait)
		if err != nil {
			break
		}
		s.taken = append(s.taken, n)
	}
	for _, n := range s.taken {
		switch n.Kind {
		case rds.Completed:
			s.complete(n.Token, n.Addr, n.Err)
		case rds.Uncongested:
			s.uncongested(n.Addr.Port)
		}
	}
	s.taken = s.taken[:0]
}
