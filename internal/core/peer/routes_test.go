package peer

import (
	"crypto/tls"
	"maps"
	"net/netip"
	"strings"
	"testing"

	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

// The tests here have all of 10.0.0.0/16 on loopback, and each node is told that its host has some of it.

var callerAddr = netip.MustParseAddr("10.0.0.1")

func hasNetworks(t *testing.T) bool {
	isolated := testnet.Isolated(t)
	if isolated {
		testnet.Shell(t, "ip address add 10.0.0.1/16 dev lo")
	}
	return isolated
}

func hostWith(ips ...netip.Addr) HostWatcher {
	return func(func([]hostaddr.Local)) (locals []hostaddr.Local, _ func(), _ error) {
		for i, ip := range ips {
			locals = append(locals, hostaddr.Local{IP: ip, Interface: 1 + i, Up: true})
		}
		return locals, func() {}, nil
	}
}

// awaitRoutes returns those of the only peer, once all have been tried.
func (n *node) awaitRoutes() map[netip.Addr]snapshot.RouteState {
	n.t.Helper()
	routes := map[netip.Addr]snapshot.RouteState{}
	testnet.WaitFor(n.t, "the routes to be tried", func() bool {
		for _, r := range n.States(nil)[0].Routes {
			if r.State == "untried" {
				return false
			}
			routes[r.Remote] = r
		}
		return len(routes) > 0
	})
	return routes
}

// wantRoutes takes, for each address, a part of the error or "" for a route that is up.
func (n *node) wantRoutes(want map[netip.Addr]string) {
	n.t.Helper()
	if got := n.awaitRoutes(); !maps.EqualFunc(got, want, func(r snapshot.RouteState, cause string) bool {
		return (r.State == "up") == (cause == "") && strings.Contains(r.Error, cause)
	}) {
		n.t.Errorf("the routes are %+v, want %q", got, want)
	}
}

func TestAListOfAddressesIsNoClaimOnThem(t *testing.T) {
	if !hasNetworks(t) {
		return
	}
	server, bystander, shared, forbidden := onNetwork(0), onNetwork(1), onNetwork(2), onNetwork(200)
	list := []netip.Addr{server, bystander, shared, forbidden}
	for _, text := range []string{"127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::", "169.254.1.1", "fe80::1", "224.0.0.1", "255.255.255.255"} {
		list = append(list, netip.MustParseAddr(text))
	}
	onTCP(t, server, Config{}).env.Announce(list)
	other, unasked := onTCP(t, bystander, Config{}), []*node{onTCP(t, shared, Config{}), onTCP(t, forbidden, Config{})}
	caller := onTCP(t, callerAddr, Config{WatchHost: hostWith(callerAddr, shared), Allow: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/17")}})
	caller.ping(server, 0)
	caller.wantRoutes(map[netip.Addr]string{server: "", bystander: "another node", shared: "this host has", forbidden: "allow-list"})
	if peers := other.States(nil); len(peers) > 0 || other.counter("recv_ping") > 0 {
		t.Errorf("the node at a listed address has got something, and has the peers %+v", peers)
	}
	for _, n := range unasked {
		if n.counter("conn_drop_other_node") > 0 {
			t.Errorf("%v was dialled", n.env.Addr)
		}
	}
	caller.ping(bystander, 0)
	other.awaitCounter("recv_ping", 1)
}

func TestEachRouteIsUnderTLS(t *testing.T) {
	if !hasNetworks(t) {
		return
	}
	first, second, unnamed, plain := onNetwork(0), onNetwork(1), onNetwork(2), onNetwork(3)
	authority := testcert.New(t)
	start := func(link tcp.Config, config Config, named ...netip.Addr) *node {
		settings := authority.Config(named...)
		link.CurrentTLS, link.Plaintext, config.TLS = func() *tls.Config { return settings }, config.Plaintext, true
		return onLinks(t, link, config, unwrapped)
	}
	start(tcp.Config{Addr: netip.IPv6Unspecified()}, Config{Wildcard: true, WatchHost: hostWith(first, second, unnamed, plain)}, first, second, plain)
	caller := start(tcp.Config{Addr: callerAddr, DialOnly: true},
		Config{Client: true, Paths: 2, WatchHost: hostWith(callerAddr), Plaintext: []netip.Prefix{netip.PrefixFrom(plain, 32)}}, callerAddr)
	caller.ping(first, 0)
	caller.wantRoutes(map[netip.Addr]string{first: "", second: "", unnamed: "certificate", plain: "Config.Plaintext"})
	caller.ping(first, 0)
	testnet.WaitFor(t, "the second path to take the second route, under TLS", func() bool {
		paths := caller.States(nil)
		return len(paths) == 2 && paths[1].Routes[1].InUse && paths[1].Link.TLS
	})
}
