// Package peer knows who a node's peers are, which of them are up, and how to get
// a link for each of their paths. It is not on a datagram's way.
//
// As in Linux, a connection is a peer and a type of service. It has a slot for each of
// its paths' numbers, and a slot has a dialer for each transport. Whatever depends on
// the peer's software is asked of its [protocol.Peering].
//
// A peer's lock comes before those of its paths. Paths only say that something has
// changed; [Peer.review] then looks at them all, and does what their state calls for.
package peer

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/syserr"
)

// farewell bounds the wait for peers to take our last acknowledgements.
const farewell = time.Second

// Config holds the settings that concern peers. The public Config documents those it shares.
type Config struct {
	// Transports lists them, best first.
	Transports []transport.Kind
	// LinkPort is where this node takes links, and DefaultLinkPort where a peer with
	// no ID does.
	LinkPort, DefaultLinkPort uint16
	// Wildcard says that the node takes links on all addresses of its host, and Client
	// that it takes none.
	Wildcard, Client bool
	// Source, if it is set, stands in for the host's routes in choosing a wildcard's address.
	Source func(to netip.Addr) (netip.Addr, error)

	Allow []netip.Prefix
	// TLS says that the transports that encrypt demand it of all peers outside
	// Plaintext, so that those must be kept off the others.
	TLS       bool
	Plaintext []netip.Prefix

	MaxPeers, MaxHandshakes, Paths int
	// Scheduler is Go's if it is nil.
	Scheduler Scheduler
	// Without WatchHost, the node has and takes no further routes.
	WatchHost HostWatcher
}

// Table is a node's peers and transports. It is safe for concurrent use.
type Table struct {
	config    Config
	env       *path.Env
	networks  []*network
	scheduler Scheduler
	// needTicks is called when there is a peer for Tick to look after.
	needTicks func()
	// ctx ends when the node starts to close.
	ctx         context.Context
	cancel      context.CancelFunc
	supervisors group
	// connections counts those that MaxPeers limits.
	connections atomic.Int32
	// Peers that were up lately have a queue to themselves.
	redialRecent, redialOthers *redialQueue
	host                       host
	pulses                     pulses

	mu         sync.Mutex // a leaf
	random     *rand.Rand
	peers      map[address.Node]*Peer
	list       []*Peer              // the same, in an order that does not depend on chance
	aliased    map[ends]*Peer       // those that are in peers under an alias
	proven     map[credential]*Peer // those that have tokens
	heldBy     map[netip.Prefix]int // the connections in each host's share
	handshakes []*handshake
	refusals   []snapshot.Refusal // oldest first
}

// NewTable returns one that has no contact with peers until Start.
func NewTable(config Config, env *path.Env, seed uint64, needTicks func()) *Table {
	t := &Table{config: config, env: env, needTicks: needTicks, random: rand.New(rand.NewPCG(seed, 0)), peers: map[address.Node]*Peer{}}
	t.aliased = map[ends]*Peer{}
	t.proven, t.heldBy = map[credential]*Peer{}, map[netip.Prefix]int{}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	for rank, kind := range config.Transports {
		t.networks = append(t.networks, &network{Kind: kind, table: t, rank: rank})
	}
	t.host.table, t.pulses.table = t, t
	t.scheduler = config.Scheduler
	if t.scheduler == nil {
		t.scheduler = native{env.Go}
	}
	t.redialRecent, t.redialOthers = newRedialQueue(t.ctx, t.scheduler), newRedialQueue(t.ctx, t.scheduler)
	return t
}

// Start opens the transports, the least first, since that is the one that must work.
func (t *Table) Start() error {
	if t.config.Wildcard {
		_ = t.host.watch() // it has been logged, and the node works without
	}
	for _, w := range slices.Backward(t.networks) {
		if !w.Encrypts && t.config.TLS && len(t.config.Plaintext) == 0 {
			w.setError(errOnlyTLS)
			continue
		}
		err := w.start()
		switch {
		case err != nil && !w.Optional:
			return err
		case err != nil && len(t.networks) == 1:
			return fmt.Errorf("%s was demanded: %w", w.title(), err)
		}
		t.supervisors.run(t.scheduler, w.supervise)
	}
	return nil
}

