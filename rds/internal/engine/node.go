// Package engine is the RDS stack of one address: its ports, its connections to
// peers, and the links that carry them.
//
// # Locking
//
// One mutex, Node.mu, guards all state of a node, and every unexported function
// is called with it unless it says otherwise. It is released for system calls on
// links and for large copies; a function that may do so says that it "unlocks".
// Each link has two more mutexes, taken after Node.mu, that are held during a
// read and a write. Whoever must take memory away from a link waits on them,
// which is brief because no call on a link blocks.
//
// # Who does the work
//
// No goroutine belongs to a link. A sender writes its own frame, and a blocked
// call reads the node's links until it has what it came for. The node's own
// goroutines do what is left: the flusher (flush.go) writes bursts and leftovers,
// and the reader (reader.go) reads when a timer finds that no call does.
package engine

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/poll"
	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/transport"
)

// Node is the stack of one address. It is safe for concurrent use.
type Node struct {
	config  Config
	poller  transport.Poller
	regions *mr.Table
	born    time.Time
	// ctx ends when the node starts to close.
	ctx    context.Context
	cancel context.CancelFunc
	// tasks counts goroutines and timer calls. Add to it only before closed is set.
	tasks sync.WaitGroup

	mu     sync.Mutex
	random *rand.Rand
	// closing means that no port or link is added any more, and closed that
	// all are gone.
	closing, closed bool
	counters        counters
	log             logger

	ports    map[uint16]*Port
	lastPort *Port // the last one looked up
	proxies  []*Proxy
	// congestion is this node's map, and mapVersion counts its changes.
	congestion cong.Map
	mapVersion uint64
	stalled    cong.Waiters[*flow] // flows to this node's own ports

	conns     map[netip.Addr][]*conn
	connCount int
	links     map[int32]*link
	lastID    int32
	lending   []*link // links that may be using regions
	shelves   int     // links that have one
	unlinked  waitQueue

	networks   [networkKinds]network
	handshakes []*handshake
	refusals   []Refusal // oldest first

	budget budget

	reading
	flushing
	upkeep
	spareWaiters []*waiter
	spareNotes   []*note
	replyPorts   uint8 // counts through the ports of confirmation pings
}

// New returns a node that has no contact with peers until Start.
func New(config Config) (*Node, error) {
	if err := checkAddr(config.Addr); err != nil {
		return nil, err
	}
	config.setDefaults()
	spins := newSpinBudget(config.Spin, runtime.NumCPU(), runtime.GOMAXPROCS(0))
	poller := config.Poller
	if poller == nil {
		var err error
		if poller, err = poll.New(spins.limit > 0 || config.BusyPoll); err != nil {
			return nil, err
		}
	}
	n := &Node{
		config: config, poller: poller, regions: mr.NewTable(config.Regions), born: time.Now(),
		random: rand.New(rand.NewPCG(config.Seed, config.Seed)),
		log:    logger{Logger: config.Logger.With(zap.Stringer("node", config.Addr))},
		ports:  map[uint16]*Port{}, conns: map[netip.Addr][]*conn{}, links: map[int32]*link{},
	}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.networks[viaTCP] = network{node: n, via: viaTCP, open: config.TCP}
	n.networks[viaRDMA] = network{
		node: n, via: viaRDMA, open: config.RDMA, err: errRDMAOff,
		backoff: sequence.Backoff{Min: 500 * time.Millisecond, Max: 10 * time.Second},
	}
	if config.TLS && len(config.Plaintext) == 0 {
		n.networks[viaRDMA].open, n.networks[viaRDMA].err = nil, errOnlyTLS
	}
	n.initReading(spins)
	n.flusherKick = make(chan struct{}, 1)
	n.tasks.Go(n.runReader)
	n.tasks.Go(n.runFlusher)
	n.tasks.Go(n.runStandby)
	return n, nil
}

