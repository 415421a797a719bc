package rds_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/sys"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func resolved(t *testing.T, text string) rds.Addr {
	t.Helper()
	addr, err := rds.ResolveAddr(text)
	must(t, err)
	return addr
}

func bound(t *testing.T, config *rds.Config, text string) *rds.Socket {
	t.Helper()
	s, err := config.Listen(text)
	must(t, err)
	t.Cleanup(func() { _, _ = s.SetLinger(0), s.Close() })
	return s
}

// ask checks that a server answers from the address at which it is asked, and returns
// the name that it has for the asker.
func ask(t *testing.T, asker, server *rds.Socket, at rds.Addr) rds.Addr {
	t.Helper()
	question := fmt.Append(nil, asker.Addr(), " asks ", at)
	send(t, asker, at, question)
	m := &rds.Message{Data: make([]byte, 200)}
	must(t, server.RecvMsg(patient(t), m))
	send(t, server, resolved(t, m.Addr.String()), m.Data[:m.N])
	expect(t, asker, at, question)
	return m.Addr
}

func TestAddressesReadBack(t *testing.T) {
	t.Parallel()
	for text, ip := range map[string]string{
		"10.0.0.1:4000": "10.0.0.1", "10.0.0.1:4000@20001": "10.0.0.1", "[fd00::1]:0@x9c41d07be2a6f358": "fd00::1",
	} {
		spelled := resolved(t, " "+strings.ToUpper(text)+"\r\n").String()
		if host, _, err := net.SplitHostPort(spelled); spelled != text || host != ip || err != nil {
			t.Errorf("%s reads back as %s, with the host %q and %v", text, spelled, host, err)
		}
	}
	for _, text := range []string{":4000", "10.0.0.1:4000@", "10.0.0.1:4000@0", "10.0.0.1:4000@200001", "10.0.0.1:4000@x12", "10.0.0.1@20001:4000"} {
		_, err := rds.ResolveAddr(text)
		wantError(t, err, syscall.EINVAL)
	}
}

func TestNodesOnOtherLinkPortsReachEachOther(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	var all []*rds.Socket
	for _, text := range []string{"%v:4000", "%v:4000@0", "%v:4000@0"} {
		all = append(all, bound(t, nil, fmt.Sprintf(text, ips[0])), bound(t, nil, fmt.Sprintf(text, ips[1])))
	}
	if !sys.Portable {
		daemon, err := rds.NewNode(ips[0].String()+"@0", &rds.Config{Shared: true})
		must(t, err)
		defer daemon.Close()
		attached, err := new(rds.Config).Attach(rds.Addr{IP: ips[0], Node: rds.NodeID(daemon.State(rds.StateQuery{}).Port)})
		must(t, err)
		defer attached.Close()
		all = append(all, attached)
	}
	for _, asker := range all {
		for _, server := range all {
			if from := ask(t, asker, server, server.Addr()); from != asker.Addr() {
				t.Errorf("%v knows %v as %v", server.Addr(), asker.Addr(), from)
			}
		}
	}
	if shared := bound(t, nil, rds.Addr{IP: ips[0], Port: 4001, Node: all[2].Addr().Node}.String()); shared.Addr().Node != all[2].Addr().Node {
		t.Errorf("a second socket of %v is %v", all[2].Addr(), shared.Addr())
	}
	wantError(t, all[0].SendMsg(patient(t), &rds.Message{Addr: rds.Addr{IP: ips[1], Port: 4000, Node: 1 << 20}}), syscall.EINVAL)
}

func TestConfigPortIsTheDefaultOfANodeAndItsPeers(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	usual := bound(t, nil, ips[1].String()+":4000")
	a, b := bound(t, &rds.Config{Port: 20001}, ips[0].String()+":4000"), bound(t, &rds.Config{Port: 20001}, ips[1].String()+":4000")
	ask(t, a, b, rds.Addr{IP: ips[1], Port: 4000})
	ask(t, bound(t, nil, ips[0].String()+":4001"), b, b.Addr()) // it names no port, and so shares a's node
	if from := ask(t, usual, a, rds.Addr{IP: ips[0], Port: 4000, Node: 20001}); from.Node != rds.DefaultPort {
		t.Errorf("a node on the usual port appears as %v", from)
	}
}

