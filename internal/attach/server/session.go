//go:build linux && !gords_portable

package server

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/internal/syserr"
)

const (
	// descriptorTimeout is how long a client may take to send memory that is due.
	descriptorTimeout = 10 * time.Second
	// runDatagrams are queued under one hold of a path's lock, and batchBytes before they are pushed.
	runDatagrams = 256
	batchBytes   = 256 << 10
)

var (
	errClientGone   = errors.New("its process has gone")
	errNodeStopping = syserr.Errorf(unix.ENETDOWN, "the node is stopping; try again when it has gone or is back")
	errClosed       = errors.New("closed by its process")
)

// session is the node's end of an attached socket. One goroutine runs it, and
// another listens to the client's bell.
type session struct {
	server *Server
	conn   *net.UnixConn
	zone   string
	proxy  *engine.Proxy
	port   *engine.Port
	owner  control.Process
	log    *zap.Logger
	// vacated is closed when the port's place is free, and drained is called when no
	// more datagrams will be taken from the ring.
	vacated chan struct{}
	drained func()
	// alive ends with the client, and when the node allows no more lingering.
	alive context.Context
	// descriptors holds what the client has sent and no call has claimed yet, or
	// -1 for one that there was no room for.
	descriptors chan int

	mailbox
	in       shm.Consumer
	payloads [][]byte
	arenas   arenas
	// keeper passes operations on foreign regions to the client, and answered wakes it.
	keeper   *lease.Keeper
	answered chan struct{}
	// atomics withdraws, by token, those whose end the client has not fetched.
	atomics map[uint64]func()
	// These are reused from call to call.
	transfer endpoint.Transfer
	buffers  [][]byte
	targets  []endpoint.Target
}

func newSession(server *Server, conn *net.UnixConn, port *engine.Port, pid int, owner control.Process) *session {
	return &session{
		server: server, conn: conn, port: port, zone: port.Addr().IP.Zone(), owner: owner,
		log:     server.log.WithLazy(zap.Stringer("socket", port.Addr()), zap.Int("pid", pid)),
		mailbox: mailbox{bell: shm.NewBell(conn), rung: make(chan struct{}, 1)},
		vacated: make(chan struct{}), drained: sync.OnceFunc(server.draining.Done),
		descriptors: make(chan int, 1), answered: make(chan struct{}, 1), atomics: map[uint64]func(){},
	}
}

// run serves the port until it is closed. It returns the failures of a socket that
// the node's stopping closed.
func (s *session) run() []endpoint.Failure {
	server, port := s.server, s.port
	alive, hangUp := context.WithCancel(server.stopped)
	s.alive = alive
	go func() { defer close(s.descriptors); defer hangUp(); s.listen() }()
	var farewell shm.Reply
	defer s.cleanUp(&farewell)
	defer context.AfterFunc(server.stopping, func() { wait.Kick(s.rung) })()

	memory, err := s.mapMemory()
	if err != nil {
		s.endedWithoutClose(&server.died, err)
		_, _ = port.Close() // it has sent nothing
		farewell.SetError(err)
		return nil
	}
	defer func() { _ = unix.Munmap(memory) }() // it is a whole mapping
	s.spent.watch(server.node.Regions(), port.Addr().Port)
	s.party = server.Direct.Join(port.Addr().Port, s.shared, s.bell)
	s.keeper = lease.NewKeeper(&remoteOwner{shared: s.shared, bell: s.bell, rung: s.answered, gone: alive.Done()})
	s.proxy = port.Proxy(&s.mailbox)
	// However the session ends, the engine lets go of the memory before it is unmapped.
	defer s.keeper.Close()
	defer hangUp()
	defer s.proxy.Release()
	err = s.pump()
	if errors.Is(err, errNodeStopping) || errors.Is(err, errClientGone) {
		s.drain()
	}
	s.beginClose()

	switch {
	case errors.Is(err, errClosed):
	case errors.Is(err, errNodeStopping):
		return s.stop(&farewell)
	case errors.Is(err, errClientGone):
		s.endedWithoutClose(&server.died, err)
		s.outlive()
	default:
		s.endedWithoutClose(&server.corrupt, err)
		s.shared.Expelled.Store(1)
	}
	return nil
}

// cleanUp comes after the port has closed, when nothing uses the client's memory.
func (s *session) cleanUp(farewell *shm.Reply) {
	s.drained()
	s.server.vacate(s, nil)
	s.bell.Send(shm.FarewellMark, shm.BytesOf(farewell))
	s.conn.Close()
	for fd := range s.descriptors {
		_ = unix.Close(fd)
	}
	s.arenas.unmap()
}

