//go:build linux && !gords_portable

package client

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/syserr"
)

// errDown is how an attachment that takes no more calls answers. The port turns
// it into the reason, or tries again on the next attachment.
var errDown = errors.New("the attachment is down")

// attachment is a port's tie to one run of a node: the connection and the memory
// that they share. A port that outlives its node has one after another.
//
//	live ──▶ down ──▶ hung up ──▶ settled
//
// It is down once the node stops or Close gives up on it, hung up at the end of the
// connection, and settled when its loans have ended and its losses are on record.
type attachment struct {
	port *Port
	addr address.Socket
	node control.Node
	conn *net.UnixConn
	bell shm.Bell

	memory []byte
	shared *shm.Socket
	// users counts those who may touch memory. The last unmaps it.
	users atomic.Int64

	down, settled atomic.Bool
	// regionsEnded means that the node has said that it uses no region of the port any more.
	regionsEnded atomic.Bool
	hungUp       chan struct{}
	// farewell is the node's last word, if it had one.
	farewell atomic.Pointer[shm.Reply]
	// backlog is the records that come after the ring, from a node that stops, until they are due.
	backlog atomic.Pointer[[]byte]
	// lastNotices is the entries that came with the farewell. It may be read after hungUp.
	lastNotices []byte
	// overdue counts the calls that are left to a goroutine because the node does not answer.
	overdue atomic.Int32
	// quietAt is one more than the count of events when there was last no notification.
	quietAt atomic.Uint64

	// calling is held for a whole call, and guards the reply and the fields below.
	calling turn
	calls   uint64
	// epoch is the last that the node was given.
	epoch  uint32
	arenas map[*arena.Arena]bool // those that the node has mapped
	// passed is an arena whose descriptor the node has, and no call has claimed.
	passed *arena.Arena
	// process is a pidfd of the node from the first loan on, or -1.
	process int
	// closed means that the node has answered Close.
	closed bool

	// These are guarded by the port's sendMu.
	out          shm.Producer
	destinations destinations

	// These are guarded by the port's recvMu.
	_        shm.Gap
	in       shm.Consumer
	taken    uint64
	incoming direct.Receivers
	// Up to the position vetUntil, the node did not know that the port is connected to vetted.
	vetUntil uint64
	vetted   shm.Address
}

// dial returns an attachment with one user.
func (p *Port) dial(number uint16) (*attachment, error) {
	want := control.Binding{Port: number, RefuseIDs: p.options.RefuseIDs, Layout: shm.Version}
	conn, node, bound, err := control.Attach(p.options.Node, want, p.options.Embedded, p.options.Accept)
	if errors.Is(err, syscall.EPROTONOSUPPORT) {
		return nil, fmt.Errorf("%v and this program must be built from one release of gords: %w", node, err)
	}
	if err != nil {
		return nil, err
	}
	a := &attachment{
		port: p, addr: bound, node: node, conn: conn, bell: shm.NewBell(conn),
		hungUp: make(chan struct{}), calling: newTurn(), arenas: map[*arena.Arena]bool{}, process: -1,
	}
	a.incoming.Retired, a.incoming.Rung = a.reportReading, func() { p.wake(shm.TopicDatagram) }
	a.destinations = destinations{each: map[shm.Address]*destination{}, unconfirmed: make(chan struct{}, 1)}
	if err := a.share(); err != nil {
		conn.Close()
		return nil, fmt.Errorf("attach to %v: %w", node, err)
	}
	a.users.Store(2)
	go a.listen()

	// A first call proves that the node has taken the memory.
	w := untilClose().until(time.Now().Add(dialPatience), a.frozen())
	if err := a.call(w, &request{Call: shm.Call{Op: shm.OpFlush}}); err != nil {
		if errors.Is(err, errDown) {
			err = a.reason()
		}
		a.discard()
		return nil, err
	}
	return a, nil
}

// discard ends an attachment that the port has not begun to use.
func (a *attachment) discard() {
	a.conn.Close()
	<-a.hungUp
	a.leave()
}