// checkAddr returns an error unless ip can be that of a node. It needs no lock.
func checkAddr(ip netip.Addr) error {
	switch {
	case !ip.IsValid():
		return endpoint.Errorf(syscall.EINVAL, "no IP address given")
	case ip.IsUnspecified():
		return endpoint.Errorf(syscall.EINVAL,
			"%v is a wildcard, and RDS knows a node by one address; name it, such as 127.0.0.1", ip)
	case ip.IsMulticast() || ip == netip.AddrFrom4([4]byte{255, 255, 255, 255}):
		return endpoint.Errorf(syscall.EINVAL, "%v is not one host, and RDS has no multicast; name a unicast address", ip)
	case ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "":
		return endpoint.Errorf(syscall.EINVAL, "%v is link-local and needs its interface; write it like %[1]v%%eth0", ip)
	}
	return nil
}

// Regions returns the node's regions, for snapshots.
func (n *Node) Regions() *mr.Table { return n.regions }

// unlock releases mu, and first sees to it that someone will write what is due.
func (n *Node) unlock() {
	if n.dirty.Len() > 0 && !n.flusherAwake {
		n.flusherAwake = true
		kick(n.flusherKick)
	}
	n.mu.Unlock()
}

// kick leaves a token in a channel of capacity one. It needs no lock.
func kick(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// now is a monotonic clock. It needs no lock.
func (n *Node) now() time.Duration { return time.Since(n.born) }

// after calls f, with mu, after d, unless the node has closed by then.
func (n *Node) after(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() {
		n.mu.Lock()
		if n.closed {
			n.mu.Unlock()
			return
		}
		n.tasks.Add(1)
		defer n.tasks.Done()
		defer n.unlock()
		f()
	})
}

// Reset drops the links to peer for one type of service.
func (n *Node) Reset(peer netip.Addr, tos uint8) error {
	n.mu.Lock()
	defer n.unlock()
	if n.closing {
		return net.ErrClosed
	}
	err := endpoint.Errorf(syscall.ENOTCONN, "no link to %v with TOS %d is up; rds-info -n lists those that are", peer, tos)
	for _, c := range n.conns[peer] {
		if c.tos == tos && c.link != nil {
			c.link.drop(errReset)
			err = nil
		}
	}
	return err
}

// ClosePorts closes all ports, which linger together, and returns their failures.
func (n *Node) ClosePorts() []endpoint.Failure {
	n.mu.Lock()
	defer n.unlock()
	var closing []*Port
	for _, p := range n.ports {
		if !p.closing {
			p.beginClose()
			closing = append(closing, p)
		}
	}
	var failures []endpoint.Failure
	for _, p := range closing {
		failures = append(failures, p.finishClose(context.Background())...)
	}
	return failures
}

// farewell bounds the wait for peers to take our last acknowledgements.
const farewell = time.Second

// Close stops the node without lingering, and returns when all its goroutines
// and descriptors are gone. It is called once.
func (n *Node) Close() {
	n.mu.Lock()
	n.closing = true
	n.cancel()
	for _, p := range n.ports {
		p.beginClose()
		p.release()
	}
	n.endLinks()
	n.closed = true
	n.stopTimers()
	n.poller.Interrupt()
	kick(n.readerKick)
	kick(n.flusherKick)
	// Calls that Close has just ended may still be on their way out of the poller.
	for n.polling || n.seat != nil && n.seat != &n.reader {
		n.mu.Unlock()
		runtime.Gosched()
		n.mu.Lock()
	}
	n.mu.Unlock()

	n.tasks.Wait()
	n.regions.SetRegistrar(nil)
	for kind := range n.networks {
		if t := n.networks[kind].transport; t != nil {
			_ = t.Close() // nothing could be done about it
		}
	}
	n.poller.Close()
}

// endLinks sends the last acknowledgements and closes all links. It unlocks.
func (n *Node) endLinks() {
	for _, l := range n.links {
		l.ending, l.ackNow = true, true
		l.setPaused(false)
		l.conn.schedule()
	}
	ctx, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	for len(n.links) > 0 && ctx.Err() == nil {
		n.wait(ctx, &n.unlinked, nil)
	}
	n.unlinked.unwatch()
	for _, l := range n.links {
		l.drop(net.ErrClosed)
	}
}

func (n *Node) offer(tos uint8) ext.Offer {
	offer := *n.config.Offer
	offer.TOS = tos
	return offer
}
