//go:build linux && !gords_portable

package afrds

import (
	"context"
	"fmt"
	"net"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// queuePairPoll is how often a send that maps memory looks for a queue pair.
// The kernel refuses such a send until there is one, and signals nothing.
const queuePairPoll = time.Millisecond

// Send queues one datagram. It waits for buffer space, for the end of
// congestion and, with m.Map, for the connection. Sends that must wait do so
// in turn, even if their destinations differ.
func (s *Socket) Send(ctx context.Context, m *Message) error {
	c := newCall(unix.SYS_SENDMSG, m.Data)
	defer c.release()
	if err := c.prepareSend(m); err != nil {
		return err
	}
	for {
		if err := s.run(ctx, c, &s.sending, m.DontWait); err != nil {
			return err
		}
		if c.errno != unix.EAGAIN || m.DontWait {
			break
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(queuePairPoll):
		}
	}
	switch {
	case c.blocked():
		return c.errno
	case c.errno != 0:
		return fmt.Errorf("send %d bytes to %v on kernel RDS: %w", len(m.Data), m.Addr, c.errno)
	case m.Map != nil:
		m.Cookie = c.cookie
	}
	return nil
}

// Recv returns the next completions, congestion update or datagram, in that
// order of priority; m.Kind says which.
func (s *Socket) Recv(ctx context.Context, m *Message) error {
	c := newCall(unix.SYS_RECVMSG, m.Data)
	defer c.release()
	for {
		if err := s.run(ctx, c, &s.receiving, m.DontWait); err != nil {
			return err
		}
		switch {
		case c.blocked():
			return c.errno
		case c.errno != 0:
			return fmt.Errorf("receive on kernel RDS socket %v: %w", s.local, c.errno)
		}
		c.finishRecv(m)
		if m.Kind != KindUncongested || s.monitor {
			return nil
		}
	}
}

// run makes the call and leaves its outcome in c. An error means that the
// socket was closed or that ctx ended.
func (s *Socket) run(ctx context.Context, c *call, d *direction, dontWait bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if s.raw.Control(c.tryOnce) != nil {
		return net.ErrClosed
	}
	if dontWait || !c.blocked() {
		return nil
	}
	err := d.await(ctx, c)
	if err != nil && s.closed.Load() {
		return net.ErrClosed
	}
	return err
}

// direction is the waiting side of sends or of receives. Go's poller admits
// one waiter for each, which a context interrupts through the deadline.
type direction struct {
	turn        chan struct{} // full while a call waits; guards the fields below
	poll        func(ready func(fd uintptr) bool) error
	setDeadline func(time.Time) error

	// The watch on a context outlives the call, since callers mostly pass the
	// same one again, and a new watch allocates.
	watched   <-chan struct{}
	stopWatch func() bool
	fired     chan struct{}
}

func newDirection(poll func(func(uintptr) bool) error, setDeadline func(time.Time) error) direction {
	return direction{turn: make(chan struct{}, 1), poll: poll, setDeadline: setDeadline}
}

func (d *direction) await(ctx context.Context, c *call) error {
	select {
	case d.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-d.turn }()
	if ctx.Done() != d.watched {
		d.watch(ctx)
	}
	err := d.poll(c.tryReady)
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// watch makes ctx, and no earlier context, end waits. Setting a deadline fails
// only on a closed socket, which the wait itself reports.
func (d *direction) watch(ctx context.Context) {
	if d.stopWatch != nil && !d.stopWatch() {
		<-d.fired
		_ = d.setDeadline(time.Time{})
	}
	fired := make(chan struct{})
	d.watched, d.fired = ctx.Done(), fired
	d.stopWatch = context.AfterFunc(ctx, func() {
		_ = d.setDeadline(time.Unix(1, 0))
		close(fired)
	})
}

// retire releases the watch of a closed socket.
func (d *direction) retire() {
	d.turn <- struct{}{}
	d.watch(context.Background())
	<-d.turn
}

func (c *call) invoke(fd uintptr) {
	for {
		if c.trap == unix.SYS_RECVMSG {
			c.header.Namelen = uint32(len(c.name))
			c.header.SetControllen(len(c.control))
		}
		n, _, errno := unix.Syscall(c.trap, fd, uintptr(unsafe.Pointer(&c.header)), unix.MSG_DONTWAIT)
		if c.n, c.errno = int(n), errno; errno != unix.EINTR {
			return
		}
	}
}

func (c *call) blocked() bool { return c.errno == unix.EAGAIN || c.errno == unix.ENOBUFS }

// ready makes the call, and reports false if the poller will signal a better
// moment for it.
func (c *call) ready(fd uintptr) bool {
	c.invoke(fd)
	if c.errno == unix.EAGAIN && c.mapped != nil {
		// With room in the buffer, what is missing is the queue pair.
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0)
		return n > 0 || err != nil
	}
	return !c.blocked()
}
