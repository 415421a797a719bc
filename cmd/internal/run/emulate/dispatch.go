//go:build linux && !gords_portable

package emulate

import (
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
)

// handler carries out a call on a socket, whose lock is held. Besides an errno
// it may return errPass or errWait.
type handler func(*socket, *call) (int, error)

var (
	errPass = errors.New("the kernel carries the call out")
	errWait = errors.New("the call waits, and is tried again")
)

// trap says when a system call is trapped, and how it is served.
type trap struct {
	handle handler
	// when holds alternatives. With none, the call is always trapped.
	when [][]seccomp.Condition
}

func only(conditions ...seccomp.Condition) [][]seccomp.Condition {
	return [][]seccomp.Condition{conditions}
}

func equal(arg int, value uint32) seccomp.Condition {
	return seccomp.Condition{Arg: arg, Low: value, High: value}
}

// reserved holds for the descriptor numbers that new sockets get. Calls that
// files take too are trapped only for those, since a trap is slow and a signal
// can make it fail with EINTR.
var reserved = seccomp.Condition{Arg: 0, Low: firstReserved, High: lastReserved}

var traps = func() map[int32]trap {
	all := map[int32]trap{
		unix.SYS_SOCKET:     {when: only(equal(0, unix.AF_RDS))},
		unix.SYS_SOCKETPAIR: {when: only(equal(0, unix.AF_RDS))},

		unix.SYS_BIND:        {handle: (*socket).bind},
		unix.SYS_CONNECT:     {handle: (*socket).connect},
		unix.SYS_GETSOCKNAME: {handle: (*socket).getsockname},
		unix.SYS_GETPEERNAME: {handle: (*socket).getpeername},
		unix.SYS_SETSOCKOPT:  {handle: (*socket).setsockopt},
		unix.SYS_GETSOCKOPT:  {handle: (*socket).getsockopt},
		unix.SYS_SENDTO:      {handle: (*socket).sendto},
		unix.SYS_SENDMSG:     {handle: (*socket).sendmsg},
		unix.SYS_SENDMMSG:    {handle: (*socket).sendmmsg},
		unix.SYS_RECVFROM:    {handle: (*socket).recvfrom},
		unix.SYS_RECVMSG:     {handle: (*socket).recvmsg},
		unix.SYS_RECVMMSG:    {handle: (*socket).recvmmsg},
		unix.SYS_SHUTDOWN:    {handle: refuse("shutdown")},
		unix.SYS_IOCTL: {(*socket).ioctl, [][]seccomp.Condition{
			{{Arg: 1, Low: ioctlSetTOS, High: ioctlLastPrivate}},
			{reserved, equal(1, unix.SIOCINQ)}, {reserved, equal(1, unix.SIOCOUTQ)},
		}},

		unix.SYS_READ:  {(*socket).read, only(reserved)},
		unix.SYS_READV: {(*socket).readv, only(reserved)},
		// Linux turns these into sends with MSG_EOR, which its RDS refuses.
		unix.SYS_WRITE:   {refuse("write"), only(reserved)},
		unix.SYS_WRITEV:  {refuse("writev"), only(reserved)},
		unix.SYS_LISTEN:  {refuse("listen"), only(reserved)},
		unix.SYS_ACCEPT:  {refuse("accept"), only(reserved)},
		unix.SYS_ACCEPT4: {refuse("accept"), only(reserved)},

		unix.SYS_PIDFD_GETFD: {when: only(seccomp.Condition{Arg: 1, Low: firstReserved, High: lastReserved})},
		unix.SYS_FCNTL: {(*socket).passExposed, [][]seccomp.Condition{
			{reserved, equal(1, unix.F_DUPFD)}, {reserved, equal(1, unix.F_DUPFD_CLOEXEC)},
		}},
	}
	for _, number := range append([]int32{unix.SYS_DUP, unix.SYS_DUP3, unix.SYS_PREADV2, unix.SYS_SPLICE}, legacyDups...) {
		all[number] = trap{(*socket).passExposed, only(reserved)}
	}
	return all
}()

func refuse(name string) handler {
	return func(s *socket, _ *call) (int, error) { return 0, s.emulator.unsupported(unix.EOPNOTSUPP, name) }
}

// Rules returns the calls that [Emulator.Serve] needs trapped.
func Rules() (rules []seccomp.Rule) {
	for number, t := range traps {
		if t.when == nil {
			rules = append(rules, seccomp.Rule{Syscall: number})
		}
		for _, conditions := range t.when {
			rules = append(rules, seccomp.Rule{Syscall: number, When: conditions})
		}
	}
	return rules
}

// stuckAfter is how long one call may hold up the others, at least.
const stuckAfter = 20 * time.Millisecond

// dispatcher takes calls one at a time, since several takers would all be woken
// for each. If a call gets stuck, as on a stopped rdsd, another takes over.
type dispatcher struct {
	emulator *Emulator
	listener *seccomp.Listener
	// turn is odd during a call. Whoever makes it even again takes the next one.
	turn atomic.Uint64
	// watched says that a timer is running to look at turn.
	watched atomic.Bool
}

// Serve starts to serve calls.
func (e *Emulator) Serve(l *seccomp.Listener) {
	go (&dispatcher{emulator: e, listener: l}).run()
}

func (d *dispatcher) run() {
	for c := new(call); ; {
		if err := d.listener.Next(&c.Call); err != nil {
			d.emulator.log.Fatal("cannot take the program's calls: " + err.Error())
		}
		turn := d.turn.Add(1)
		if !d.watched.Swap(true) {
			d.watch(turn)
		}
		if kept := d.emulator.dispatch(c); kept {
			c = new(call)
		}
		if !d.turn.CompareAndSwap(turn, turn+1) {
			return
		}
	}
}

func (d *dispatcher) watch(seen uint64) {
	time.AfterFunc(stuckAfter, func() {
		if seen%2 == 1 && d.turn.CompareAndSwap(seen, seen+1) {
			go d.run()
		}
		d.watched.Store(false)
		if turn := d.turn.Load(); turn%2 == 1 && !d.watched.Swap(true) {
			d.watch(turn)
		}
	})
}

// dispatch answers a call, or reports that a socket keeps it.
func (e *Emulator) dispatch(c *call) (kept bool) {
	c.begin()
	number := c.Syscall()
	switch {
	case number == unix.SYS_SOCKET || number == unix.SYS_SOCKETPAIR:
		c.finish(e.open(c))
		return false
	case number == unix.SYS_PIDFD_GETFD:
		e.exposeFetched(c)
	case e.hasSockets():
		s, err := e.socketAt(&c.Call, c.fd)
		if err != nil {
			c.finish(0, err)
			return false
		}
		if s != nil {
			c.handle = traps[number].handle
			return s.serve(c)
		}
		if number == unix.SYS_SENDMSG || number == unix.SYS_SENDMMSG {
			e.exposePassed(c)
		}
	}
	c.Pass()
	return false
}
