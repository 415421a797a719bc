//go:build linux && !gords_portable

// Package poll watches a node's links with epoll.
//
// The links are in an epoll set of their own, which any goroutine can poll
// without involving Go's scheduler. To sleep, a goroutine parks in Go's poller
// on a second set, the gate, whose only member is the first. Switching that
// membership off is what keeps the runtime from waking a thread for each packet
// while a goroutine is already polling.
package poll

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
)

const maxEvents = 64

// Epoll is a [transport.Poller] for links with real descriptors.
type Epoll struct {
	links, gateFD int
	gated         bool // if not, gateFD is a duplicate of links
	gate          *os.File
	nap, alarm    *alarm
	gateConn      syscall.RawConn

	polled, waited [maxEvents]unix.EpollEvent
	// harvest is Wait's callback, and harvested its result. They are fields so
	// that Wait allocates nothing.
	harvest   func(uintptr) bool
	harvested int
	slept     bool
	waiting   atomic.Bool

	// mu guards members and changes of muted, which means that the only member is out of the set.
	mu      sync.Mutex
	members map[int]unix.EpollEvent
	muted   atomic.Bool
}

// New returns a disarmed poller. One that is not gated is always armed, and wakes
// a sleeper a little sooner.
func New(gated bool) (*Epoll, error) {
	p := &Epoll{links: -1, gated: gated, members: map[int]unix.EpollEvent{}}
	if err := p.open(); err != nil {
		p.Close()
		return nil, fmt.Errorf("create a poller: %w (if descriptors ran out, raise ulimit -n)", err)
	}
	p.harvest = func(uintptr) bool {
		if p.slept {
			return true // the caller may well know which link to read
		}
		p.harvested, p.slept = p.collect(&p.waited), true
		return p.harvested > 0
	}
	return p, nil
}

func (p *Epoll) open() (err error) {
	if p.links, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	if p.nap, err = newAlarm(); err != nil {
		return err
	}
	if p.alarm, err = newAlarm(); err != nil {
		return err
	}
	if p.gated {
		p.gateFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	} else {
		p.gateFD, err = unix.FcntlInt(uintptr(p.links), unix.F_DUPFD_CLOEXEC, 0)
	}
	if err != nil {
		return err
	}
	if err = unix.SetNonblock(p.gateFD, true); err == nil && p.gated {
		err = unix.EpollCtl(p.gateFD, unix.EPOLL_CTL_ADD, p.links, &unix.EpollEvent{})
	}
	p.gate = os.NewFile(uintptr(p.gateFD), "rds gate")
	if err != nil {
		return err
	}
	if p.gateConn, err = p.gate.SyscallConn(); err != nil {
		return err
	}
	return p.gate.SetReadDeadline(time.Time{}) // fails if Go's poller did not take the file
}

// Watch implements [transport.Poller].
func (p *Epoll) Watch(link transport.Link, id int32, before, now transport.Interest) error {
	op := unix.EPOLL_CTL_MOD
	switch {
	case before == 0:
		op = unix.EPOLL_CTL_ADD
	case now == 0: // a member would go on reporting errors
		op = unix.EPOLL_CTL_DEL
	}
	event := unix.EpollEvent{Fd: id}
	if now&transport.Readable != 0 {
		event.Events |= unix.EPOLLIN
	}
	if now&transport.Writable != 0 {
		event.Events |= unix.EPOLLOUT
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unmute()
	err := unix.EpollCtl(p.links, op, link.Descriptor(), &event)
	if now == 0 {
		delete(p.members, link.Descriptor())
	} else if err == nil {
		p.members[link.Descriptor()] = event
	}
	return os.NewSyscallError("epoll_ctl", err)
}

// Mute implements [transport.Poller].
func (p *Epoll) Mute() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.gated && len(p.members) == 1 && !p.muted.Load() {
		for fd := range p.members {
			p.muted.Store(unix.EpollCtl(p.links, unix.EPOLL_CTL_DEL, fd, nil) == nil)
		}
	}
}

// unmute is called with mu. If the kernel has no memory for it, the link times out.
func (p *Epoll) unmute() {
	if p.muted.Swap(false) {
		for fd, event := range p.members {
			_ = unix.EpollCtl(p.links, unix.EPOLL_CTL_ADD, fd, &event)
		}
	}
}

func (p *Epoll) listen() {
	if p.muted.Load() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.unmute()
	}
}

// Poll implements [transport.Poller].
func (p *Epoll) Poll(ids []int32) []int32 {
	p.listen()
	return appendIDs(ids, p.polled[:p.collect(&p.polled)])
}

// Wait implements [transport.Poller].
func (p *Epoll) Wait(ids []int32) []int32 {
	p.slept = false
	p.waiting.Store(true)
	defer p.waiting.Store(false)
	if err := p.gateConn.Read(p.harvest); err != nil {
		_ = p.gate.SetReadDeadline(time.Time{}) // takes back the interrupt
		return ids
	}
	return appendIDs(ids, p.waited[:p.harvested])
}

func (p *Epoll) collect(events *[maxEvents]unix.EpollEvent) int {
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.links), uintptr(unsafe.Pointer(events)), maxEvents, 0, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

func appendIDs(ids []int32, events []unix.EpollEvent) []int32 {
	for i := range events {
		ids = append(ids, events[i].Fd)
	}
	return ids
}

// Interrupt implements [transport.Poller].
func (p *Epoll) Interrupt() { _ = p.gate.SetReadDeadline(time.Unix(1, 0)) }

// Arm implements [transport.Poller].
func (p *Epoll) Arm(on bool) {
	if !p.gated {
		return
	}
	var event unix.EpollEvent
	p.listen()
	if on {
		event.Events = unix.EPOLLIN
	}
	_ = unix.EpollCtl(p.gateFD, unix.EPOLL_CTL_MOD, p.links, &event) // changing a member cannot fail
	// Switching on wakes nobody if the gate still lists its member as ready from
	// an earlier event, so a sleeper would miss what came while it was off.
	if on && p.waiting.Load() {
		var ready [1]unix.EpollEvent
		if n, _ := unix.EpollWait(p.gateFD, ready[:], 0); n != 0 {
			p.Interrupt()
		}
	}
}

// Nap implements [transport.Poller].
func (p *Epoll) Nap(d time.Duration) {
	p.nap.set(d)
	p.nap.wait()
}

// SetAlarm implements [transport.Poller].
func (p *Epoll) SetAlarm(d time.Duration) { p.alarm.set(d) }

// AwaitAlarm implements [transport.Poller].
func (p *Epoll) AwaitAlarm() { p.alarm.wait() }

// Close frees the descriptors. No other call may be in progress or follow.
func (p *Epoll) Close() {
	_ = p.gate.Close() // a nil file is fine
	p.nap.close()
	p.alarm.close()
	if p.links >= 0 {
		_ = unix.Close(p.links)
	}
}
