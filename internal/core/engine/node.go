// Package engine is the RDS stack of one node. It puts the parts below it
// together: a [Node] has the tables of sockets and peers, and a [Port] turns a
// program's calls into those of its account, its inbox and its flows.
// docs/architecture.md has the parts, and the order of their locks.
package engine

import (
	"context"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/peer"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/mr"
)

const (
	firstPort = 2
	// Free ports are picked from firstEphemeral up to those of confirmation pings.
	firstEphemeral = 32768
)

// Node is the stack of one address, or of all. It is safe for concurrent use.
type Node struct {
	config   Config
	id       address.ID // as its own sockets write it
	env      path.Env
	counters stats.Counters
	inboxes  inbox.Table
	shards   *shard.Group
	peers    *peer.Table
	clock    clock
	tasks    tasks

	// mu guards the table of ports. No datagram takes it.
	mu      sync.Mutex
	closing bool
	random  *rand.Rand
	ports   map[uint16]*Port
	// orphans still send for owners who have gone, and have given up their numbers.
	orphans []*Port
}

// New returns a node that has no contact with peers until Start.
func New(config Config, platform Platform) (*Node, error) {
	if err := checkAddr(config.Addr); err != nil && !config.Addr.IsUnspecified() {
		return nil, err
	}
	config.complete()
	shards, err := shard.NewGroup(shard.Config{Spin: config.Spin, BusyPoll: config.BusyPoll, NewPoller: platform.NewPoller})
	if err != nil {
		return nil, err
	}
	n := &Node{config: config, shards: shards, random: rand.New(rand.NewPCG(platform.Seed, 1)), ports: map[uint16]*Port{}}
	if config.Peers.Client { // its address is that of another node, or of none
		n.id = address.Drawn(n.random.Uint64())
	} else if config.Peers.LinkPort != config.Peers.DefaultLinkPort {
		n.id = address.ID(config.Peers.LinkPort)
	}
	n.env = path.Env{
		Addr: config.Addr, Offer: platform.Offer, PeerTimeout: config.PeerTimeout, BurstGap: config.BurstGap,
		Inboxes: &n.inboxes, Regions: lease.NewRegions(config.Regions), Counters: &n.counters,
		Log: &stats.Log{Logger: config.Logger.With(zap.Stringer("node", config.Addr)), Counters: &n.counters},
		Now: shards.Now, Go: n.tasks.run, NewTask: func(w shard.Worker) path.Task { return shards.NewTask(w) },
	}
	n.Regions().Trust(config.Addr)
	n.inboxes.Changed = shards.NewTask(shard.Job(n.env.MapChanged)).Schedule
	n.peers = peer.NewTable(config.Peers, &n.env, platform.Seed, n.clock.keepRunning)
	n.clock.init(n.env.TickPeriod(), n.tick)
	return n, nil
}

// Start opens the node to peers. It is called once, before Close.
func (n *Node) Start() error { return n.peers.Start() }

// ID returns the one in the addresses of the node's ports.
func (n *Node) ID() address.ID { return n.id }

// Regions returns the node's regions, for snapshots.
func (n *Node) Regions() *mr.Table { return n.env.Regions.Table }

// Reset drops the links to peer for one type of service.
func (n *Node) Reset(peer netip.Addr, tos uint8) error { return n.peers.Reset(peer, tos) }

// Bind opens a port. Zero picks a free one.
func (n *Node) Bind(number uint16) (*Port, error) { return n.BindAt(n.config.Addr, number, false) }

// BindAt is Bind for a port that may have only one of a wildcard's addresses. Its number
// is taken on all, since a node has one congestion map. With refuseIDs, it takes
// datagrams only from sources that have no ID.
func (n *Node) BindAt(local netip.Addr, number uint16, refuseIDs bool) (*Port, error) {
	if err := n.checkLocal(local); err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case n.closing:
		return nil, net.ErrClosed
	case number == wire.ProbePort:
		return nil, syserr.Errorf(syscall.EINVAL, "port 1 belongs to the protocol; choose one from 2 up, or 0 for a free one")
	case number == 0:
		number = n.freePort()
		if number == 0 {
			return nil, syserr.Errorf(syscall.EADDRINUSE, "all ports are bound; close some sockets")
		}
	case n.ports[number] != nil:
		return nil, syserr.Errorf(syscall.EADDRINUSE,
			"port %d is bound by a socket of process %d; choose another, or 0 for a free one", number, n.ports[number].pid.Load())
	}
	p := newPort(n, local, number)
	p.inbox.RefuseIDs(refuseIDs)
	n.ports[number] = p
	n.inboxes.Set(number, p.inbox)
	return p, nil
}

func (n *Node) freePort() uint16 {
	const span = wire.FirstReplyPort - firstPort
	start := firstEphemeral - firstPort + n.random.IntN(wire.FirstReplyPort-firstEphemeral)
	for i := range span {
		if number := uint16(firstPort + (start+i)%span); n.ports[number] == nil {
			return number
		}
	}
	return 0
}

// unbind frees the number of p. Unless p stays on as an orphan, the node forgets it.
func (n *Node) unbind(p *Port, orphan bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ports[p.number] == p {
		delete(n.ports, p.number)
		n.inboxes.Set(p.number, nil)
	} else {
		n.orphans = slices.DeleteFunc(n.orphans, func(o *Port) bool { return o == p })
	}
	if orphan {
		n.orphans = append(n.orphans, p)
	}
}

// allPorts returns them in order.
func (n *Node) allPorts() []*Port {
	n.mu.Lock()
	ports := slices.Collect(maps.Values(n.ports))
	n.mu.Unlock()
	slices.SortFunc(ports, byNumber)
	return ports
}

func byNumber(a, b *Port) int { return int(a.number) - int(b.number) }

// tick reports whether there is anything for the next one to look after.
func (n *Node) tick() (busy bool) {
	n.env.Ticks.Add(1)
	n.mu.Lock()
	ports := slices.AppendSeq(slices.Clone(n.orphans), maps.Values(n.ports))
	n.mu.Unlock()
	slices.SortStableFunc(ports, byNumber)
	for _, p := range ports {
		busy = p.tick() || busy
	}
	n.counters.Add(stats.ShardStarted, n.shards.Gather())
	return n.peers.Tick() || busy
}

// ClosePorts closes all ports, which linger together, and returns their failures.
func (n *Node) ClosePorts() (failures []endpoint.Failure) {
	var closing []*Port
	for _, p := range n.allPorts() {
		wasOpen := p.beginClose()
		if wasOpen {
			closing = append(closing, p)
		}
	}
	for _, p := range closing {
		failures = append(failures, p.finishClose(context.Background())...)
	}
	return failures
}

// Close stops the node without lingering, and returns when all its goroutines
// and descriptors are gone. It is called once.
func (n *Node) Close() {
	n.mu.Lock()
	n.closing = true
	n.mu.Unlock()
	for _, p := range n.allPorts() {
		p.beginClose()
		p.release()
	}
	n.clock.stop()
	n.peers.Close()
	n.tasks.wait()
	n.shards.Close()
}
