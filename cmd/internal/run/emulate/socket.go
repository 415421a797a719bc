//go:build linux && !gords_portable

package emulate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/rds"
)

// socket is an AF_RDS socket of the program.
type socket struct {
	emulator *Emulator
	// creator is the process that opened it, and number its reserved number there, if any.
	creator int
	number  atomic.Int32
	// network is its namespace, or nil for that of this process.
	network *os.File
	// local is set by bind, and gone is closed once the port is free again.
	local atomic.Pointer[rds.Addr]
	gone  chan struct{}

	// mu guards the rest, and is held while a call is served.
	mu     sync.Mutex
	closed bool
	// port is nil until bind. Its goroutines are counted in workers.
	port    *rds.Socket
	workers sync.WaitGroup
	peer    rds.Addr
	// lost counts the failures that the program was not told of, by their text.
	lost map[string]int

	descriptor
	readiness
	options
	inbox
	outbox
	regions regions
	staging
	transfers
	notifications
	library
	// waiters are the calls that block, oldest first.
	waiters []*call

	sendPattern, receivePattern seccomp.Pattern
}

// open serves socket and socketpair.
func (e *Emulator) open(c *call) (int, error) {
	const typeMask, lastType = 0xf, unix.SOCK_PACKET
	kind, flags := c.Int(1)&typeMask, c.Int(1)&^typeMask
	switch {
	case c.Int(1) == afrds.ProbeType:
		return 0, unix.ESOCKTNOSUPPORT
	case flags&^(unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC) != 0 || kind > lastType:
		return 0, unix.EINVAL
	case kind != unix.SOCK_SEQPACKET || c.Int(2) != 0:
		return 0, unix.ESOCKTNOSUPPORT
	case c.Syscall() == unix.SYS_SOCKETPAIR:
		return 0, e.unsupported(unix.EOPNOTSUPP, "socketpair")
	}
	network, err := e.networkOf(c)
	if err != nil {
		return 0, err
	}
	caller, _ := c.Identity() // if it has gone, install fails
	d, theirs, err := newDescriptor(flags&unix.SOCK_NONBLOCK != 0)
	if err != nil {
		network.Close()
		return 0, err
	}
	defer unix.Close(theirs)
	s := &socket{emulator: e, creator: caller.PID, network: network, gone: make(chan struct{}), descriptor: d, options: newOptions(theirs)}
	s.woken = make(chan struct{}, 1)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setWritable(theirs, true)
	e.add(s)
	if err := s.watch(e.epoll, unix.EPOLL_CTL_ADD); err != nil {
		s.close()
		return 0, err
	}
	return s.install(c, theirs, flags&unix.SOCK_CLOEXEC != 0)
}

// install gives the program its end, under a reserved number if it can have one.
func (s *socket) install(c *call, theirs int, closeOnExec bool) (int, error) {
	s.emulator.opening.Lock()
	defer s.emulator.opening.Unlock()
	free := func(fd int) bool {
		_, err := c.SocketInode(fd)
		return errors.Is(err, unix.ENOENT)
	}
	if free(crowded) {
		number := firstReserved
		for number <= lastReserved && !free(number) {
			number++
		}
		if number <= lastReserved {
			if _, err := c.Install(theirs, number, closeOnExec); !errors.Is(err, unix.EBADF) { // else over its limit
				s.number.Store(int32(number))
				return number, err
			}
		}
	}
	s.expose(s.emulator.epoll)
	return c.Install(theirs, -1, closeOnExec)
}

// isAt reports whether the caller surely has the socket as fd.
func (s *socket) isAt(c *seccomp.Call, fd int) bool {
	if !s.mu.TryLock() { // the call may be for another socket, which must not wait for this one
		return false
	}
	defer s.mu.Unlock()
	return !s.closed && c.Has(fd, &s.mark)
}

// serve answers a call, or reports that it keeps it.
func (s *socket) serve(c *call) (kept bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if kept = !s.attempt(c); kept {
		s.keep(c)
	}
	s.wake()
	return kept
}

// attempt reports whether it has answered the call.
func (s *socket) attempt(c *call) bool {
	if s.closed {
		c.finish(0, unix.ENETDOWN)
		return true
	}
	s.collectSends()
	result, err := c.handle(s, c)
	s.showReadiness(c)
	if errors.Is(err, errWait) {
		return false
	}
	c.finish(result, err)
	return true
}

// close starts to close the socket, unless that has begun.
func (s *socket) close() {
	if s.closed {
		return
	}
	s.closeQueues()
	s.closed = true
	s.regions.revoked.Store(true)
	for len(s.waiters) > 0 {
		s.end(s.waiters[0], unix.ENETDOWN)
	}
	unix.Close(s.own)
	s.mark.Close()
	go func() {
		if s.port != nil {
			s.closePort()
		}
		s.network.Close()
		s.emulator.remove(s)
		close(s.gone)
	}()
}

// hasClosed is review, but gives up on a socket whose call waits for its node. It is
// called without the lock.
func (s *socket) hasClosed() bool {
	closed := make(chan bool, 1)
	go func() { closed <- s.review() }()
	select {
	case is := <-closed:
		return is
	case <-time.After(s.emulator.linger + time.Second):
		s.emulator.remark(s.emulator.log.Warn, fmt.Sprintf("the node of %v does not answer, so datagrams may be lost; check rdsd", s.local.Load()))
		return false
	}
}

// closePort delivers or reports what the socket has accepted. It is called
// without the lock.
func (s *socket) closePort() {
	ctx, cancel := context.WithTimeout(context.Background(), s.emulator.linger)
	defer cancel()
	s.finishBacklogs(ctx)
	end, _ := ctx.Deadline()
	_ = s.port.SetLinger(max(time.Until(end), 0)) // Close meets the same error
	err := s.port.Close()
	s.stopReceiving()
	s.workers.Wait()

	s.mu.Lock()
	defer s.mu.Unlock()
	s.releaseMemory()
	s.loseAll(err)
	for text, count := range s.lost {
		s.emulator.log.Warn(fmt.Sprintf("%v has no receipt for %d %s", s.port.Addr(), count, text))
	}
}

// loseAll records the failures in an error of Close.
func (s *socket) loseAll(err error) {
	switch err := err.(type) { //nolint:errorlint // this walks the tree itself, to meet every leaf
	case nil:
	case *rds.DeliveryError:
		s.lose(err.Addr, err.Count, err.Err)
	case interface{ Unwrap() []error }:
		for _, each := range err.Unwrap() {
			s.loseAll(each)
		}
	case interface{ Unwrap() error }:
		s.loseAll(err.Unwrap())
	default:
		s.emulator.log.Warn(fmt.Sprintf("%v may have lost datagrams: %v", s.port.Addr(), err))
	}
}

// lose records datagrams that failed, unless the program asked for that.
func (s *socket) lose(to rds.Addr, count int, cause error) {
	const maxLines = 64
	if errors.Is(cause, rds.ErrCanceled) {
		return
	}
	if wrapper, ok := errors.AsType[*net.OpError](cause); ok {
		cause = wrapper.Err
	}
	reason, _, _ := strings.Cut(cause.Error(), ";") // the remedy is for programs in Go
	text := fmt.Sprintf("of its datagrams to %v: %s", to, reason)
	if !to.IP.IsValid() || len(s.lost) >= maxLines && s.lost[text] == 0 {
		text = "more of its datagrams"
	}
	if s.lost == nil {
		s.lost = map[string]int{}
	}
	s.lost[text] += count
}
