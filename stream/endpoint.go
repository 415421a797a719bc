package stream

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/rds"
)

const (
	network        = "rds"
	defaultBacklog = 1024
)

var errListening = syserr.New(syscall.EADDRINUSE, "address already in use: it has a listener")

// Config holds the settings of an [Endpoint]. The zero value of a field is its default.
type Config struct {
	// Backlog limits the streams that wait for Accept, each with up to 64 KiB of
	// data. Further dials are refused. The default is 1,024.
	Backlog int
	// Timeout is how long a peer may be silent before its streams fail. It should be
	// well above [rds.Config.PeerTimeout]. The default is 30 s.
	Timeout time.Duration
}

// Endpoint runs streams on one socket, which may both listen and dial. It is safe for
// concurrent use.
type Endpoint struct {
	mux     *session.Mux
	backlog int
	// sharing is nil unless the endpoint closes with its last listener or stream.
	sharing *sharing

	mu       sync.Mutex // taken before a stream's
	listener *listener
	// ports counts the accepted streams by their remote address.
	ports  map[netip.AddrPort]int
	counts counts

	// cutOff has, as keys, the open streams whose session ended after they had written.
	cutOff sync.Map
}

// New takes over socket. From now on the program may only register regions on it, and call
// ReadRemote and WriteRemote. To apply an [rds.Config], get the socket from its Listen method.
func New(socket *rds.Socket, config Config) *Endpoint {
	e := newEndpoint(socket, config)
	e.mux.Start()
	return e
}

func newEndpoint(socket *rds.Socket, config Config) *Endpoint {
	e := &Endpoint{backlog: cmp.Or(max(config.Backlog, 0), defaultBacklog), ports: map[netip.AddrPort]int{}}
	e.mux = session.New(socket, session.Protocol{
		Name: protocolName, MaxPayload: maxPayload, Valid: valid, Open: e.open, Timeout: config.Timeout,
	})
	return e
}

// Addr returns the socket's address.
func (e *Endpoint) Addr() rds.Addr { return e.mux.Addr() }

// Close resets the streams that are still open, and closes the listener and the
// socket. It waits for the written bytes of all streams, and reports on them, as the
// Close of a stream does. If a peer is silent, the socket keeps its port until they have
// arrived or are lost. To give up on them, close the socket.
func (e *Endpoint) Close() error {
	err := e.mux.Close()
	for key := range e.cutOff.Range {
		_, lost := key.(*conn).deliver(kindClose, false)
		err = cmp.Or(err, lost)
	}
	if err != nil {
		return &net.OpError{Op: "close", Net: network, Addr: e.Addr(), Err: err}
	}
	return nil
}

// Listen makes the endpoint accept streams, until the listener is closed. Closing
// that leaves the endpoint and the accepted streams as they are.
func (e *Endpoint) Listen() (net.Listener, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	err := context.Cause(e.mux.Stopped())
	if err == nil && e.listener != nil {
		err = errListening
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Addr: e.Addr(), Err: err}
	}
	e.listener = &listener{endpoint: e, arrived: make(chan struct{}, 1), closed: make(chan struct{})}
	return e.listener, nil
}

// open answers a dial.
func (e *Endpoint) open(s *session.Session, d *session.Datagram) session.Work {
	e.mu.Lock()
	defer e.mu.Unlock()
	l := e.listener
	if l == nil || len(l.waiting) >= e.backlog {
		reason := uint64(abortBacklogFull)
		if l == nil {
			reason = abortNoListener
		}
		e.mux.Refused.Add(1)
		s.Post(&session.Datagram{Kind: kindAbort, ID: d.ID, Value: reason})
		return nil
	}
	c := newConn(e, s)
	c.id, c.established, c.accepted = d.ID, true, true
	if s.Accept(d.ID, c) {
		port := e.takePort(s.Remote().AddrPort())
		c.port.Store(uint32(port))
		c.post(kindAccept, uint64(port))
		l.waiting = append(l.waiting, c)
		wait.Kick(l.arrived)
	}
	return nil
}