// wildcards runs a test with each kind of wildcard node, in a namespace. Its links are
// on port 20001 and its peers' on the usual one, so that they have room beside it.
func wildcards(t *testing.T, test func(t *testing.T, open func(ip string, port uint16) (*rds.Socket, error))) {
	if !testnet.Isolated(t, "ip") {
		return
	}
	configs := []rds.Config{{}}
	if !sys.Portable {
		configs = append(configs, rds.Config{Shared: true})
	}
	for _, config := range configs {
		t.Run(fmt.Sprint("attached=", config.Shared), func(t *testing.T) {
			t.Cleanup(func() { testnet.Shell(t, "ip link delete one || true") })
			node, err := rds.NewNode("@20001", &config)
			must(t, err)
			defer node.Close()
			test(t, func(ip string, port uint16) (s *rds.Socket, err error) {
				addr := rds.Addr{IP: netip.MustParseAddr(ip), Port: port, Node: 20001}
				if config.Shared {
					s, err = new(rds.Config).Attach(addr)
				} else {
					s, err = rds.Listen(addr.String())
				}
				if err == nil {
					t.Cleanup(func() { _, _ = s.SetLinger(0), s.Close() })
				}
				return s, err
			})
		})
	}
}

func TestWildcardAnswersFromTheAddressThatWasAsked(t *testing.T) {
	wildcards(t, func(t *testing.T, open func(string, uint16) (*rds.Socket, error)) {
		server, err := open("::", 4000)
		must(t, err)
		must(t, server.SetPeerMonitor(true))
		testnet.Shell(t, "ip link add one type veth peer name two; ip link set one up; ip link set two up; "+
			"ip address add 10.9.0.1/24 dev one; ip address add 10.9.0.5/24 dev one; ip address add 10.9.0.9/24 dev one; "+
			"ip address add fd09::1/64 dev one nodad; ip address add fe80::1/64 dev one nodad; ip address add fe80::2/64 dev one nodad")

		// Either address is the lower in turn. The routes choose 10.9.0.1.
		asker := bound(t, nil, "10.9.0.5:7")
		first, second := ask(t, asker, server, resolved(t, "10.9.0.9:4000@20001")), ask(t, asker, server, resolved(t, "10.9.0.1:4000@20001"))
		if first.IP != second.IP || !first.Node.IsDrawn() || second != asker.Addr() {
			t.Errorf("the asker is %v at a secondary address, and %v at the routes' own", first, second)
		}
		if again := ask(t, asker, server, resolved(t, "10.9.0.9:4000@20001")); again != first {
			t.Errorf("it was %v, and is now %v", first, again)
		}
		for _, name := range []rds.Addr{first, second} {
			name.Port = 0
			if n, err := server.RecvNotification(patient(t), 0); err != nil || n.Kind != rds.PeerUp || n.Addr != name {
				t.Errorf("got %+v and %v, want news that %v is up", n, err, name)
			}
		}
		ask(t, bound(t, nil, "[::1]:7"), server, resolved(t, "[fd09::1]:4000@20001"))
		ask(t, bound(t, nil, "[fe80::2%one]:7"), server, resolved(t, "[fe80::1%one]:4000@20001"))
		ask(t, server, bound(t, nil, "[fd09::1]:7"), resolved(t, "[fd09::1]:7"))

		for text, want := range map[string]error{"[::]:4000": syscall.EINVAL, "[fe80::2%one]:7": syscall.EINVAL, "192.0.2.1:7": syscall.ENETUNREACH} {
			wantError(t, server.SendMsg(patient(t), &rds.Message{Addr: resolved(t, text)}), want)
		}
	})
}

func TestSocketOnOneAddressSharesAWildcard(t *testing.T) {
	wildcards(t, func(t *testing.T, open func(string, uint16) (*rds.Socket, error)) {
		server, err := open("::", 4000)
		must(t, err)
		narrow, err := open("127.0.0.5", 5000)
		must(t, err)
		other := bound(t, nil, "127.0.0.7:7")
		if from := ask(t, other, narrow, resolved(t, "127.0.0.5:5000@20001")); from != other.Addr() {
			t.Errorf("%v appears as %v", other.Addr(), from)
		}
		if from := ask(t, narrow, other, other.Addr()); from != narrow.Addr() {
			t.Errorf("%v appears as %v", narrow.Addr(), from)
		}
		send(t, other, resolved(t, "127.0.0.6:5000@20001"), nil)
		wantError(t, other.Flush(patient(t)), rds.ErrRefused)

		// Within the node too, and for long enough that neighbours would get a direct ring.
		for range 300 {
			ask(t, narrow, server, resolved(t, "127.0.0.5:4000@20001"))
			ask(t, narrow, server, resolved(t, "127.0.0.6:4000@20001"))
			ask(t, server, narrow, narrow.Addr())
		}
		_, err = open("192.0.2.1", 0)
		if !errors.Is(err, syscall.EADDRNOTAVAIL) {
			t.Errorf("an address of another host: %v", err)
		}
	})
}

