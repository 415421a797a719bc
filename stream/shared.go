package stream

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"sync"

	"github.com/gords/gords/rds"
)

// socketBuffer lets a few streams have their whole windows on the way.
const socketBuffer = 4 * maxWindow

// shared holds the endpoints of Listen and Dial, by address. The one that dials from
// any port of an IP address is under port 0.
var shared = struct {
	sync.Mutex // taken after Endpoint.mu
	endpoints  map[rds.Addr]*Endpoint
}{endpoints: map[rds.Addr]*Endpoint{}}

// sharing is an endpoint's entry there.
type sharing struct {
	key    rds.Addr
	users  int // the listener, streams and dials; guarded by shared
	closed chan struct{}
}

// Listen accepts streams at an address such as "10.0.0.1:4000", "[::1]:0" or
// "host:4000", which it binds as [rds.Listen] does. The socket closes when the
// listener and all its streams have. The listener has a method Stats like that of
// [Endpoint].
func Listen(address string) (net.Listener, error) {
	local, err := rds.ResolveAddr(address)
	if err != nil {
		return nil, err
	}
	var l net.Listener
	e, err := share(local, local.Port == 0, func(e *Endpoint) { l, _ = e.Listen() })
	if err != nil || l != nil {
		return l, err
	}
	if l, err = e.Listen(); err != nil {
		e.release() // the listener that is in the way has the endpoint too
	}
	return l, err
}

// Dial opens a stream to the listener at remote. The context governs only the dial.
//
// The address local is one of this host's, with or without a port. If it is empty, it
// is the one that the route to remote has. Streams from the same address share a
// socket, also with [Listen]. It closes with its last user, once all written bytes
// have arrived or are lost.
func Dial(ctx context.Context, local, remote string) (net.Conn, error) {
	to, err := rds.ResolveAddr(remote)
	if err != nil {
		return nil, err
	}
	from, err := resolveLocal(local, to)
	if err != nil {
		return nil, err
	}
	e, err := share(from, false, func(*Endpoint) {})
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
}

func resolveLocal(local string, to rds.Addr) (rds.Addr, error) {
	if local == "" {
		// Connecting a UDP socket sends nothing.
		route, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to.AddrPort()))
		if err != nil {
			return rds.Addr{}, &net.OpError{Op: "dial", Net: network, Addr: to, Err: err}
		}
		defer route.Close()
		local = route.LocalAddr().(*net.UDPAddr).AddrPort().Addr().String()
	}
	if ip, err := netip.ParseAddr(strings.Trim(local, "[]")); err == nil {
		local = net.JoinHostPort(ip.String(), "0")
	} else if !strings.Contains(local, ":") {
		local += ":0"
	}
	return rds.ResolveAddr(local)
}

// share counts one more user of the endpoint for local. If there is none, or
// ownPort is set, it makes one and calls prepare before that receives anything.
func share(local rds.Addr, ownPort bool, prepare func(*Endpoint)) (*Endpoint, error) {
	shared.Lock()
	defer shared.Unlock()
	for !ownPort {
		e := shared.endpoints[local]
		if e == nil || e.mux.Stopped().Err() != nil || e.sharing.users == 0 && local.Port == 0 {
			break
		}
		if e.sharing.users > 0 {
			e.sharing.users++
			return e, nil
		}
		shared.Unlock()
		<-e.sharing.closed // it still has the port
		shared.Lock()
	}
	socket, err := rds.Listen(local.String())
	if err != nil {
		return nil, err
	}
	// These fail only on a broken socket, which its first use reports.
	_, _ = socket.SetReadBuffer(socketBuffer), socket.SetWriteBuffer(socketBuffer)
	if ownPort {
		local = socket.Addr()
	}
	e := newEndpoint(socket, Config{})
	e.sharing = &sharing{key: local, users: 1, closed: make(chan struct{})}
	prepare(e)
	e.mux.Start()
	shared.endpoints[local] = e
	return e, nil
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
	if e.sharing == nil {
		return
	}
	shared.Lock()
	e.sharing.users--
	last := e.sharing.users == 0
	shared.Unlock()
	if !last {
		return
	}
	_ = e.mux.Close() // each stream has reported on its own bytes
	shared.Lock()
	defer shared.Unlock()
	if shared.endpoints[e.sharing.key] == e {
		delete(shared.endpoints, e.sharing.key)
	}
	close(e.sharing.closed)
}
