package testnet

import (
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"
)

// Forwarder passes TCP streams on, as NAT or a load balancer does.
type Forwarder struct {
	mu      sync.Mutex
	choose  Choice
	streams int
	open    map[net.Conn]bool
}

// Choice says from and to which address the stream with that number goes on.
type Choice func(stream int) (from, to netip.Addr)

// Forward serves a TCP port of front until the test ends.
func Forward(tb testing.TB, front netip.AddrPort, choose Choice) *Forwarder {
	tb.Helper()
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(front))
	if err != nil {
		tb.Fatal(err)
	}
	f := &Forwarder{choose: choose, open: map[net.Conn]bool{}}
	var accepting, copying sync.WaitGroup
	accepting.Go(func() {
		for near, err := listener.AcceptTCP(); err == nil; near, err = listener.AcceptTCP() {
			if far := f.dial(near, front.Port()); far != nil {
				copying.Go(func() { pass(near, far) })
				copying.Go(func() { pass(far, near) })
			}
		}
	})
	tb.Cleanup(func() {
		_ = listener.Close()
		accepting.Wait()
		f.Switch(nil)
		copying.Wait()
	})
	return f
}

func (f *Forwarder) dial(near *net.TCPConn, port uint16) *net.TCPConn {
	f.mu.Lock()
	defer f.mu.Unlock()
	from, to := f.choose(f.streams)
	f.streams++
	far, err := net.DialTCP("tcp", &net.TCPAddr{IP: from.AsSlice()}, net.TCPAddrFromAddrPort(netip.AddrPortFrom(to, port)))
	if err != nil {
		_ = near.Close()
		return nil
	}
	f.open[near], f.open[far] = true, true
	return far
}

func pass(from, to *net.TCPConn) {
	_, _ = io.Copy(to, from) // either way the stream has ended
	_ = to.CloseWrite()
}

// Switch cuts all streams, and has later ones go as choose says.
func (f *Forwarder) Switch(choose Choice) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.choose = choose
	for conn := range f.open {
		_ = conn.Close()
	}
	clear(f.open)
}
