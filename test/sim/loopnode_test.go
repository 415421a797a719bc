package sim

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/peer"
	"github.com/gords/gords/internal/core/protocol/gords"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/enginetest"
)

// slowCommand is the longest that a device takes.
const slowCommand = 300 * time.Millisecond

// loopNode puts the engine's parts together for a loop. Peers and all below them are
// real; it stands in for the packages engine and shard, which have goroutines.
type loopNode struct {
	loop     *loop
	network  *network
	config   enginetest.Config
	random   *rand.Rand
	env      path.Env
	counters stats.Counters
	inboxes  inbox.Table

	ports []*loopPort
	peers *peer.Table
	// jobs counts the calls of Env.Go that have not returned.
	jobs    int
	closing bool
	// readSize is how much a path reads at once.
	readSize int
}

func (l *loop) newNode(r *rand.Rand, w *network, config enginetest.Config) node {
	n := &loopNode{loop: l, network: w, config: config, random: rand.New(rand.NewPCG(config.Seed, 0))}
	n.readSize = oneOf(r, 16<<10, len(readBuffer))
	n.env = path.Env{
		Addr: config.Addr, Offer: *cmp.Or(config.Offer, &gords.Offer), PeerTimeout: config.PeerTimeout,
		Inboxes: &n.inboxes, Regions: lease.NewRegions(config.Regions), Counters: &n.counters,
		Log: &stats.Log{Logger: config.Logger.With(zap.Stringer("node", config.Addr)), Counters: &n.counters},
		Now: func() time.Duration { return 1 + l.now() }, Go: n.startJob, NewTask: n.newTask,
	}
	n.inboxes.Changed = l.newTurn(n.env.MapChanged).wake
	peers := peer.Config{Client: config.Client, MaxPeers: 256, MaxHandshakes: 16, Paths: 1, Scheduler: peerScheduler{l}}
	config.SetHost(&peers)
	peers.LinkPort, peers.DefaultLinkPort = wire.DefaultLinkPort, wire.DefaultLinkPort
	if config.RDMA != nil {
		peers.Transports = append(peers.Transports, transport.RDMA(n.openDevice))
	}
	peers.Transports = append(peers.Transports, transport.TCP(config.TCP))
	n.peers = peer.NewTable(peers, &n.env, config.Seed, func() {})
	return n
}

// startJob runs what waits for a device, which now and then takes its time.
func (n *loopNode) startJob(f func()) {
	n.jobs++
	job := func() {
		n.loop.spawn(func() {
			f()
			n.jobs--
		})
	}
	if n.config.RDMA != nil && n.network.slowDevices && n.random.IntN(4) == 0 {
		n.loop.after(oneOf(n.random, time.Millisecond, slowCommand), job)
	} else {
		job()
	}
}

// awaitJobs comes before a call that might wait for one of them, and so stop the loop.
func (n *loopNode) awaitJobs() { n.waitUntil(func() bool { return n.jobs == 0 }) }

func (n *loopNode) waitUntil(condition func() bool) {
	for !condition() {
		n.loop.awaitEnds(n.loop.ended)
	}
}

// loopDevice lets the jobs end before a node changes its registrar, which waits for them.
type loopDevice struct {
	transport.Transport
	node *loopNode
}

func (d loopDevice) Registrar() mr.Registrar {
	d.node.awaitJobs()
	return d.Transport.Registrar()
}

func (n *loopNode) openDevice(h transport.Handler) (transport.Transport, error) {
	device, err := n.config.RDMA(h)
	if err != nil {
		return nil, err
	}
	return loopDevice{device, n}, nil
}

func (n *loopNode) Start() error {
	n.loop.after(n.env.TickPeriod(), n.tick)
	return n.peers.Start()
}

func (n *loopNode) tick() {
	if n.closing {
		return
	}
	n.env.Ticks.Add(1)
	for _, p := range n.ports {
		p.tick()
	}
	n.peers.Tick()
	n.loop.after(n.env.TickPeriod(), n.tick)
}

func (n *loopNode) Regions() *mr.Table { return n.env.Regions.Table }

func (n *loopNode) Reset(addr netip.Addr, tos uint8) error { return n.peers.Reset(addr, tos) }

func (n *loopNode) Close() {
	n.closing = true
	ports := slices.Clone(n.ports)
	for _, p := range ports {
		p.beginClose()
	}
	for _, p := range ports {
		p.release()
	}
	n.peers.Close()
	n.awaitJobs()
}

func (n *loopNode) State(datagrams bool) (s engine.State) {
	list := func(d snapshot.DatagramState) bool {
		if datagrams {
			s.Datagrams = append(s.Datagrams, d)
		}
		return datagrams
	}
	for _, p := range n.ports {
		socket := p.inbox.State(list)
		socket.WriteBuffer, socket.Unacknowledged = int(p.account.Limit.Load()), p.account.Unacknowledged()
		p.loopback.Snapshot(list)
		s.Sockets = append(s.Sockets, socket)
	}
	s.Connections = n.peers.States(list)
	if n.closing { // nobody looks before
		s.Counters = n.counters.Snapshot()
	}
	return s
}

// readBuffer serves all tasks, since only one runs at a time.
var readBuffer = make([]byte, 256<<10)

// task is a [path.Task].
type task struct {
	loop                       *loop
	write, read, poll, delayed *turn
	delaying                   bool
	alarms                     int // counts them, so that an old one does nothing
	watched                    *end
}

func (n *loopNode) newTask(w shard.Worker) path.Task {
	l, buf := n.loop, readBuffer[:n.readSize]
	t := &task{loop: l, write: l.newTurn(w.Write), read: l.newTurn(func() { w.Read(buf, false) })}
	t.poll = l.newTurn(func() {
		if t.watched != nil && t.watched.ready() {
			w.Read(buf, true)
			t.poll.wake()
		}
	})
	t.delayed = l.newTurn(func() {
		t.delaying = false
		w.Delayed()
	})
	return t
}

func (t *task) Schedule() { t.write.wake() }

func (t *task) ScheduleAfter(d time.Duration) {
	t.alarms++
	alarm := t.alarms
	t.loop.after(d, func() {
		if t.alarms == alarm {
			t.Schedule()
		}
	})
}

func (t *task) Delay() {
	if !t.delaying {
		t.delaying = true
		t.loop.after(time.Millisecond, t.delayed.wake)
	}
}

func (t *task) MarkReady() { t.read.wake() }

func (t *task) Watch(link transport.Link, interest transport.Interest) error {
	t.watched = endOf(link)
	t.watched.interest, t.watched.watcher = interest, t.poll.wake
	t.poll.wake()
	return nil
}

func (*task) Waits() uint32 { return 0 }

func (*task) ExpectAnswer(time.Duration) {}

func (t *task) ReadInPassing() { t.MarkReady() }
