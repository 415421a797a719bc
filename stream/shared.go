package stream

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/rds"
)

const (
	// socketBuffer lets a few streams have their whole windows on the way.
	socketBuffer = 4 * maxWindow
	// keepIdle is how long a socket that holds no address stays open for the next dial.
	keepIdle = 5 * time.Second
)

// shared holds the endpoints of Listen and Dial. Nothing waits with its lock.
var shared = struct {
	sync.Mutex // taken after Endpoint.mu
	places     map[place]*sharing
}{places: map[place]*sharing{}}

// place is an address, whose port is 0 for dials from any. Routed means that the
// program named none, and it is that of the route.
type place struct {
	rds.Addr
	routed bool
}

// sharing is one endpoint there. The lock of shared guards it.
type sharing struct {
	place   place
	users   int // the listener, streams and dials
	idle    *time.Timer
	closing bool
	// The endpoint or the error is set before bound is closed.
	endpoint      *Endpoint
	err           error
	bound, closed chan struct{}
}

// Listen accepts streams at an address such as "10.0.0.1:4000", ":4000", "[::1]:0" or
// "host:4000", which it binds as [rds.Listen] does, but never as a client. The socket
// closes when the listener and all its streams have. The listener has a method Stats
// like that of [Endpoint].
func Listen(address string) (net.Listener, error) {
	address, anyLinkPort := strings.CutSuffix(withHost(address), "@0")
	local, err := rds.ResolveAddr(address)
	if err != nil {
		return nil, err
	}
	var l net.Listener
	listen := func(e *Endpoint) { l, _ = e.Listen() } // before a dial can be refused
	bind := func() (*rds.Socket, error) { return bindReachable(local, anyLinkPort) }
	var e *Endpoint
	if local.Port == 0 || anyLinkPort {
		e, err = shareNew(bind, listen)
	} else {
		e, err = share(context.Background(), place{Addr: local}, bind, listen)
	}
	if err != nil || l != nil {
		return l, err
	}
	if l, err = e.Listen(); err != nil {
		e.release() // the listener that is in the way has the endpoint too
	}
	return l, err
}

// withHost spells out the wildcard.
func withHost(address string) string {
	address = strings.TrimSpace(address)
	if strings.LastIndex(address, ":") == 0 {
		return "[::]" + address
	}
	return address
}

