package engine

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/transport"
)

// via is a kind of transport.
type via uint8

const (
	viaTCP via = iota
	viaRDMA
	networkKinds
)

func (v via) String() string { return pick(v == viaTCP, "tcp", "rdma") }

var errRDMAOff = errors.New("RDMA is turned off in the node's configuration")

// network is a node's use of one transport. It is that transport's Handler.
type network struct {
	node *Node
	via  via
	open transport.Opener

	transport transport.Transport // nil while there is none
	err       error               // why there is none
	backoff   sequence.Backoff
	lost      chan error
	// ctx ends, and users drains, before the transport is closed.
	ctx    context.Context
	cancel context.CancelFunc
	users  sync.WaitGroup

	// counts has a lock of its own, because links count under Node.mu.
	countMu sync.Mutex
	counts  map[string]uint64
}

// Start opens the node to peers. It is called once, before Close.
func (n *Node) Start() error {
	tcp, rdma := &n.networks[viaTCP], &n.networks[viaRDMA]
	if tcp.open != nil {
		if err := tcp.start(); err != nil {
			return err
		}
	}
	if rdma.open == nil {
		return nil
	}
	if err := rdma.start(); err != nil && tcp.open == nil {
		return fmt.Errorf("RDMA was demanded: %w", err)
	}
	n.tasks.Go(rdma.supervise)
	return nil
}

// start is called without mu.
func (w *network) start() error {
	n := w.node
	n.mu.Lock()
	w.ctx, w.cancel = context.WithCancel(n.ctx)
	w.lost = make(chan error, 1)
	n.mu.Unlock()

	t, err := w.open(w)
	if err == nil && t.Registrar() != nil {
		n.regions.SetRegistrar(t.Registrar())
	}

	n.mu.Lock()
	defer n.unlock()
	if err != nil {
		w.cancel()
		if w.via == viaRDMA && (w.err == nil || w.err.Error() != err.Error()) {
			n.logEvent("RDMA is not available", zap.Error(err))
		}
		w.err = err
		return err
	}
	w.transport, w.err = t, nil
	n.logEvent("listening", zap.Stringer("transport", w.via))
	for _, conns := range n.conns {
		for _, c := range conns {
			c.primary.hurry(w.via)
		}
	}
	return nil
}

// supervise replaces a lost device, and looks for one while there is none. It is
// called without mu, and alone changes w.transport.
func (w *network) supervise() {
	n := w.node
	for {
		if w.transport != nil {
			select {
			case err := <-w.lost:
				w.stop(err)
				w.backoff.Reset()
			case <-n.ctx.Done():
				return
			}
		}
		n.mu.Lock()
		pause := max(w.backoff.Next(n.random), w.backoff.Min/2)
		n.mu.Unlock()
		select {
		case <-time.After(pause):
			_ = w.start() // it keeps the error
		case <-n.ctx.Done():
			return
		}
	}
}

// stop lets go of a device that is gone. It is called without mu.
func (w *network) stop(cause error) {
	n := w.node
	n.mu.Lock()
	t := w.transport
	w.transport, w.err = nil, cause
	w.cancel()
	n.logEvent("RDMA device lost", zap.Error(cause))
	for _, l := range n.links {
		if l.verbs != nil {
			l.drop(cause)
		}
	}
	n.unlock()
	w.users.Wait()
	n.regions.SetRegistrar(nil)
	_ = t.Close() // the device is gone either way
}

// spawn runs f, without mu, as a user of the transport. It reports false if the
// transport is stopping.
func (w *network) spawn(f func()) bool {
	if w.ctx.Err() != nil {
		return false
	}
	w.users.Add(1)
	w.node.tasks.Go(func() {
		defer w.users.Done()
		f()
	})
	return true
}

// Failed implements [transport.Handler].
func (w *network) Failed(peer netip.Addr, err error) {
	n := w.node
	n.mu.Lock()
	defer n.unlock()
	n.logEvent("a link could not be accepted", zap.Stringer("peer", peer), zap.Stringer("transport", w.via), zap.Error(err))
	n.recordConnectError(peer, err)
}

func (n *Node) recordConnectError(peer netip.Addr, err error) {
	for _, c := range n.conns[peer] {
		if c.link == nil {
			c.connectError = err
		}
	}
}

// Lost implements [transport.Handler].
func (w *network) Lost(err error) {
	w.node.mu.Lock()
	defer w.node.mu.Unlock()
	select {
	case w.lost <- err:
	default:
	}
}

// Count implements [transport.Handler].
func (w *network) Count(name string, delta uint64) {
	w.countMu.Lock()
	defer w.countMu.Unlock()
	if w.counts == nil {
		w.counts = map[string]uint64{}
	}
	w.counts[name] += delta
}
