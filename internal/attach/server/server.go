//go:build linux && !gords_portable

// Package server is a node's end of the sockets that other processes attach to it.
// Each has a session, which speaks the layout of package shm.
//
// Whichever goroutine of the node reads a datagram puts it in the client's ring before
// it is acknowledged. What is in the ring counts against the socket's read buffer, and
// what does not fit waits in the node.
//
// A session reads each value from the shared memory once, and checks it. A client that
// writes nonsense loses its socket, and one that stops holds up only its own traffic.
package server

import (
	"context"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/syserr"
)

const (
	// maxDrain caps the linger time of attached sockets when their node stops.
	maxDrain = 10 * time.Second
)

// Server serves the sockets that other processes attach to one node.
type Server struct {
	node   *engine.Node
	limit  int
	log    *zap.Logger
	Direct *direct.Table
	// stopping ends when sessions are to wind up, and stopped when they may
	// linger no more.
	stopping, stopped context.Context
	stop, abort       context.CancelFunc
	// draining counts the sessions that may still take datagrams from their rings.
	running, draining sync.WaitGroup

	mu       sync.Mutex // comes before the node's
	attached int
	sessions map[uint16]*session // by port
	// orphans are the sessions that outlive their processes, the oldest first.
	// They keep their places under the limit until those are needed.
	orphans  []orphan
	failures []endpoint.Failure // of the sockets that Close closed

	opened, refused, died, corrupt atomic.Uint64
}

type orphan struct {
	session *session
	giveUp  context.CancelFunc
}

// New returns a server for at most limit sockets at a time.
func New(node *engine.Node, limit int, log *zap.Logger) *Server {
	s := &Server{node: node, limit: limit, log: log, sessions: map[uint16]*session{}, Direct: direct.NewTable()}
	s.stopping, s.stop = context.WithCancel(context.Background())
	s.stopped, s.abort = context.WithCancel(context.Background())
	return s
}

// AddCounters puts the server's counters among a node's.
func (s *Server) AddCounters(counters map[string]uint64) {
	counters["attach_opened"] = s.opened.Load()
	counters["attach_refused"] = s.refused.Load()
	counters["attach_died"] = s.died.Load()
	counters["attach_corrupt"] = s.corrupt.Load()
	s.Direct.AddCounters(counters)
}

// Attach binds a port for a process, as the control socket's service asks.
func (s *Server) Attach(want control.Binding, pid int) (address.Socket, func(*net.UnixConn), error) {
	s.awaitVacancy(want.Port)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopping.Err() != nil:
		return address.Socket{}, nil, errNodeStopping
	case want.Layout != shm.Version:
		s.refused.Add(1)
		return address.Socket{}, nil, layoutError(want.Layout)
	case s.attached >= s.limit:
		s.refused.Add(1)
		return address.Socket{}, nil, syserr.Errorf(syscall.EMFILE,
			"the node has its limit of %d attached sockets; close some, or raise rdsd --max-attached", s.limit)
	}
	port, err := s.node.BindAt(want.IP, want.Port, want.RefuseIDs)
	if err != nil {
		return address.Socket{}, nil, err
	}
	port.SetPID(pid)
	if s.attached+len(s.orphans) >= s.limit {
		s.orphans[0].giveUp()
		s.orphans = slices.Delete(s.orphans, 0, 1)
	}
	s.attached++
	s.opened.Add(1)
	s.running.Add(1)
	s.draining.Add(1)
	return port.Addr(), func(conn *net.UnixConn) { go s.serve(newSession(s, conn, port, pid, want.Process)) }, nil
}

func layoutError(layout int) error {
	remedy := "upgrade the program to the gords of rdsd"
	if layout > shm.Version {
		remedy = "upgrade rdsd to the gords of the program"
	}
	return syserr.Errorf(syscall.EPROTONOSUPPORT,
		"the program shares memory in layout %d and the node in %d; %s", layout, shm.Version, remedy)
}

// awaitVacancy waits for the port to be free, if its process has gone.
// A program that is started again at once can be faster than the news of that.
func (s *Server) awaitVacancy(number uint16) {
	s.mu.Lock()
	last := s.sessions[number]
	s.mu.Unlock()
	if last != nil && last.bell.HungUp() {
		select {
		case <-last.vacated:
		case <-s.stopping.Done():
		}
	}
}

func (s *Server) serve(session *session) {
	defer s.running.Done()
	s.mu.Lock()
	s.sessions[session.port.Addr().Port] = session
	s.mu.Unlock()
	failures := session.run()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures = append(s.failures, failures...)
	s.orphans = slices.DeleteFunc(s.orphans, func(o orphan) bool { return o.session == session })
}

// vacate gives up a session's place, or with giveUp turns it into that of an orphan. It
// comes before the client hears that its socket is closed, so that it can open the next at once.
func (s *Server) vacate(session *session, giveUp context.CancelFunc) {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-session.vacated:
		return
	default:
	}
	close(session.vacated)
	s.attached--
	if number := session.port.Addr().Port; s.sessions[number] == session {
		delete(s.sessions, number)
	}
	if giveUp != nil {
		s.orphans = append(s.orphans, orphan{session, giveUp})
	}
}

// Owners returns the processes of the attached ports, as far as they have described themselves.
func (s *Server) Owners() control.Owners {
	s.mu.Lock()
	defer s.mu.Unlock()
	owners := control.Owners{}
	for number, session := range s.sessions {
		if session.owner != (control.Process{}) {
			owners[number] = session.owner
		}
	}
	return owners
}

// Close ends the attached sockets, which linger together, and returns the
// failures that their owners were not told of. It waits on no client.
func (s *Server) Close() []endpoint.Failure {
	s.mu.Lock()
	s.stop()
	s.mu.Unlock()
	defer time.AfterFunc(maxDrain, s.abort).Stop()
	s.running.Wait()

	s.mu.Lock()
	defer s.mu.Unlock()
	failures := s.failures
	s.failures = nil
	return failures
}