// bindReachable picks a free port by itself, since port 0 may give a client.
func bindReachable(local rds.Addr, anyLinkPort bool) (socket *rds.Socket, err error) {
	const firstFree, tries = 1 << 15, 8
	suffix := ""
	if anyLinkPort {
		suffix = "@0"
	}
	if local.Port != 0 {
		return rds.Listen(local.String() + suffix)
	}
	for range tries {
		local.Port = uint16(firstFree + rand.IntN(firstFree))
		socket, err = rds.Listen(local.String() + suffix)
		if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	return socket, err
}

// Dial opens a stream to the listener at remote. It tries each address of a name. The
// context governs only the dial.
//
// With an empty local address, the socket is that of [rds.ListenFor]: a client, unless
// rdsd or this process has a node on the route's address. Otherwise local is one of this
// host's addresses, with or without a port.
//
// Streams from the same address share a socket, also with [Listen]. It closes with its
// last user, once all written bytes have arrived or are lost. A client stays for a few
// seconds more.
func Dial(ctx context.Context, local, remote string) (net.Conn, error) {
	return dialAny(ctx, remote, func(ctx context.Context, to rds.Addr) (net.Conn, error) {
		from, err := resolveLocal(ctx, local, to)
		if err != nil {
			return nil, err
		}
		e, err := share(ctx, from, func() (*rds.Socket, error) {
			if from.routed {
				return rds.ListenFor(to)
			}
			return rds.Listen(from.String())
		}, func(*Endpoint) {})
		if err != nil {
			return nil, err
		}
		c, err := e.dial(ctx, to)
		if err != nil && ctx.Err() != nil {
			go e.release() // it may wait, and the caller has no more time
		} else if err != nil {
			e.release()
		}
		return c, err
	})
}

func resolveLocal(ctx context.Context, local string, to rds.Addr) (place, error) {
	if local == "" {
		source, err := hostaddr.Source(to.IP)
		if err != nil {
			return place{}, &net.OpError{Op: "dial", Net: network, Addr: to, Err: err}
		}
		return place{rds.Addr{IP: source}, true}, nil
	}
	if ip, err := netip.ParseAddr(strings.Trim(local, "[]")); err == nil {
		local = net.JoinHostPort(ip.String(), "0")
	} else if !strings.Contains(local, ":") {
		local += ":0"
	}
	addrs, err := lookup(ctx, withHost(local))
	if err != nil {
		return place{}, err
	}
	for _, addr := range addrs {
		if addr.IP.Is4() == to.IP.Is4() {
			return place{Addr: addr}, nil
		}
	}
	return place{Addr: addrs[0]}, nil
}

func newSharing(at place) *sharing {
	return &sharing{place: at, users: 1, bound: make(chan struct{}), closed: make(chan struct{})}
}

// share counts one more user of the endpoint at a place. If there is none, it makes one,
// and calls prepare before that receives anything.
func share(ctx context.Context, at place, bind func() (*rds.Socket, error), prepare func(*Endpoint)) (*Endpoint, error) {
	for {
		shared.Lock()
		s := shared.places[at]
		switch {
		case s == nil || s.closing && at.Port == 0 || !s.closing && s.endpoint != nil && s.endpoint.mux.Stopped().Err() != nil:
			s = newSharing(at)
			shared.places[at] = s
			go s.open(bind, prepare) // which may wait for an rdsd that is stopped
		case !s.closing:
			s.users++
		}
		closing, next := s.closing, s.bound
		shared.Unlock()
		if closing {
			next = s.closed // it still has the port
		}
		select {
		case <-next:
			if !closing {
				return s.endpoint, s.err
			}
		case <-ctx.Done():
			if !closing {
				go s.abandon()
			}
			return nil, &net.OpError{Op: "dial", Net: network, Source: at.Addr, Err: ctx.Err()}
		}
	}
}

// shareNew is share for an address that is known only once it is bound.
func shareNew(bind func() (*rds.Socket, error), prepare func(*Endpoint)) (*Endpoint, error) {
	s := newSharing(place{})
	s.open(bind, prepare)
	if s.err == nil {
		shared.Lock()
		defer shared.Unlock()
		s.place.Addr = s.endpoint.Addr()
		shared.places[s.place] = s
	}
	return s.endpoint, s.err
}

func (s *sharing) open(bind func() (*rds.Socket, error), prepare func(*Endpoint)) {
	defer close(s.bound)
	socket, err := bind()
	if err != nil {
		s.err = err
		s.leave()
		return
	}
	// These fail only on a broken socket, which its first use reports.
	_, _ = socket.SetReadBuffer(socketBuffer), socket.SetWriteBuffer(socketBuffer)
	e := newEndpoint(socket, Config{})
	e.sharing = s
	prepare(e)
	e.mux.Start()
	shared.Lock()
	defer shared.Unlock()
	s.endpoint = e
	if s.place.routed && (socket.Attached() || socket.Addr().IP.IsUnspecified()) {
		s.idle = time.AfterFunc(keepIdle, s.closeIfUnused)
	}
}

func (s *sharing) abandon() {
	<-s.bound
	if s.err == nil {
		s.endpoint.release()
	}
}

func (s *sharing) leave() {
	shared.Lock()
	defer shared.Unlock()
	if shared.places[s.place] == s {
		delete(shared.places, s.place)
	}
	close(s.closed)
}

func (s *sharing) closeIfUnused() {
	shared.Lock()
	unused := s.users == 0 && !s.closing
	s.closing = s.closing || unused
	shared.Unlock()
	if unused {
		_ = s.endpoint.mux.Close() // each stream has reported on its own bytes
		s.leave()
	}
}

// hold counts one more user of an endpoint that has some.
func (e *Endpoint) hold() {
	if e.sharing != nil {
		shared.Lock()
		defer shared.Unlock()
		e.sharing.users++
	}
}

// release counts one user less, and closes a shared endpoint after its last.
func (e *Endpoint) release() {
	s := e.sharing
	if s == nil {
		return
	}
	shared.Lock()
	s.users--
	stays := s.idle != nil
	if stays && s.users == 0 {
		s.idle.Reset(keepIdle)
	}
	shared.Unlock()
	if !stays {
		s.closeIfUnused()
	}
}
