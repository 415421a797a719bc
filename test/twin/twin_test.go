//go:build linux && !gords_portable

package twin

import (
	"flag"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testdaemon"
	"github.com/gords/gords/test/testnet"
)

var stepCount = flag.Int("steps", 1500, "how many calls to play on each kind of socket")

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A kind is one way to come by the socket under test.
type kind struct {
	name     string
	daemon   bool
	reattach bool
	tls      bool
	client   bool
	// The node of a wildcard kind is on all addresses, and so is its socket unless it is narrow.
	wildcard, narrow bool
}

var (
	reference = kind{name: "embedded"}
	twins     = []kind{
		{name: "embedded with TLS", tls: true},
		{name: "attached", daemon: true},
		{name: "attached with TLS", daemon: true, tls: true},
		{name: "client", client: true},
		{name: "client with TLS", client: true, tls: true},
		{name: "reattaching", daemon: true, reattach: true},
	}
	wildcards = []kind{
		{name: "embedded", wildcard: true},
		{name: "attached with TLS", wildcard: true, daemon: true, tls: true},
		{name: "reattaching on one address", wildcard: true, narrow: true, daemon: true, reattach: true},
	}
)

func TestEverySocketActsAsAnEmbeddedOne(t *testing.T) { compare(t, twins) }

func TestWildcardsActAsEmbeddedSockets(t *testing.T) {
	if testnet.Isolated(t) {
		compare(t, wildcards)
	}
}

func compare(t *testing.T, kinds []kind) {
	seed, rdsd := testnet.Seed(t), testdaemon.Build(t)
	var want []string
	t.Run(reference.name, func(t *testing.T) {
		w := reference.open(t, rdsd, seed)
		for range *stepCount {
			want = append(want, w.step())
		}
	})
	if len(want) < *stepCount {
		t.Fatal("there is nothing to compare with")
	}
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			w := k.open(t, rdsd, seed)
			for i := range want {
				if got := w.step(); got != want[i] {
					for _, line := range want[max(0, i-10):i] {
						t.Log("both:", line)
					}
					t.Fatalf("step %d differs\n got: %s\nwant: %s", i, got, want[i])
				}
			}
		})
	}
}

func (k kind) open(t *testing.T, rdsd string, seed uint64) *world {
	ips := testnet.Addrs(t, 2)
	subjectIP, peerIP := ips[seed%2], ips[1-seed%2] // the lower address dials
	w := &world{t: t, random: rand.New(rand.NewPCG(seed, 0)), reattach: k.reattach, names: map[*rds.Socket]rds.Addr{}}
	// Only the network orders a peer's silent operation with the owner's accesses, which the race detector cannot see.
	w.heap, w.peerMemory = testnet.Mapped(t, memorySize, true), testnet.Mapped(t, memorySize, true)

	own, peer := rds.Config{Reattach: k.reattach, AttachOnly: k.daemon}, rds.Config{}
	if k.client {
		subjectIP = netip.MustParseAddr("127.0.0.1") // which the routes choose
	}
	var flags []string
	if k.tls {
		authority := testcert.New(t)
		peer.TLS = authority.Config(peerIP)
		if k.daemon {
			certificate, key, root := authority.Files(subjectIP)
			flags = []string{"--tls-cert", certificate, "--tls-key", key, "--tls-ca", root}
		} else {
			own.TLS = authority.Config(subjectIP)
		}
	}
	node := address.Node{IP: subjectIP}
	if k.wildcard { // each on a link port of its own
		node = address.Node{IP: netip.IPv6Unspecified(), ID: address.ID(20001 + slices.Index(wildcards, k))}
	}
	if k.client {
		node.IP = netip.IPv6Unspecified()
	}
	if k.daemon {
		w.daemon = testdaemon.StartAt(t, rdsd, node, flags...)
	}
	if k.narrow {
		node.IP = subjectIP
	}
	var err error
	w.peerNode, err = rds.NewNode(peerIP.String(), &peer)
	w.must(err)
	t.Cleanup(func() { w.must(w.peerNode.Close()) })

	w.allocated, err = rds.Alloc(memorySize)
	w.must(err)
	clear(w.allocated)
	t.Cleanup(func() { w.must(rds.Free(w.allocated)) })

	w.subject, w.neighbour = w.listen(&own, node), w.listen(&own, node)
	w.peer = w.listen(nil, address.Node{IP: peerIP})
	w.peerCookie, err = w.peer.Register(rds.Region{Data: w.peerMemory, Access: rds.RemoteRead | rds.RemoteWrite | rds.RemoteAtomic})
	w.must(err)
	if k.wildcard && !k.narrow {
		w.askWildcard(subjectIP)
	}
	name := w.greet()
	if k.client {
		w.names[w.subject] = name
	}
	return w
}

func (w *world) listen(config *rds.Config, node address.Node) *rds.Socket {
	s, err := config.Listen(node.Socket(0).String())
	w.must(err)
	w.t.Cleanup(func() { w.must(s.Close()) })
	return s
}
