//go:build linux && !gords_portable

package ibtest

import (
	"bytes"
	"crypto/tls"
	"net/netip"
	"strings"
	"testing"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func only(n *node) []netip.Prefix { return []netip.Prefix{netip.PrefixFrom(n.config.Addr, 32)} }

func (n *node) turnOnTLS(ca *testcert.Authority, plaintext []netip.Prefix) {
	n.config.TLS, n.config.Plaintext = true, plaintext
	n.config.TCP = func(h transport.Handler) (transport.Transport, error) {
		secure := ca.Config(n.config.Addr)
		return tcp.Listen(tcp.Config{Addr: n.config.Addr, CurrentTLS: func() *tls.Config { return secure }, Plaintext: plaintext}, h)
	}
}

// A device lets every connected peer use a key, so an unwelcome one must get no queue pair.
func TestUnwelcomePeerGetsNoQueuePairAndBothSidesSeeWhy(t *testing.T) {
	for name, c := range map[string]struct {
		restrict     func(owner, friend *node)
		counter, why string
	}{
		"allow-list": {func(owner, friend *node) { owner.config.Allow = only(friend) }, "conn_drop_not_allowed", "not in the allow-list"},
		"TLS":        {func(owner, friend *node) { owner.turnOnTLS(testcert.New(t), only(friend)) }, "conn_drop_untrusted", "not in Config.Plaintext"},
	} {
		t.Run(name, func(t *testing.T) {
			nodes := plan(t, 4)
			owner, friend, visitors := nodes[1], nodes[2], []*node{nodes[0], nodes[3]}
			c.restrict(owner, friend)
			start(owner)
			startWithoutTCP(append(visitors, friend)...)
			target, block := owner.bind(), filled(1)
			cookie, err := target.Register(block, mr.RemoteWrite, false)
			must(t, err)
			write := func(from *node) {
				m := datagram(target, nil)
				m.Transfer = &endpoint.Transfer{Op: mr.RemoteWrite, Cookie: cookie, Local: [][]byte{filled(2)}}
				must(t, from.bind().Send(from.ctx, m))
			}

			for _, visitor := range visitors {
				write(visitor)
				testnet.WaitFor(t, "the refusal", func() bool { return visitor.counter("conn_refused_by_peer") > 0 })
				wantText(t, visitor.connection(owner).ConnectError, c.why)
			}
			state := owner.State(false)
			if len(state.Refusals) != 2 || !strings.Contains(state.Refusals[0].Reason, c.why) || state.Counters[c.counter] < 2 {
				t.Errorf("the owner does not show both refusals: %+v", state)
			}
			if len(state.Connections) != 0 || state.Counters["recv_queued"] != 0 || !bytes.Equal(block, filled(1)) {
				t.Errorf("a visitor got in: %+v", state)
			}

			write(friend)
			_, err = target.Recv(owner.ctx, endpoint.Payload{}, 0)
			if must(t, err); !bytes.Equal(block, filled(2)) {
				t.Error("the same write from a welcome peer did not land")
			}
		})
	}
}

func TestWithTLSOnlyListedPeersUseRDMA(t *testing.T) {
	nodes, ca := plan(t, 3), testcert.New(t)
	hub, listed, other := nodes[0], nodes[1], nodes[2]
	hub.turnOnTLS(ca, only(listed))
	listed.turnOnTLS(ca, only(hub))
	other.turnOnTLS(ca, only(hub))
	start(nodes...)
	advance(startFlow(hub, listed, 10_000), startFlow(hub, other, 10_000), startFlow(other, hub, 10_000))
	hub.awaitLink(listed, "rdma")
	hub.awaitLink(other, "tcp")
	if !hub.connection(other).Link.TLS {
		t.Error("the link to the peer that is not listed has no TLS")
	}
	wantText(t, hub.connection(other).TransportReason, "TLS is on", "Config.Plaintext")
	testnet.WaitFor(t, "the other end to learn why", func() bool { return strings.Contains(other.connection(hub).TransportReason, "TLS is on") })
}
