//go:build linux && !gords_portable

package control

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/syserr"
)

const (
	// maxConversations does not count attached sockets, which have a limit of their own.
	maxConversations = 256
	// maxSnapshots bounds the memory held for callers that read slowly.
	maxSnapshots = 4
	// slotPatience is how long callers queue while no conversation ends.
	slotPatience = 500 * time.Millisecond
	// acceptPause keeps a process with no descriptors left from spinning.
	acceptPause = 50 * time.Millisecond
)

// Service is a node, as its control socket sees it. Q and S are the query and
// the result of a snapshot. The functions are called concurrently.
type Service[Q, S any] struct {
	Addr   netip.AddrPort
	Daemon bool
	Client address.ID
	// Groups are admitted beside the node's own user and root.
	Groups []int
	// Dir, if set, gets a socket too, for programs in other namespaces.
	Dir      string
	Settings Settings

	State func(Q) S
	Reset func(peer netip.Addr, tos uint8) error
	// Attach binds a port for a process. If it succeeds, serve is called once,
	// with a connection that it must close, and must not block.
	Attach func(want Binding, pid int) (bound address.Socket, serve func(*net.UnixConn), err error)
	Owners func() Owners
}

// Server is the control socket of one node.
type Server struct {
	listeners []*listener
	admits    func(credentials) bool
	timeout   time.Duration // of a conversation
	settings  Settings
	// answer reports whether it gave the connection away.
	answer func(conn *net.UnixConn, r request, caller credentials) (kept bool)

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	running sync.WaitGroup

	conversations, snapshots chan struct{}
	// jammed means that a caller has waited in vain for a conversation to end.
	jammed atomic.Bool

	denied, malformed, busy, exhausted atomic.Uint64
}

// Listen serves a node's control socket until the server is closed.
func Listen[Q, S any](service Service[Q, S]) (*Server, error) {
	self := ownCredentials()
	return listen(service, conversationTimeout, func(caller credentials) bool { return self.admits(caller, service.Groups) })
}

