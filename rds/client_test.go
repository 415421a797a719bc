package rds_test

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/sys"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// newClient binds a socket that shares its node with no other, since its log is its own.
func newClient(t *testing.T, address string, config rds.Config) *rds.Socket {
	t.Helper()
	config.Logger = zap.NewNop()
	s, err := config.Listen(address)
	must(t, err)
	t.Cleanup(func() { _, _ = s.SetLinger(0), s.Close() })
	return s
}

// hear returns the address under which a server hears from a socket that sends to the given one.
func hear(t *testing.T, from, server *rds.Socket, to rds.Addr) rds.Addr {
	t.Helper()
	send(t, from, to, nil)
	var m rds.Message
	must(t, server.RecvMsg(patient(t), &m))
	must(t, from.Flush(patient(t)))
	return m.Addr
}

func skipTo(t *testing.T, s *rds.Socket, kind rds.NotificationKind) rds.Notification {
	t.Helper()
	for {
		n, err := s.RecvNotification(patient(t), 0)
		must(t, err)
		if n.Kind == kind {
			return n
		}
	}
}

func (h *host) connections() []rds.ConnectionState { return h.node.State(rds.StateQuery{}).Connections }

func linkPortOf(ip netip.Addr) netip.AddrPort { return netip.AddrPortFrom(ip, rds.DefaultPort) }

func TestEachClientOfAHostGetsItsOwnReplies(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(1)[0]
		server := h.socket()
		var clients []*rds.Socket
		var names []rds.Addr
		for range 5 {
			c := newClient(t, ":0", rds.Config{})
			clients, names = append(clients, c), append(names, hear(t, c, server, server.Addr()))
		}
		for round := range 20 {
			for i, name := range names {
				send(t, server, name, pattern(1000*round, i))
			}
			if err := h.node.Reset(names[0].IP, 0); !errors.Is(err, syscall.ENOTCONN) {
				must(t, err)
			}
		}
		for i, c := range clients {
			for round := range 20 {
				expect(t, c, server.Addr(), pattern(1000*round, i))
			}
			if again := hear(t, c, server, server.Addr()); again != names[i] {
				t.Errorf("a client was %v, and is %v", names[i], again)
			}
		}
		if all := h.connections(); len(all) != len(clients) || slices.ContainsFunc(all, func(c rds.ConnectionState) bool { return !c.Client }) {
			t.Errorf("the connections are %+v", all)
		}
	})
}

func TestAFreePortOfATakenAddressIsAClients(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	other, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(linkPortOf(ips[0])))
	must(t, err)
	defer other.Close()
	taken, server := ips[0].String(), embeddedHost(t, ips[1], nil).socket()
	c := newClient(t, taken+":0", rds.Config{})
	name := hear(t, c, server, server.Addr())
	if name.IP != ips[0] || name.Node == 0 {
		t.Errorf("the client appears as %v", name)
	}
	neighbour, err := rds.Listen(taken + ":0")
	must(t, err)
	defer neighbour.Close()
	if from := hear(t, neighbour, c, c.Addr()); from != neighbour.Addr() {
		t.Errorf("%v appears to its neighbour as %v", neighbour.Addr(), from)
	}

	_, err = rds.Listen(taken + ":4000")
	wantError(t, err, syscall.EADDRINUSE)
	if sys.Portable { // the rest is about sharing
		return
	}
	_, err = (&rds.Config{Shared: true}).Listen(taken + ":0")
	wantError(t, err, syscall.EADDRINUSE)
	for _, address := range []string{taken + ":0", ":0"} {
		_, err = (&rds.Config{AttachOnly: true}).Listen(address)
		wantError(t, err, syscall.ENETDOWN)
	}
}