// listen returns when the client hangs up, or sends descriptors that nobody asked for.
func (s *session) listen() {
	conn, strokes := s.bell.NewReader(), make([]byte, 256)
	for expected := true; expected; {
		if _, err := conn.Read(strokes); err != nil {
			return
		}
		wait.Kick(s.answered)
		wait.Kick(s.rung)
		for _, fd := range conn.Descriptors() {
			select {
			case s.descriptors <- fd:
			default:
				_ = unix.Close(fd)
				expected = false
			}
		}
	}
}

// nextDescriptor returns one for the caller to close.
func (s *session) nextDescriptor() (int, error) {
	select {
	case fd, ok := <-s.descriptors:
		if !ok {
			return -1, errClientGone
		}
		if fd < 0 {
			return -1, syserr.Errorf(unix.EMFILE, "the node is out of descriptors; raise its ulimit -n, or LimitNOFILE")
		}
		return fd, nil
	case <-s.server.stopping.Done():
		return -1, errNodeStopping
	case <-time.After(descriptorTimeout):
		return -1, errors.New("its memory did not arrive")
	}
}

func (s *session) mapMemory() (memory []byte, err error) {
	fd, err := s.nextDescriptor()
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	memory, err = arena.Map(fd)
	if err != nil {
		return nil, err
	}
	if len(memory) != shm.SocketSize {
		return nil, errors.Join(shm.ErrCorrupt, unix.Munmap(memory))
	}
	s.shared = shm.Overlay[shm.Socket](memory)
	s.in = shm.NewConsumer(s.shared.SendRing[:], &s.shared.SendHead, &s.shared.SendTail)
	s.out = shm.NewProducer(s.shared.RecvRing[:], &s.shared.RecvHead, &s.shared.RecvTail)
	return memory, nil
}

// pump does what the client asks, until the session has to end.
func (s *session) pump() error {
	hasWork, sleep := s.hasWork, s.sleep
	for {
		if err := s.ending(); err != nil {
			return err
		}
		if s.shared.Mark.Load() == shm.MarkReached {
			s.shared.Mark.Store(0)
			s.proxy.Refill()
		}
		k, body, err := s.in.Peek()
		switch {
		case err != nil:
		case k == 0:
			s.proxy.Idle(hasWork, sleep)
		case k == shm.KindCall:
			err = s.serveCall(body)
		default:
			err = s.forward()
		}
		if err != nil {
			return err
		}
	}
}

func (s *session) ending() error {
	switch {
	case s.server.stopping.Err() != nil:
		return errNodeStopping
	case s.alive.Err() != nil:
		return errClientGone
	}
	return nil
}

func (s *session) hasWork() bool {
	return !s.in.Empty() || s.shared.Mark.Load() == shm.MarkReached || s.ending() != nil
}

func (s *session) sleep() {
	s.shared.Asleep.Store(1)
	if !s.hasWork() {
		select {
		case <-s.rung:
		case <-s.alive.Done():
		}
	}
	s.shared.Asleep.Store(0)
}

// forward queues the datagrams at the front of the ring, of which there is one at least.
func (s *session) forward() error {
	if body := s.nextDatagram(); body == nil {
		return shm.ErrCorrupt
	}
	for start := s.in.Position; s.in.Position-start < batchBytes; {
		to := s.takeRun(start + batchBytes)
		if len(s.payloads) == 0 {
			break
		}
		s.proxy.SendOnAllowance(to.Unpack(s.zone), s.payloads)
	}
	s.proxy.Push()
	s.in.Publish()
	s.announce(shm.TopicRoom)
	return nil
}

// takeRun makes s.payloads those of the next datagrams, which start before the position
// end and have one destination.
func (s *session) takeRun(end uint64) (to shm.Address) {
	s.payloads = s.payloads[:0]
	for len(s.payloads) < runDatagrams && s.in.Position < end {
		body := s.nextDatagram()
		if body == nil {
			break
		}
		if len(s.payloads) == 0 {
			to = *shm.Overlay[shm.Address](body)
		} else if to != *shm.Overlay[shm.Address](body) {
			break
		}
		s.payloads = append(s.payloads, body[shm.AddressSize:])
		s.in.Skip(body)
	}
	return to
}

// nextDatagram returns the record at the front of the ring, if that is a sound datagram.
func (s *session) nextDatagram() []byte {
	k, body, _ := s.in.Peek()
	if k != shm.KindDatagram || len(body) < shm.AddressSize || len(body) > shm.AddressSize+wire.MaxPayload {
		return nil
	}
	return body
}