// streamRank returns that of the transport that has streams, or -1.
func (t *Table) streamRank() int {
	return slices.IndexFunc(t.networks, func(w *network) bool { return w.Streams })
}

func (t *Table) all() []*Peer {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.list)
}

func (t *Table) remove(p *Peer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.peers, p.key())
	if e := (ends{p.local, p.name}); t.aliased[e] == p {
		delete(t.aliased, e)
	}
	t.setCredential(p, credential{})
	last := len(t.list) - 1
	t.list[last].position = p.position
	t.list[p.position] = t.list[last]
	t.list = slices.Delete(t.list, last, last+1)
}

// each calls f for every peer, with its lock.
func (t *Table) each(f func(*Peer)) {
	for _, p := range t.all() {
		p.locked(f)
	}
}

// ifKnown does the same for one peer, if there is such a one.
func (t *Table) ifKnown(e ends, f func(*Peer)) {
	t.mu.Lock()
	p := t.known(e)
	t.mu.Unlock()
	if p != nil {
		p.locked(f)
	}
}

// with creates the peer if need be. The ends of a wildcard have a local address.
func (t *Table) with(e ends, f func(*Peer)) {
	t.visit(func() *Peer {
		p, _ := t.named(e) // that needs no route
		return p
	}, f)
}

// visit calls f, with its lock, for the peer that find returns under the table's, and
// reports whether there was one. A peer that is new is kept only if f gives it a slot.
func (t *Table) visit(find func() *Peer, f func(*Peer)) bool {
	for called := false; !called; {
		t.mu.Lock()
		p := find()
		t.mu.Unlock()
		if p == nil {
			return false
		}
		called = p.locked(func(p *Peer) {
			f(p)
			if len(p.slots) == 0 && !p.forgotten {
				p.forget()
			}
		})
	}
	t.needTicks()
	return true
}

// setCredential is called with the table's lock.
func (t *Table) setCredential(p *Peer, c credential) {
	if t.proven[p.remote] == p {
		delete(t.proven, p.remote)
	}
	p.remote = c
	if c != (credential{}) {
		t.proven[c] = p
	}
}

// AddFlow gives a new flow its path, and returns the presence of its peer.
func (t *Table) AddFlow(f *path.Flow) (news *presence.Presence, err error) {
	e := ends{f.Local, f.To.Node()}
	find := func() (p *Peer) {
		if e.name.ID.IsDrawn() { // only a link of the peer's can make one
			return t.known(e)
		}
		p, err = t.named(e)
		return p
	}
	found := t.visit(find, func(p *Peer) { news, err = &p.presence, p.addFlow(f) })
	if !found && err == nil {
		news = t.addFlowToDeparted(f)
	}
	return news, err
}

// Reset drops the links to the peers at an address, for one type of service.
func (t *Table) Reset(addr netip.Addr, tos uint8) error {
	if t.ctx.Err() != nil {
		return net.ErrClosed
	}
	err := syserr.Errorf(syscall.ENOTCONN, "no link to %v with TOS %d is up; rds-info -n lists those that are", addr, tos)
	t.each(func(p *Peer) {
		for m := range p.members() {
			if p.addr != addr || m.TOS != tos {
				continue
			}
			dropped := m.Drop(path.ErrReset)
			if dropped {
				err = nil
			}
		}
	})
	return err
}

// Tick is called for each period of the slow clock, and reports whether there are peers.
func (t *Table) Tick() (busy bool) {
	t.each(func(p *Peer) { busy = p.tick() || busy })
	return busy
}

// crowded reports whether the table is nearly full.
func (t *Table) crowded() bool {
	return int(t.connections.Load()) >= t.config.MaxPeers-t.config.MaxPeers/8
}

// Close sends the last acknowledgements, and returns when links and transports are gone.
func (t *Table) Close() {
	t.cancel()
	t.host.close()
	t.supervisors.wait(t.scheduler)
	t.each((*Peer).stop)
	stopTimer := t.scheduler.After(farewell, func() {
		t.each(func(p *Peer) { p.dropLinks(anyTransport, net.ErrClosed) })
	})
	defer stopTimer()
	for _, w := range t.networks {
		w.close(w.take(net.ErrClosed))
	}
}
