//go:build linux && !gords_portable

package emulate

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/preload"
	"github.com/gords/gords/rds"
)

const (
	// maxUnread bounds the completions and cookies that a program has not read.
	maxUnread = 1 << 16
	// A backlog asks at growing intervals why its destination takes nothing.
	firstInquiry = 5 * time.Millisecond
	lastInquiry  = time.Second
	// headerSize is what a datagram counts for besides its payload.
	headerSize = preload.Overhead
)

var errFull = errors.New("the send buffer is full")

// outgoing is a message that the socket is accepting, or has accepted.
type outgoing struct {
	rds.Message
	// mapped says that Cookie was registered for this message.
	mapped bool
	// An atomic operation, or else a read, has to succeed before the datagram leaves.
	atomic *atomicOp
	read   *operation
}

// outbox holds what the socket has accepted and its port has not. A port cannot
// be asked whether it has room. So the first datagram that it refuses is
// accepted, as Linux lets one overshoot, and the socket is full until that is gone.
type outbox struct {
	backlogs map[rds.Addr]*backlog
	// accepted is the cost of all that the program has sent.
	accepted int
}

// backlog is what waits for one destination. A goroutine sends it.
type backlog struct {
	// These are guarded by the socket's lock.
	queue              []*outgoing
	bytes              int
	starved, congested bool

	// sending is held, without the socket's lock, during calls on the port.
	sending sync.Mutex
	cancel  context.CancelCauseFunc
	done    chan struct{}
}

func (s *socket) full() bool {
	bytes := 0
	for _, b := range s.backlogs {
		if b.congested { // the library may have accepted a bufferful for it, which must not hold up the others
			bytes += b.bytes / 2
		} else {
			bytes += b.bytes
		}
		if b.starved || bytes >= s.sendBuffer {
			return true
		}
	}
	return len(s.completed)+len(s.released) >= maxUnread || s.transfers.full()
}

// admits returns why the socket takes nothing for a destination now, if so.
func (s *socket) admits(to rds.Addr) error {
	if b := s.backlogs[to]; b != nil && b.congested {
		return unix.ENOBUFS
	}
	if s.full() {
		return errFull
	}
	return nil
}

// postpone adds a copy of m to the backlog of its destination.
func (s *socket) postpone(m *outgoing, starved bool) {
	b := s.backlogs[m.Addr]
	if b == nil {
		ctx, cancel := context.WithCancelCause(context.Background())
		b = &backlog{starved: starved, cancel: cancel, done: make(chan struct{})}
		if s.backlogs == nil {
			s.backlogs = map[rds.Addr]*backlog{}
		}
		s.backlogs[m.Addr] = b
		s.workers.Go(func() { s.sendBacklog(ctx, b) })
	}
	kept := *m
	kept.Data = slices.Clone(m.Data)
	b.queue, b.bytes = append(b.queue, &kept), b.bytes+headerSize+len(m.Data)
}

func (s *socket) sendBacklog(ctx context.Context, b *backlog) {
	defer close(b.done)
	defer b.cancel(nil)
	for more := true; more; {
		s.mu.Lock()
		m := b.queue[0]
		s.mu.Unlock()
		var err error
		proceed := true
		if m.atomic != nil {
			proceed = s.runAtomic(ctx, b, m)
		} else if m.read != nil {
			proceed = m.read.await(ctx)
		}
		if proceed {
			err = s.insist(ctx, b, m)
		}

		s.mu.Lock()
		if err != nil {
			s.fail(m, err)
		}
		b.queue, b.bytes = b.queue[1:], b.bytes-headerSize-len(m.Data)
		if more = len(b.queue) > 0; !more && s.backlogs[m.Addr] == b {
			delete(s.backlogs, m.Addr)
		}
		s.setObstacle(b, m.Addr, nil)
		s.mu.Unlock()
	}
}

// insist sends a message, and meanwhile keeps the backlog's obstacle current: a
// congested destination must not hold up the others. It is called without the lock.
func (s *socket) insist(ctx context.Context, b *backlog, m *outgoing) error {
	try := func(ctx context.Context, flags rds.Flags) error {
		b.sending.Lock()
		defer b.sending.Unlock()
		m.Flags = m.Flags&^rds.DontWait | flags
		return s.port.SendMsg(ctx, &m.Message)
	}
	for patience := firstInquiry; ; patience = min(2*patience, lastInquiry) {
		limited, cancel := context.WithTimeout(ctx, patience)
		err := try(limited, 0)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
			err = try(ctx, rds.DontWait)
		}
		switch {
		case err != nil && ctx.Err() != nil:
			return context.Cause(ctx)
		case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.ENOBUFS):
			return err
		}
		s.mu.Lock()
		s.setObstacle(b, m.Addr, err)
		s.mu.Unlock()
	}
}

// setObstacle records the port's latest answer to a backlog.
func (s *socket) setObstacle(b *backlog, to rds.Addr, err error) {
	congested := errors.Is(err, unix.ENOBUFS)
	if b.congested && !congested {
		s.uncongested(to.Port)
	}
	if congested && !b.congested {
		s.revokeApprovals()
	}
	b.starved, b.congested = errors.Is(err, unix.EAGAIN), congested
	s.wake()
}

// cancel serves RDS_CANCEL_SENT_TO.
func (s *socket) cancel(to rds.Addr) error {
	if b := s.backlogs[to]; b != nil {
		delete(s.backlogs, to)
		b.cancel(rds.ErrCanceled)
		// A send that is under way must end first, to be canceled with the rest.
		b.sending.Lock()
		defer b.sending.Unlock()
	}
	return s.port.CancelSentTo(to)
}

// finishBacklogs waits for them until ctx ends. It is called without the lock.
func (s *socket) finishBacklogs(ctx context.Context) {
	s.mu.Lock()
	backlogs := slices.Collect(maps.Values(s.backlogs))
	s.mu.Unlock()
	for _, b := range backlogs {
		select {
		case <-b.done:
		case <-ctx.Done():
			b.cancel(rds.ErrUndelivered)
			<-b.done
		}
	}
}
