package tcp_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/testnet"
)

const makeWire = "ip link add near type veth peer name far\n"

func TestAddressWorksInEveryStateOrNamesIt(t *testing.T) {
	testnet.NeedLinux(t, "the state of an address")
	if !testnet.Isolated(t) {
		return
	}
	testnet.Shell(t, makeWire+`ip link add idle type veth peer name idle-peer
		echo 0 >/proc/sys/net/ipv6/conf/near/router_solicitation_delay
		ip link set near up; ip link set far up; ip link set idle up
		ip address add fd00::1/64 dev idle
		ip address add fd01::1/64 dev near nodad preferred_lft 0
		ip address add 10.9.0.1/24 dev near
		ip address add fd02::1/64 dev far nodad; ip address add fd02::1/64 dev near
		ip link property add dev near altname other; ip address add fe80::1/64 dev near nodad`)
	tentative, deprecated, duplicate := netip.MustParseAddr("fd00::1"), netip.MustParseAddr("fd01::1"), netip.MustParseAddr("fd02::1")
	testnet.WaitFor(t, "the duplicate to be noticed", func() bool { return hostaddr.StateOf(duplicate.WithZone("near")) == hostaddr.Duplicate })
	testnet.Shell(t, "ip address delete fd02::1/64 dev far")
	if ip, _ := hostaddr.Parse("fe80::1%other"); ip.Zone() != "near" {
		t.Errorf("an interface's other name gave %v", ip)
	}
	for text, want := range map[string]string{"fd02::1": "dadfailed", "10.9.0.255": "broadcast", "fe80::1%gone": "no interface"} {
		if _, err := tcp.Listen(tcp.Config{Addr: netip.MustParseAddr(text)}, inbox{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", text, err, want)
		}
	}

	early, _ := listen(t, tentative)
	old, accepted := listen(t, deprecated)
	if _, err := early.Dial(t.Context(), routeTo(deprecated), 0); err == nil || !strings.Contains(err.Error(), "tentative") {
		t.Errorf("a dial from a tentative address gave %v", err)
	}
	testnet.Shell(t, "echo 0 >/proc/sys/net/ipv6/conf/idle/accept_dad; ip link set idle-peer up")
	testnet.WaitFor(t, "the address to be usable", func() bool { return hostaddr.StateOf(tentative) == hostaddr.Usable })
	link, err := early.Dial(t.Context(), routeTo(deprecated), 0)
	must(t, err)
	must(t, errors.Join(link.Close(), (<-accepted.links).Close()))

	testnet.Shell(t, "ip address delete fd01::1/64 dev near")
	if _, err := old.Dial(t.Context(), routeTo(tentative), 0); err == nil || !strings.Contains(err.Error(), "not an address of this host") {
		t.Errorf("a dial from a removed address gave %v", err)
	}
}

type lossWatcher struct {
	inbox
	lost chan error
}

func (w lossWatcher) Lost(err error) { w.lost <- err }

func TestLinkLocalListenerFollowsAnInterfaceThatIsMadeAnew(t *testing.T) {
	if !testnet.Isolated(t) {
		return
	}
	const setUp = makeWire + `ip link set near up; ip link set far up
		ip address add fe80::1/64 dev near nodad; ip address add fe80::2/64 dev near nodad`
	local, peer := netip.MustParseAddr("fe80::1%near"), netip.MustParseAddr("fe80::2%near")
	w := lossWatcher{inbox{links: make(chan transport.Link, 1)}, make(chan error, 1)}
	testnet.Shell(t, setUp)
	first, err := tcp.Listen(tcp.Config{Addr: local}, w)
	must(t, err)
	_, err = net.Interfaces() // package net now remembers the old index
	must(t, err)

	testnet.Shell(t, "ip link delete near\n"+setUp)
	testnet.WaitFor(t, "the transport to be lost", func() bool { return len(w.lost) == 1 })
	must(t, first.Close())
	_, accepted := listen(t, local)
	dialer, _ := listen(t, peer)
	link, err := dialer.Dial(t.Context(), routeTo(local), 0)
	must(t, err)
	far := <-accepted.links
	if link.Peer() != local || far.Peer() != peer {
		t.Errorf("the ends know each other as %v and %v", link.Peer(), far.Peer())
	}
	must(t, errors.Join(link.Close(), far.Close()))
}

func TestLinkAfterAnMTUBlackHoleUsesSmallSegments(t *testing.T) {
	testnet.NeedLinux(t, "finding a black hole")
	if !testnet.Isolated(t, "nft") {
		return
	}
	testnet.Shell(t, `ip link set lo mtu 9000 gso_max_segs 1
		nft 'add table ip switch; add chain ip switch in { type filter hook input priority 0; }
			add rule ip switch in meta length > 1400 drop'`)
	addrs := testnet.Addrs(t, 2)
	dialer, _ := listen(t, addrs[0])
	_, accepted := listen(t, addrs[1])
	data := [][]byte{make([]byte, 8000)}
	dial := func() (near, far transport.Link) {
		near, err := dialer.Dial(t.Context(), routeTo(addrs[1]), 0)
		must(t, err)
		_, err = near.Write(data)
		must(t, err)
		return near, <-accepted.links
	}

	near, far := dial()
	testnet.WaitFor(t, "a wait that times out to blame the MTU", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		err := near.Wait(ctx, false)
		return errors.Is(err, context.DeadlineExceeded) && strings.Contains(err.Error(), "MTU")
	})
	must(t, errors.Join(near.Close(), far.Close()))

	near, far = dial()
	defer near.Close()
	defer far.Close()
	_, err := far.Write(data)
	must(t, err)
	for _, end := range []transport.Link{far, near} {
		got := 0
		testnet.WaitFor(t, "all bytes to arrive", func() bool {
			n, err := end.Read(data)
			must(t, err)
			got += n
			return got == len(data[0])
		})
	}
	if near.State().ReducedMSS == 0 {
		t.Error("the link's state does not show the small segments")
	}
}