func TestClientsShareANodeOnlyIfTheirSettingsAreTheSame(t *testing.T) {
	t.Parallel()
	logger := zap.NewNop()
	nodeOf := func(config rds.Config) rds.NodeID {
		config.Logger = logger
		s, err := config.Listen(":0")
		must(t, err)
		t.Cleanup(func() { must(t, s.Close()) })
		return s.Addr().Node
	}
	allow := []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}
	if narrow, plain := nodeOf(rds.Config{Allow: allow}), nodeOf(rds.Config{}); narrow == plain || nodeOf(rds.Config{Paths: 1}) != plain {
		t.Error("a client has settings that it did not ask for, or a node that it does not need")
	}
}

func TestAClientThatHasLeftIsForgotten(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(1)[0]
		server, c := h.socket(), newClient(t, ":0", rds.Config{})
		must(t, server.SetPeerMonitor(true))
		name := hear(t, c, server, server.Addr())
		send(t, server, name, nil)
		must(t, errors.Join(server.Flush(patient(t)), c.Close()))
		if n := skipTo(t, server, rds.PeerDown); n.Addr.Node != name.Node {
			t.Errorf("%v has left, and the news is %+v", name, n)
		}
		testnet.WaitFor(t, "the connection to go", func() bool { return len(h.connections()) == 0 })
		for _, s := range []*rds.Socket{server, h.socket()} {
			send(t, s, name, nil)
			wantError(t, s.Flush(patient(t)), rds.ErrClientGone)
		}
		if failed := h.counter("conn_dial_failed"); failed != 0 || len(h.connections()) != 0 {
			t.Errorf("%d dials failed, and the connections are %+v", failed, h.connections())
		}
	})
}

func TestAClientsNameEndsWithItsServer(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	first, c := embeddedHost(t, ip, nil), newClient(t, ":0", rds.Config{})
	must(t, c.SetPeerMonitor(true))
	server := first.socketAt(4000)
	old := hear(t, c, server, server.Addr())
	must(t, first.node.Close())
	server = embeddedHost(t, ip, nil).socketAt(4000)
	skipTo(t, c, rds.PeerRestarted)
	name := hear(t, c, server, server.Addr())
	send(t, server, old, []byte("old"))
	send(t, server, name, []byte("new"))
	wantError(t, server.Flush(patient(t)), rds.ErrClientGone)
	expect(t, c, server.Addr(), []byte("new"))
}

func TestAClientKeepsItsNameWhenItsAddressChanges(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 6)
	// Whether the server seems lower or higher than its caller must not matter.
	for _, front := range []netip.Addr{ips[0], ips[5]} {
		t.Run(front.String(), func(t *testing.T) {
			server, c := embeddedHost(t, ips[1], nil).socketAt(4000), embeddedHost(t, ips[2], nil).socket()
			via := func(gateway netip.Addr) testnet.Choice {
				return func(int) (from, to netip.Addr) { return gateway, ips[1] }
			}
			nat, service := testnet.Forward(t, linkPortOf(front), via(ips[3])), rds.Addr{IP: front, Port: 4000}
			name := hear(t, c, server, service)
			for round := range 20 {
				send(t, c, service, pattern(5000, round))
				send(t, server, name, pattern(3000, round))
				nat.Switch(via(ips[3+round%2]))
				expect(t, server, name, pattern(5000, round))
				expect(t, c, service, pattern(3000, round))
			}
		})
	}
}

func TestBehindALoadBalancerAnotherNodeIsARestart(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 3)
	only := func(backend int) testnet.Choice {
		return func(int) (from, to netip.Addr) { return ips[2], ips[backend] }
	}
	servers := []*rds.Socket{embeddedHost(t, ips[0], nil).socketAt(4000), embeddedHost(t, ips[1], nil).socketAt(4000)}
	balancer, service := testnet.Forward(t, linkPortOf(ips[2]), only(0)), rds.Addr{IP: ips[2], Port: 4000}
	c := newClient(t, ":0", rds.Config{})
	must(t, c.SetPeerMonitor(true))
	first := hear(t, c, servers[0], service)
	balancer.Switch(only(1))
	skipTo(t, c, rds.PeerRestarted)
	hear(t, c, servers[1], service)

	// The client no longer knows what it had from the first node, so that must start anew too.
	send(t, servers[0], first, []byte("old"))
	balancer.Switch(only(0))
	skipTo(t, c, rds.PeerRestarted)
	wantError(t, servers[0].Flush(patient(t)), rds.ErrClientGone)
	send(t, servers[0], hear(t, c, servers[0], service), []byte("new"))
	expect(t, c, service, []byte("new"))
}

