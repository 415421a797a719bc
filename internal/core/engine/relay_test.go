package engine_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// socketBuffer is small enough that no path holds a whole frame of 1 MiB.
const socketBuffer = 64 << 10

// relay carries the TCP links between two nodes, and harms them on request.
type relay struct {
	t             *testing.T
	lower, higher *end

	mu      sync.Mutex
	changed sync.Cond
	pipes   map[*pipe]bool
	tasks   sync.WaitGroup
}

// end is one of the two nodes' addresses. Its faults strike what that node writes.
type end struct {
	relay *relay
	addr  netip.Addr
	front netip.Addr // where the node dials to reach the other
	birth fault      // of new links
}

type action int

const (
	pass action = iota
	hold
	discard
	cut
)

// fault is what becomes of a stream after some more bytes.
type fault struct {
	after  int
	action action
	chunk  int // the most to pass on in one write, or 0
}

// pipe is one direction of a link.
type pipe struct {
	end      *end
	from, to *net.TCPConn
	fault    fault
	struck   bool // bytes have met the fault
	closed   bool
	offered  int // bytes, roughly
}

func newRelay(t *testing.T) *relay {
	addrs := testnet.Addrs(t, 4)
	p := &relay{t: t, pipes: map[*pipe]bool{}}
	p.changed.L = &p.mu
	p.lower, p.higher = &end{relay: p, addr: addrs[0], front: addrs[2]}, &end{relay: p, addr: addrs[1], front: addrs[3]}
	t.Cleanup(func() { p.cutAll(); p.tasks.Wait() })
	p.lower.listen()
	p.higher.listen()
	return p
}

// relayedPair returns a socket on each of two nodes whose link is up.
func relayedPair(t *testing.T, config enginetest.Config) (p *relay, lower, higher *socket) {
	p = newRelay(t)
	lower, higher = p.lower.start(config), p.higher.start(config)
	greet(lower, higher)
	return p, lower, higher
}

func (e *end) other() *end {
	if e == e.relay.lower {
		return e.relay.higher
	}
	return e.relay.lower
}

func (e *end) start(config enginetest.Config) *socket {
	config.Addr = e.addr
	config.TCP = func(h transport.Handler) (transport.Transport, error) {
		inner, err := tcp.Listen(tcp.Config{Addr: e.addr}, narrowHandler{h})
		return detour{inner, e.front}, err
	}
	return startSocket(e.relay.t, config)
}

// inject sets the fault of the links that exist now.
func (e *end) inject(f fault) {
	p := e.relay
	p.mu.Lock()
	defer p.mu.Unlock()
	for pipe := range p.pipes {
		if pipe.end == e {
			pipe.fault, pipe.struck = f, false
		}
	}
	p.changed.Broadcast()
}

// injectOne sets the fault of one link that has carried much.
func (e *end) injectOne(f fault) {
	p := e.relay
	p.mu.Lock()
	defer p.mu.Unlock()
	for pipe := range p.pipes {
		if pipe.end == e && pipe.offered > mebibyte {
			pipe.fault, pipe.struck = f, false
			return
		}
	}
}

// injectAlways sets the fault of later links too.
func (e *end) injectAlways(f fault) {
	e.relay.mu.Lock()
	e.birth = f
	e.relay.mu.Unlock()
	e.inject(f)
}

// awaitStrike waits until bytes are being held or discarded.
func (e *end) awaitStrike() {
	p := e.relay
	p.t.Helper()
	testnet.WaitFor(p.t, "the fault to strike", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		for pipe := range p.pipes {
			if pipe.end == e && pipe.struck {
				return true
			}
		}
		return false
	})
}

func (p *relay) cutAll() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for pipe := range p.pipes {
		_ = pipe.from.Close()
		pipe.closed = true
	}
	for pipe := range p.pipes {
		_ = pipe.to.Close()
	}
	clear(p.pipes)
	p.changed.Broadcast()
}

func tcpAddr(ip netip.Addr, port uint16) *net.TCPAddr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, port))
}

func (e *end) listen() {
	p := e.relay
	listener, err := net.ListenTCP("tcp", tcpAddr(e.front, tcpPort))
	must(p.t, err)
	var accepting sync.WaitGroup
	p.t.Cleanup(func() { _ = listener.Close(); accepting.Wait() })
	accepting.Go(func() {
		for {
			near, err := listener.AcceptTCP()
			if err != nil {
				return
			}
			far, err := net.DialTCP("tcp", tcpAddr(e.addr, 0), tcpAddr(e.other().addr, tcpPort))
			if err != nil {
				_ = near.Close()
				continue
			}
			p.mu.Lock()
			for _, pipe := range []*pipe{{end: e, from: near, to: far}, {end: e.other(), from: far, to: near}} {
				_ = pipe.from.SetReadBuffer(2 * socketBuffer)
				pipe.fault, p.pipes[pipe] = pipe.end.birth, true
				p.tasks.Go(pipe.run)
			}
			p.mu.Unlock()
		}
	})
}

// run copies until the stream ends. The relay closes the sockets when the test does.
func (s *pipe) run() {
	_, _ = io.Copy(s, struct{ io.Reader }{s.from})
	p := s.end.relay
	p.mu.Lock()
	defer p.mu.Unlock()
	if s.struck = false; s.fault.action != discard {
		_ = s.to.CloseWrite()
	}
}

func (s *pipe) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		n, action := s.next(len(rest))
		switch action {
		case cut:
			return 0, errors.Join(net.ErrClosed, s.to.CloseWrite(), s.from.Close())
		case pass:
			if _, err := s.to.Write(rest[:n]); err != nil {
				return 0, err
			}
		}
		rest = rest[n:]
	}
	return len(data), nil
}

// next says what becomes of how many of the next size bytes.
func (s *pipe) next(size int) (int, action) {
	p, f := s.end.relay, &s.fault
	p.mu.Lock()
	defer p.mu.Unlock()
	s.offered += size
	for !s.closed {
		if f.chunk > 0 {
			size = min(size, f.chunk)
		}
		switch {
		case f.action == pass:
			return size, pass
		case f.after > 0:
			size = min(size, f.after)
			f.after -= size
			return size, pass
		}
		if s.struck = true; f.action != hold {
			return size, f.action
		}
		p.changed.Wait()
	}
	return 0, cut
}

// detour makes a transport dial the relay in place of the peer.
type detour struct {
	transport.Transport
	front netip.Addr
}

func (d detour) Dial(ctx context.Context, route transport.Route, tos uint8) (transport.Link, error) {
	link, err := d.Transport.Dial(ctx, routeTo(d.front), tos)
	if err != nil {
		return nil, err
	}
	return renamedLink{narrow(link), route.Remote.Addr()}, nil
}

type renamedLink struct {
	transport.Link
	peer netip.Addr
}

func (l renamedLink) Peer() netip.Addr { return l.peer }

type narrowHandler struct{ transport.Handler }

func (h narrowHandler) Accept(link transport.Link) { h.Handler.Accept(narrow(link)) }

func narrow(link transport.Link) transport.Link {
	testnet.LimitSendBuffer(link.Descriptor(), socketBuffer)
	return link
}
