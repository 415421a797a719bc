package control

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// maxConversations does not count attached sockets, which have a limit of their own.
	maxConversations = 256
	// maxSnapshots bounds the memory held for callers that read slowly.
	maxSnapshots = 4
	// acceptPause keeps a process with no descriptors left from spinning.
	acceptPause = 50 * time.Millisecond
)

// Service is a node, as its control socket sees it. Q and S are the query and
// the result of a snapshot. The functions are called concurrently.
type Service[Q, S any] struct {
	Addr   netip.AddrPort
	Daemon bool
	// Groups are admitted beside the node's own user and root.
	Groups []int

	State func(Q) S
	Reset func(peer netip.Addr, tos uint8) error
	// Attach binds a port for a process. If it succeeds, serve is called once,
	// with a connection that it must close, and must not block.
	Attach func(port uint16, layout, pid int) (bound uint16, serve func(*net.UnixConn), err error)
}

// Server is the control socket of one node.
type Server struct {
	listener *net.UnixListener
	admits   func(credentials) bool
	timeout  time.Duration // of a conversation
	// answer reports whether it gave the connection away.
	answer func(conn *net.UnixConn, r request, pid int) (kept bool)

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	running sync.WaitGroup

	conversations, snapshots chan struct{}
	denied, malformed, busy  atomic.Uint64
}

// Listen serves a node's control socket until the server is closed.
func Listen[Q, S any](service Service[Q, S]) (*Server, error) {
	self := ownCredentials()
	return listen(service, conversationTimeout, func(caller credentials) bool { return self.admits(caller, service.Groups) })
}

func listen[Q, S any](service Service[Q, S], timeout time.Duration, admits func(credentials) bool) (*Server, error) {
	name := Node{Addr: service.Addr, Daemon: service.Daemon}.socketName()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: name})
	if err != nil {
		return nil, fmt.Errorf("open the control socket: %w", err)
	}
	s := &Server{
		listener: listener, admits: admits, timeout: timeout,
		conversations: make(chan struct{}, maxConversations), snapshots: make(chan struct{}, maxSnapshots),
	}
	s.answer = func(conn *net.UnixConn, r request, pid int) bool { return service.answer(s, conn, r, pid) }
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.running.Go(s.accept)
	return s, nil
}

// AddCounters puts the server's counters among a node's.
func (s *Server) AddCounters(counters map[string]uint64) {
	counters["control_denied"] = s.denied.Load()
	counters["control_malformed"] = s.malformed.Load()
	counters["control_busy"] = s.busy.Load()
}

// Close frees the name, ends the conversations, and returns when no function of
// the service is running. Attached sockets are not its business.
func (s *Server) Close() {
	s.cancel()
	s.listener.Close()
	s.running.Wait()
}

func (s *Server) accept() {
	for s.ctx.Err() == nil {
		conn, err := s.listener.AcceptUnix()
		if err == nil {
			s.admit(conn)
			continue
		}
		select {
		case <-time.After(acceptPause):
		case <-s.ctx.Done():
		}
	}
}

// admit costs a stranger no goroutine. Its writes fit an empty socket buffer.
func (s *Server) admit(conn *net.UnixConn) {
	_ = conn.SetDeadline(time.Now().Add(s.timeout)) // the connection is open
	caller, err := peerCredentials(conn)
	if err != nil || !s.admits(caller) {
		s.denied.Add(1)
		refuse(conn, errorf(syscall.EACCES, "uid %d may not use this node; run as its user or as root, "+
			"or join the group that rdsd --group names", caller.uid))
		conn.Close()
		return
	}
	select {
	case s.conversations <- struct{}{}:
		s.running.Go(func() {
			defer func() { <-s.conversations }()
			stop := context.AfterFunc(s.ctx, func() { conn.Close() })
			defer stop()
			if !s.converse(conn, caller.pid) {
				conn.Close()
			}
		})
	default:
		s.busy.Add(1)
		refuse(conn, errorf(syscall.EAGAIN, "the node is answering %d other callers; try again", maxConversations))
		conn.Close()
	}
}

func (s *Server) converse(conn *net.UnixConn, pid int) (kept bool) {
	send(conn, nothing{}, nil)
	line, err := readLine(bufio.NewReader(conn), maxRequest)
	if len(line) == 0 && (errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)) {
		return false // the caller only wanted our pid
	}
	if err != nil {
		s.reject(conn, asError(err))
		return false
	}
	r, refusal := parseRequest(line)
	if refusal != nil {
		s.reject(conn, refusal)
		return false
	}
	return s.answer(conn, r, pid)
}

func (service *Service[Q, S]) answer(s *Server, conn *net.UnixConn, r request, pid int) (kept bool) {
	switch r.Op {
	case opState:
		var query Q
		if err := json.Unmarshal(r.Query, &query); err != nil && r.Query != nil {
			s.reject(conn, errorf(syscall.EINVAL, "the query is not valid: %v", err))
			return false
		}
		s.snapshots <- struct{}{}
		defer func() { <-s.snapshots }()
		send(conn, service.State(query), nil)
	case opReset:
		send(conn, nothing{}, asError(service.Reset(r.Peer, r.TOS)))
	case opAttach:
		port, serve, err := service.Attach(r.Port, r.Layout, pid)
		send(conn, attached{port}, asError(err))
		if err == nil {
			_ = conn.SetDeadline(time.Time{}) // if it is closed, serve finds out
			serve(conn)
			return true
		}
	default:
		s.reject(conn, errorf(syscall.EOPNOTSUPP, "operation %q is unknown; there are state, reset and attach", r.Op))
	}
	return false
}

func (s *Server) reject(conn net.Conn, err *Error) {
	s.malformed.Add(1)
	refuse(conn, err)
}

func refuse(conn net.Conn, err *Error) { send(conn, nothing{}, err) }

// send ignores failure, which harms only a caller that has gone or stopped reading.
func send[T any](conn net.Conn, result T, err *Error) {
	_ = json.NewEncoder(conn).Encode(reply[T]{Version: version, Error: err, Result: result})
}