func TestWildcardKeepsToItsAllowListAndTLS(t *testing.T) {
	if !testnet.Isolated(t) {
		return
	}
	ca, ip := testcert.New(t), netip.MustParseAddr
	server := bound(t, &rds.Config{TLS: ca.Config(ip("127.0.0.9")), Allow: only(ip("127.0.0.2"))}, ":4000@20001")
	ask(t, bound(t, &rds.Config{TLS: ca.Config(ip("127.0.0.2"))}, "127.0.0.2:7"), server, resolved(t, "127.0.0.9:4000@20001"))
	for text, config := range map[string]rds.Config{"127.0.0.2@20002": {}, "127.0.0.3": {TLS: ca.Config(ip("127.0.0.3"))}} {
		node, err := rds.NewNode(text, &config)
		must(t, err)
		h := &host{t, node, node.Listen}
		t.Cleanup(func() { _ = node.Close() })
		send(t, h.socket(), resolved(t, "127.0.0.9:4000@20001"), nil)
		testnet.WaitFor(t, "the refusal of "+text, func() bool { return h.counter("conn_refused_by_peer") > 0 })
	}
	wantError(t, server.RecvMsg(patient(t), &rds.Message{Flags: rds.DontWait}), syscall.EAGAIN)
}

func TestWildcardAndOtherNodesExcludeEachOther(t *testing.T) {
	testnet.NeedLinux(t, "a shared node")
	if !testnet.Isolated(t) {
		return
	}
	daemon, err := rds.NewNode("0.0.0.0", &rds.Config{Shared: true, Allow: only(netip.MustParseAddr("127.0.0.2"))})
	must(t, err)
	_, err = rds.NewNode("127.0.0.3", nil)
	wantError(t, err, syscall.EADDRINUSE)
	attached, err := new(rds.Config).Attach(resolved(t, "127.0.0.3:7"))
	must(t, err)
	must(t, errors.Join(attached.Close(), daemon.Close()))
	// No open node takes the place of the one that kept peers out, on any address.
	for _, text := range []string{":4000", "127.0.0.4:4000"} {
		_, err = rds.Listen(text)
		wantError(t, err, syscall.ENETDOWN)
	}

	bound(t, nil, "127.0.0.3:4000@20001")
	_, err = rds.Listen(":4000@20001")
	wantError(t, err, syscall.EADDRINUSE)
}

func TestWildcardFollowsANewAddressOfItsHost(t *testing.T) {
	if !testnet.Isolated(t) {
		return
	}
	testnet.Shell(t, "ip address add 10.9.0.1/32 dev lo; ip address add 10.9.0.2/32 dev lo; ip address add 10.9.0.9/32 dev lo; "+
		"ip route replace table local local 10.9.0.9 dev lo src 10.9.0.1")
	config := &rds.Config{PeerTimeout: 200 * time.Millisecond, Logger: zap.NewNop()}
	wildcard, peer := bound(t, config, ":4000@20001"), bound(t, config, "10.9.0.9:7")
	if from := ask(t, wildcard, peer, peer.Addr()); from.IP.String() != "10.9.0.1" {
		t.Fatalf("the wildcard began at %v", from)
	}
	testnet.Shell(t, "ip route replace table local local 10.9.0.9 dev lo src 10.9.0.2; ip address delete 10.9.0.1/32 dev lo")
	testnet.WaitFor(t, "a datagram from the new address", func() bool {
		m := rds.Message{Addr: peer.Addr(), Flags: rds.DontWait}
		_ = wildcard.SendMsg(t.Context(), &m) // the peer is down for a while
		return peer.RecvMsg(t.Context(), &m) == nil && m.Addr.IP.String() == "10.9.0.2"
	})
	wantError(t, wildcard.Flush(patient(t)), rds.ErrUnreachable)
}

func TestWildcardThatStartsBeforeTheNetworkServesBothFamilies(t *testing.T) {
	testnet.NeedLinux(t, "listening while loopback is down")
	if !testnet.Isolated(t) {
		return
	}
	testnet.Shell(t, "ip link set lo down; ip address flush dev lo")
	server := bound(t, nil, ":4000@20001")
	testnet.Shell(t, "ip link set lo up")
	for _, text := range []string{"127.0.0.1:4000@20001", "[::1]:4000@20001"} {
		ask(t, bound(t, nil, ":0"), server, resolved(t, text))
	}
}
