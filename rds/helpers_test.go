package rds_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// host is a node under test, and the way to open sockets on it.
type host struct {
	t    *testing.T
	node *rds.Node
	open func(port uint16) (*rds.Socket, error)
}

// hosts starts n nodes, in ascending order of address.
type hosts func(n int) []*host

var hostKinds = map[string]func(*testing.T, netip.Addr, *rds.Config) *host{
	"embedded": embeddedHost, "attached": daemonHost, "reattaching": lastingHost,
}

// socketSuite runs a test of the socket API in each way that a socket can exist.
func socketSuite(t *testing.T, test func(t *testing.T, start hosts)) {
	t.Parallel()
	for name, newHost := range hostKinds {
		t.Run(name, func(t *testing.T) {
			test(t, func(n int) []*host {
				var all []*host
				for _, ip := range testnet.Addrs(t, n) {
					all = append(all, newHost(t, ip, &rds.Config{}))
				}
				return all
			})
		})
	}
}

// daemonHost is a node as rdsd runs it, whose sockets attach as another process's would.
func daemonHost(t *testing.T, ip netip.Addr, config *rds.Config) *host {
	testnet.NeedLinux(t, "a shared node")
	config.Shared = true
	h := embeddedHost(t, ip, config)
	h.open = func(port uint16) (*rds.Socket, error) { return config.Attach(rds.Addr{IP: ip, Port: port}) }
	return h
}

// lastingHost is a daemonHost whose sockets outlive it.
func lastingHost(t *testing.T, ip netip.Addr, config *rds.Config) *host {
	config.Reattach = true
	return daemonHost(t, ip, config)
}

func embeddedHost(t *testing.T, ip netip.Addr, config *rds.Config) *host {
	node, err := rds.NewNode(ip.String(), config)
	must(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return &host{t, node, node.Listen}
}

// socket opens a socket on a free port, and closes it without lingering.
func (h *host) socket() *rds.Socket { return h.socketAt(0) }

func (h *host) socketAt(port uint16) *rds.Socket {
	h.t.Helper()
	s, err := h.open(port)
	must(h.t, err)
	h.t.Cleanup(func() { _, _ = s.SetLinger(0), s.Close() })
	return s
}

func (h *host) counter(name string) uint64 { return h.node.State(rds.StateQuery{}).Counters[name] }

func (h *host) regions() int { return len(h.node.State(rds.StateQuery{Regions: true}).Regions) }

// pair returns a socket on each of two nodes.
func pair(start hosts) (a, b *rds.Socket) {
	h := start(2)
	return h[0].socket(), h[1].socket()
}

// nowhere returns an address on which no node runs.
func nowhere(t *testing.T) rds.Addr { return rds.Addr{IP: testnet.Addr(t), Port: 4000} }

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, target error) {
	t.Helper()
	var op *net.OpError
	if !errors.Is(err, target) || !errors.As(err, &op) {
		t.Fatalf("got error %v, want a *net.OpError that matches %v", err, target)
	}
}

func send(t *testing.T, from *rds.Socket, to rds.Addr, data []byte) {
	t.Helper()
	must(t, from.SendMsg(patient(t), &rds.Message{Addr: to, Data: data}))
}

// expect receives one datagram, and checks its source and content.
func expect(t *testing.T, s *rds.Socket, from rds.Addr, data []byte) *rds.Message {
	t.Helper()
	m := &rds.Message{Data: make([]byte, len(data)+1)}
	must(t, s.RecvMsg(patient(t), m))
	if m.Addr != from || m.Size != len(data) || !bytes.Equal(m.Data[:m.N], data) {
		t.Fatalf("got %d bytes %.16q from %v, want %d bytes %.16q from %v", m.Size, m.Data[:m.N], m.Addr, len(data), data, from)
	}
	return m
}

// pattern returns size bytes that differ for each seed.
func pattern(size, seed int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(i*7 + i>>8 + seed*131)
	}
	return data
}

// congest sends numbered datagrams until the destination is congested, and
// returns how many it sent.
func congest(t *testing.T, from *rds.Socket, to rds.Addr, size int) int {
	t.Helper()
	for sent := 0; ; sent++ {
		err := from.SendMsg(patient(t), &rds.Message{Addr: to, Data: pattern(size, sent), Flags: rds.DontWait})
		if err != nil {
			wantError(t, err, errCongested)
			return sent
		}
		must(t, from.Flush(patient(t)))
	}
}