func (a *attachment) share() error {
	memory, fd, err := arena.Create("gords-socket", shm.SocketSize)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	s := shm.Overlay[shm.Socket](memory)
	if err := a.sendDescriptor(fd); err != nil {
		return errors.Join(err, unix.Munmap(memory))
	}
	a.memory, a.shared = memory, s
	a.out = shm.NewProducer(s.SendRing[:], &s.SendHead, &s.SendTail)
	a.in = shm.NewConsumer(s.RecvRing[:], &s.RecvHead, &s.RecvTail)
	return nil
}

// sendDescriptor leaves a node that has hung up for listen to find.
func (a *attachment) sendDescriptor(fd int) error {
	_, _, err := a.conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil)
	if errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) {
		return nil
	}
	return err
}

func (a *attachment) setDown() {
	a.port.recvMu.Lock()
	a.incoming.SealAll()
	a.port.recvMu.Unlock()
	a.down.Store(true)
	a.port.wake(shm.TopicPort)
}

// released reports whether the node can touch no region and no batch of the port any more.
func (a *attachment) released() bool { return a.regionsEnded.Load() || a.settled.Load() }

func (a *attachment) expelled() bool { return a.shared.Expelled.Load() != 0 }

// reason explains to a call why the attachment is down. The port's own Close may have overtaken that call.
func (a *attachment) reason() error {
	if a.port.closed.Load() {
		return net.ErrClosed
	}
	return a.nodesReason()
}

// nodesReason explains why the node has ended the attachment.
func (a *attachment) nodesReason() error {
	if a.expelled() {
		return a.corrupt()
	}
	if farewell := a.farewell.Load(); farewell != nil && farewell.Errno != 0 {
		return farewell.Err()
	}
	return syserr.Errorf(syscall.ENETDOWN, "%v has stopped, and what it had not delivered is lost; "+
		"close the socket and Listen again, or set Config.Reattach", a.node)
}

func (a *attachment) corrupt() error {
	return syserr.Errorf(syscall.EPROTO, "the memory that the socket shares with %v is corrupt; "+
		"look for a stray write in this program, then close the socket and Listen again", a.node)
}

func (a *attachment) frozen() error { return fmt.Errorf("%v %w", a.node, control.ErrFrozen) }

// enter keeps the shared memory mapped until leave, unless it is too late.
func (a *attachment) enter() bool {
	for {
		n := a.users.Load()
		if n == 0 {
			return false
		}
		entered := a.users.CompareAndSwap(n, n+1)
		if entered {
			return true
		}
	}
}

func (a *attachment) leave() {
	users := a.users.Add(-1)
	if users > 0 {
		return
	}
	for _, r := range a.destinations.each {
		r.setDirect(nil)
	}
	a.incoming.KeepOnly(shm.Address{})
	_ = unix.Munmap(a.memory) // it is a whole mapping
}

// rouse has the node look at the shared memory.
func (a *attachment) rouse() {
	if shm.ClaimWakeUp(&a.shared.Asleep) {
		a.bell.Ring()
	}
}

// watchProcess opens the pidfd, if the kernel can name the node's process. It is
// called with calling.
func (a *attachment) watchProcess() {
	if a.process >= 0 {
		return
	}
	a.bell.Control(func(conn uintptr) {
		fd, err := unix.GetsockoptInt(int(conn), unix.SOL_SOCKET, unix.SO_PEERPIDFD)
		if err != nil { // before Linux 6.5
			fd, err = unix.PidfdOpen(a.node.PID, 0)
		}
		if err == nil {
			a.process = fd
		}
	})
}

// awaitExit reports whether the node's process has ended, and its device's keys
// with it. The connection may close before they do.
func (a *attachment) awaitExit() bool {
	process := []unix.PollFd{{Fd: int32(a.process), Events: unix.POLLIN}}
	for end := time.Now().Add(exitPatience); a.process >= 0 && time.Until(end) > 0; {
		n, err := unix.Poll(process, max(int(time.Until(end).Milliseconds()), 1))
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
	return false
}