func TestAllPathsOfAConnectionReachTheSameNode(t *testing.T) {
	t.Parallel()
	const paths = 4
	ips := testnet.Addrs(t, 4)
	backends := []*host{embeddedHost(t, ips[0], nil), embeddedHost(t, ips[1], nil), embeddedHost(t, ips[2], nil)}
	testnet.Forward(t, linkPortOf(ips[3]), func(stream int) (from, to netip.Addr) { return ips[3], ips[stream%len(backends)] })
	c := newClient(t, ":0", rds.Config{Paths: paths})
	for port := range uint16(paths) {
		server, service := backends[0].socketAt(4000+port), rds.Addr{IP: ips[3], Port: 4000 + port}
		send(t, server, hear(t, c, server, service), nil)
		expect(t, c, service, nil)
	}
	if len(backends[0].connections()) != paths || len(backends[1].connections()) != 0 || backends[1].counter("conn_drop_other_node") == 0 {
		t.Errorf("the first node has %+v, and the second %+v", backends[0].connections(), backends[1].connections())
	}
}

func TestAServerReachesAClientWithAnyTypeOfService(t *testing.T) {
	t.Parallel()
	server, c := embeddedHost(t, testnet.Addr(t), nil).socket(), newClient(t, ":0", rds.Config{})
	must(t, errors.Join(server.SetTOS(3), c.SetTOS(5)))
	send(t, server, hear(t, c, server, server.Addr()), nil)
	expect(t, c, server.Addr(), nil)
}

func TestTheNodesOfOneHostLeaveRoomForOthers(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 4)
	for i, crowd := range []string{":0", ips[2].String() + ":0@0"} {
		t.Run(crowd, func(t *testing.T) {
			h := embeddedHost(t, ips[i], &rds.Config{MaxPeers: 8})
			server := h.socket()
			for range 4 {
				hear(t, newClient(t, crowd, rds.Config{}), server, server.Addr())
			}
			late := newClient(t, crowd, rds.Config{})
			must(t, late.SetPeerMonitor(true))
			send(t, late, server.Addr(), nil)
			skipTo(t, late, rds.PeerDown)
			hear(t, embeddedHost(t, ips[3], nil).socket(), server, server.Addr())
			if len(h.connections()) != 5 || h.counter("conn_drop_peer_limit") == 0 {
				t.Errorf("the connections are %+v", h.connections())
			}
		})
	}
}

// The kernel greets a lower address, and hangs up on a higher one.
func TestGuestClientIsToldThatAKernelTakesNone(t *testing.T) {
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "it needs the guests of the kernel suite")
	}
	for i, own := range []string{"192.0.2.1", "192.0.2.101"} {
		other, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(linkPortOf(netip.MustParseAddr(own))))
		must(t, err)
		t.Cleanup(func() { must(t, other.Close()) })
		c := newClient(t, own+":0", rds.Config{Transport: rds.TransportTCP})
		for round := range 3 {
			began := time.Now()
			send(t, c, rds.Addr{IP: netip.MustParseAddr("192.0.2.2")}, nil)
			wantError(t, c.Flush(patient(t)), syscall.EOPNOTSUPP)
			t.Logf("%s was told after %v", own, time.Since(began))
			if round+i > 0 && time.Since(began) > 5*time.Second { // at first the kernel may still be loading its module
				t.Error("that is not prompt")
			}
		}
	}
}
