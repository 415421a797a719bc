package attach

import (
	"container/list"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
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
	direct directTable
	// stopping ends when sessions are to wind up, and stopped when they may
	// linger no more.
	stopping, stopped context.Context
	stop, abort       context.CancelFunc
	running           sync.WaitGroup

	mu       sync.Mutex
	attached int
	tenants  map[uint16]*tenant // by port
	// orphans has a function that gives up each session that outlives its process,
	// the oldest first. They keep their places under the limit until those are needed.
	orphans  list.List
	failures []endpoint.Failure // of the sockets that Close closed

	opened, refused, died, corrupt atomic.Uint64
}

// tenant is the process that has a port.
type tenant struct {
	bell bell
	log  *zap.Logger
	// vacate gives up the port's place, and closes gone. It comes before the client
	// hears that its socket is closed, so that it can open the next at once.
	vacate func()
	gone   chan struct{}
}

// NewServer returns a server for at most limit sockets at a time.
func NewServer(node *engine.Node, limit int, log *zap.Logger) *Server {
	s := &Server{node: node, limit: limit, log: log, tenants: map[uint16]*tenant{}}
	s.direct = directTable{limit: maxNodeRings, idle: directIdle, parties: map[uint16]*party{}, rings: map[*directRing]struct{}{}}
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
	s.direct.addCounters(counters)
}

// Attach binds a port for a process, as the control socket's service asks.
func (s *Server) Attach(number uint16, layout, pid int) (uint16, func(*net.UnixConn), error) {
	s.awaitVacancy(number)
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopping.Err() != nil:
		return 0, nil, errNodeStopping
	case layout != layoutVersion:
		s.refused.Add(1)
		return 0, nil, layoutError(layout)
	case s.attached >= s.limit:
		s.refused.Add(1)
		return 0, nil, endpoint.Errorf(syscall.EMFILE,
			"the node has its limit of %d attached sockets; close some, or raise rdsd --max-attached", s.limit)
	}
	port, err := s.node.Bind(number)
	if err != nil {
		return 0, nil, err
	}
	port.SetPID(pid)
	if s.attached+s.orphans.Len() >= s.limit {
		giveUp, _ := s.orphans.Remove(s.orphans.Front()).(context.CancelFunc)
		giveUp()
	}
	s.attached++
	s.opened.Add(1)
	s.running.Add(1)
	return port.Addr().Port(), func(conn *net.UnixConn) { go s.serve(conn, port, pid) }, nil
}

func layoutError(layout int) error {
	remedy := "upgrade the program to the gords of rdsd"
	if layout > layoutVersion {
		remedy = "upgrade rdsd to the gords of the program"
	}
	return endpoint.Errorf(syscall.EPROTONOSUPPORT,
		"the program shares memory in layout %d and the node in %d; %s", layout, layoutVersion, remedy)
}

// awaitVacancy waits for the port to be free, if its process has gone.
// A program that is started again at once can be faster than the news of that.
func (s *Server) awaitVacancy(number uint16) {
	s.mu.Lock()
	t := s.tenants[number]
	s.mu.Unlock()
	if t != nil && t.bell.hungUp() {
		select {
		case <-t.gone:
		case <-s.stopping.Done():
		}
	}
}

func (s *Server) serve(conn *net.UnixConn, port *engine.Port, pid int) {
	defer s.running.Done()
	number := port.Addr().Port()
	t := &tenant{bell: newBell(conn), log: s.log.WithLazy(zap.Stringer("socket", port.Addr()), zap.Int("pid", pid)), gone: make(chan struct{})}
	t.vacate = sync.OnceFunc(func() { s.vacate(number, t) })
	s.mu.Lock()
	s.tenants[number] = t
	s.mu.Unlock()

	failures := runSession(s, conn, t, port)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures = append(s.failures, failures...)
}

func (s *Server) vacate(number uint16, t *tenant) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.attached--
	if s.tenants[number] == t {
		delete(s.tenants, number)
	}
	close(t.gone)
}

// adopt turns a tenant into an orphan, until end is called.
func (s *Server) adopt(t *tenant, giveUp context.CancelFunc) (end func()) {
	s.mu.Lock()
	orphan := s.orphans.PushBack(giveUp)
	s.mu.Unlock()
	t.vacate()
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.orphans.Remove(orphan)
	}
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
