package peer

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/account"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/poll"
	"github.com/gords/gords/internal/core/protocol/gords"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// node is a table with no sockets and no clock. Its traffic is pings.
type node struct {
	*Table
	t       *testing.T
	account account.Account
	stop    func()
}

func newNode(t *testing.T, addr netip.Addr, config Config, newTask func(shard.Worker) path.Task) *node {
	counters, began := new(stats.Counters), time.Now()
	env := &path.Env{
		Addr: addr, Offer: gords.Offer, PeerTimeout: testnet.Patience, Inboxes: new(inbox.Table), Regions: lease.NewRegions(mr.Config{}),
		Counters: counters, Log: &stats.Log{Logger: zap.NewNop(), Counters: counters},
		Now: func() time.Duration { return 1 + time.Since(began) }, Go: func(f func()) { go f() }, NewTask: newTask,
	}
	config.MaxPeers, config.MaxHandshakes, config.Paths = cmp.Or(config.MaxPeers, 1000), 16, cmp.Or(config.Paths, 1)
	config.LinkPort, config.DefaultLinkPort = wire.DefaultLinkPort, wire.DefaultLinkPort
	n := &node{Table: NewTable(config, env, testnet.Seed(t), func() {}), t: t}
	n.account.Counters = counters
	n.account.SetLimit(1 << 20)
	n.stop = sync.OnceFunc(n.Close)
	t.Cleanup(n.stop)
	must(t, n.Start())
	return n
}

// onTCP starts a node that has real links.
func onTCP(t *testing.T, addr netip.Addr, config Config) *node {
	return onLinks(t, tcp.Config{Addr: addr}, config, unwrapped)
}

func unwrapped(h transport.Handler) transport.Handler { return h }

// onLinks lets a test see those that are accepted first.
func onLinks(t *testing.T, links tcp.Config, config Config, wrap func(transport.Handler) transport.Handler) *node {
	shards, err := shard.NewGroup(shard.Config{Spin: -1, NewPoller: func(gated bool) (transport.Poller, error) { return poll.New(gated) }})
	must(t, err)
	t.Cleanup(shards.Close)
	config.Transports = []transport.Kind{transport.TCP(func(h transport.Handler) (transport.Transport, error) {
		return tcp.Listen(links, wrap(h))
	})}
	return newNode(t, links.Addr, config, func(w shard.Worker) path.Task { return shards.NewTask(w) })
}

func (n *node) ping(to netip.Addr, tos uint8) *path.Flow {
	n.t.Helper()
	f := path.NewFlow(&n.account, 4000, address.Socket{IP: to, Port: wire.PingPort}, tos)
	_, err := n.AddFlow(f)
	must(n.t, err)
	must(n.t, f.Send(&endpoint.Outgoing{To: f.To}, sendq.Ticket{}, path.Mode{}))
	return f
}

func (n *node) awaitUp(count int) (up []snapshot.ConnectionState) {
	n.t.Helper()
	testnet.WaitFor(n.t, "the paths to be up", func() bool {
		up = slices.DeleteFunc(n.States(nil), func(c snapshot.ConnectionState) bool { return c.State != "up" })
		return len(up) == count
	})
	return up
}

func (n *node) counter(name string) uint64 { return n.env.Counters.Snapshot()[name] }

func (n *node) awaitCounter(name string, least uint64) {
	n.t.Helper()
	testnet.WaitFor(n.t, name, func() bool { return n.counter(name) >= least })
}

func (n *node) tick(times int) {
	for range times {
		n.env.Ticks.Add(1)
		n.Tick()
	}
}
