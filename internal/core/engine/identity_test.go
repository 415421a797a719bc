package engine_test

import (
	"context"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// undialling is a transport whose dials a firewall rejects.
type undialling struct{ transport.Transport }

func (undialling) Dial(context.Context, transport.Route, uint8) (transport.Link, error) {
	return nil, syscall.EHOSTUNREACH
}

// translating is a handler that sees all links come from one address.
type translating struct {
	transport.Handler
	public netip.Addr
}

func (h translating) Accept(link transport.Link) { h.Handler.Accept(renamedLink{link, h.public}) }

// startUndialling starts a node that cannot dial, and takes all its peers for public.
func startUndialling(t *testing.T, config enginetest.Config, public netip.Addr) *socket {
	config.TCP = func(h transport.Handler) (transport.Transport, error) {
		inner, err := tcp.Listen(tcp.Config{Addr: config.Addr}, translating{h, public})
		return undialling{inner}, err
	}
	return startSocket(t, config)
}

func TestANodeThatCannotBeDialledReachesALowerOne(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 2)
	server, client := startUndialling(t, enginetest.Config{Addr: addrs[0]}, addrs[1]), startSocket(t, enginetest.Config{Addr: addrs[1]})
	greet(client, server)
	must(t, server.host.Reset(client.host.addr, 0))
	greet(server, client) // the client restores the link by itself
}

// withoutTokens is the offer of a node that is known by its address alone.
var withoutTokens = &ext.Offer{Version: 0x0301, Revision: 2, Features: ext.FeatureReliable | ext.FeatureRDMA}

func TestASecondOlderNodeBehindOneAddressIsRefused(t *testing.T) {
	t.Parallel()
	for _, private := range []string{"differ", "are the same"} {
		t.Run("their own addresses "+private, func(t *testing.T) {
			t.Parallel()
			addrs := testnet.Addrs(t, 4)
			public, own := address.Socket{IP: addrs[2], Port: 4000}, addrs[1]
			if private == "are the same" {
				own = addrs[0]
			}
			server, first := startUndialling(t, enginetest.Config{Addr: addrs[3]}, public.IP), startSocket(t, enginetest.Config{Addr: addrs[0], Offer: withoutTokens})
			second := startSocket(t, enginetest.Config{Addr: own, Offer: withoutTokens, TCP: func(h transport.Handler) (transport.Transport, error) {
				return tcp.Listen(tcp.Config{Addr: addrs[1]}, h)
			}})
			first.send(server.Addr(), []byte("first"))
			server.expect(public, []byte("first"))
			second.set(endpoint.Linger, 0)
			second.send(server.Addr(), []byte("second"))
			testnet.WaitFor(t, "the second node to learn why", func() bool {
				return strings.Contains(second.host.connection(server.host.addr).ConnectError, "NAT")
			})
			server.send(public, []byte("reply"))
			first.expect(server.Addr(), []byte("reply"))
			second.expectNothing()
			server.expectNothing()
			if refusals := server.host.State(false).Refusals; len(refusals) != 1 || !strings.Contains(refusals[0].Reason, "NAT") {
				t.Errorf("the server's refusals are %+v", refusals)
			}
		})
	}
}

func TestTheNextOlderNodeBehindAnAddressGetsNothingOfTheLastOnes(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 4)
	public := address.Socket{IP: addrs[2], Port: 4000}
	server := startUndialling(t, enginetest.Config{Addr: addrs[3], PeerTimeout: time.Hour}, public.IP)
	first := startSocket(t, enginetest.Config{Addr: addrs[0], Offer: withoutTokens})
	second := startSocket(t, enginetest.Config{Addr: addrs[1], Offer: withoutTokens})
	first.send(server.Addr(), nil)
	server.expect(public, nil)
	first.host.stop()
	testnet.WaitFor(t, "the link to end", func() bool { return server.host.connection(public.IP).PeerDown })
	server.send(public, []byte("for the first"))
	second.send(server.Addr(), nil)
	server.host.awaitCounter("conn_drop_shared_address", 1)
	for range 11 {
		server.host.Tick()
	}
	server.expect(public, nil)
	server.flush(endpoint.Failure{To: public, Status: endpoint.PeerRestarted, Count: 1})
	second.expectNothing()
}

func TestAClientIsToldOfAPeerThatTakesNone(t *testing.T) {
	t.Parallel()
	for name, offer := range map[string]*ext.Offer{"an older node": withoutTokens, "Linux's protocol alone": {}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			addrs := testnet.Addrs(t, 2)
			server, owner := startSocket(t, enginetest.Config{Addr: addrs[0], Offer: offer}), startSocket(t, enginetest.Config{Addr: addrs[1]})
			greet(owner, server)
			client := startSocket(t, enginetest.Config{Addr: addrs[1], Client: true, TCP: func(h transport.Handler) (transport.Transport, error) {
				return tcp.Listen(tcp.Config{Addr: addrs[1], DialOnly: true}, h)
			}})
			client.send(server.Addr(), nil)
			client.flush(endpoint.Failure{To: server.Addr(), Status: endpoint.NoClients, Count: 1})
			server.expectNothing()
			server.host.wantCounter("conn_reset", 0) // of the node that has the client's address
		})
	}
}