func listen[Q, S any](service Service[Q, S], timeout time.Duration, admits func(credentials) bool) (*Server, error) {
	node := Node{Addr: service.Addr, Daemon: service.Daemon, Client: service.Client}
	abstract, err := listenAt(node.socketName())
	if err != nil {
		return nil, err
	}
	listeners := []*listener{abstract}
	if service.Dir != "" {
		inDir, err := listenIn(service.Dir, node)
		if err != nil {
			abstract.close()
			abstract.spare.Close()
			return nil, err
		}
		listeners = append(listeners, inDir)
	}
	s := &Server{
		listeners: listeners, admits: admits, timeout: timeout, settings: service.Settings,
		conversations: make(chan struct{}, maxConversations), snapshots: make(chan struct{}, maxSnapshots),
	}
	s.answer = func(conn *net.UnixConn, r request, caller credentials) bool {
		return service.answer(s, conn, r, caller)
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	for _, l := range listeners {
		s.running.Go(func() { s.accept(l) })
	}
	return s, nil
}

// AddCounters puts the server's counters among a node's.
func (s *Server) AddCounters(counters map[string]uint64) {
	counters["control_denied"] = s.denied.Load()
	counters["control_malformed"] = s.malformed.Load()
	counters["control_busy"] = s.busy.Load()
	counters["control_no_descriptors"] = s.exhausted.Load()
}

// Close frees the name, ends the conversations, and returns when no function of
// the service is running. Attached sockets are not its business.
func (s *Server) Close() {
	s.cancel()
	for _, l := range s.listeners {
		l.close()
	}
	s.running.Wait()
}

func (s *Server) accept(l *listener) {
	defer func() { l.spare.Close() }()
	for s.ctx.Err() == nil {
		switch conn, err := l.accept(); {
		case err == nil:
			s.admit(conn)
		case errors.Is(err, errNoDescriptors):
			s.exhausted.Add(1)
		default:
			select {
			case <-time.After(acceptPause):
			case <-s.ctx.Done():
			}
		}
	}
}

// admit costs a stranger no goroutine. Its writes fit an empty socket buffer.
func (s *Server) admit(conn *net.UnixConn) {
	var refusal error
	caller, err := peerCredentials(conn)
	switch {
	case err != nil:
		s.denied.Add(1)
		refusal = err
	case !s.admits(caller):
		s.denied.Add(1)
		refusal = syserr.Errorf(syscall.EACCES, "the caller, whom the node sees as %s, may not use this node; run as its user or as root, "+
			"or join the group that rdsd --group names", describeUser(caller.uid))
	case !s.awaitSlot():
		s.busy.Add(1)
		refusal = syserr.Errorf(syscall.EAGAIN, "the node is answering %d other callers; try again", maxConversations)
	}
	_ = conn.SetDeadline(time.Now().Add(s.timeout)) // the connection is open
	writeGreeting(conn, greeting(refusal, s.settings), caller)
	if refusal != nil {
		conn.Close()
		return
	}
	s.running.Go(func() {
		defer func() {
			<-s.conversations
			s.jammed.Store(false)
		}()
		stop := context.AfterFunc(s.ctx, func() { conn.Close() })
		defer stop()
		if !s.converse(conn, caller) {
			conn.Close()
		}
	})
}

// awaitSlot lets a burst of callers queue, but not behind some that stay silent.
func (s *Server) awaitSlot() bool {
	select {
	case s.conversations <- struct{}{}:
		return true
	default:
	}
	if !s.jammed.Load() {
		select {
		case s.conversations <- struct{}{}:
			return true
		case <-time.After(slotPatience):
			s.jammed.Store(true)
		}
	}
	return false
}

func (s *Server) converse(conn *net.UnixConn, caller credentials) (kept bool) {
	line, err := readLine(bufio.NewReader(conn), maxRequest)
	if len(line) == 0 && (errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)) {
		return false // the caller only wanted our pid
	}
	if err != nil {
		s.reject(conn, err)
		return false
	}
	r, refusal := parseRequest(line)
	if refusal != nil {
		s.reject(conn, refusal)
		return false
	}
	return s.answer(conn, r, caller)
}

func (service *Service[Q, S]) answer(s *Server, conn *net.UnixConn, r request, caller credentials) (kept bool) {
	switch r.Op {
	case opState:
		var query Q
		if err := json.Unmarshal(r.Query, &query); err != nil && r.Query != nil {
			s.reject(conn, syserr.Errorf(syscall.EINVAL, "the query is not valid: %v", err))
			return false
		}
		s.snapshots <- struct{}{}
		defer func() { <-s.snapshots }()
		send(conn, reply[S]{Result: service.State(query), Owners: service.Owners()})
	case opReset:
		send(conn, reply[nothing]{Error: asError(service.Reset(r.Peer, r.TOS))})
	case opReload:
		send(conn, reply[nothing]{Error: asError(reloadFor(caller))})
	case opAttach:
		r.IP = cmp.Or(r.IP, service.Addr.Addr())
		bound, serve, err := service.Attach(r.Binding, caller.pid)
		send(conn, reply[attached]{Result: attached{bound.Port, bound.ID}, Error: asError(err)})
		if err == nil {
			_ = conn.SetDeadline(time.Time{}) // if it is closed, serve finds out
			serve(conn)
			return true
		}
	default:
		s.reject(conn, syserr.Errorf(syscall.EOPNOTSUPP, "operation %q is unknown; there are state, reset, reload and attach", r.Op))
	}
	return false
}

func (s *Server) reject(conn net.Conn, err error) {
	s.malformed.Add(1)
	send(conn, reply[nothing]{Error: asError(err)})
}

// send ignores failure, which harms only a caller that has gone or stopped reading.
func send[T any](conn net.Conn, r reply[T]) {
	r.Version = version
	_ = json.NewEncoder(conn).Encode(r)
}
