package peer

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/transport"
)

// network is a node's use of one transport. It is that transport's Handler.
type network struct {
	transport.Kind
	table *Table
	rank  int
	// users counts handshakes and links, which end before the transport is closed.
	users group

	mu        sync.Mutex          // a leaf
	transport transport.Transport // nil while there is none
	err       error               // why there is none
	ctx       context.Context     // of the users
	cancel    context.CancelFunc
	// working ends, with the cause, when the transport is lost or the node closes.
	working context.Context
	lose    context.CancelCauseFunc
}

func (w *network) title() string { return strings.ToUpper(w.Name) }

func (w *network) state() (transport.Transport, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.transport, w.err
}

func (w *network) setError(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.err = err
}

// serves reports whether a link to the peer could be opened now.
func (w *network) serves(peer netip.Addr) bool {
	t, _ := w.state()
	return t != nil && w.table.ctx.Err() == nil && (w.Encrypts || !w.table.config.demandsTLS(peer))
}

func (w *network) start() error {
	env := w.table.env
	w.mu.Lock()
	w.ctx, w.cancel = context.WithCancel(w.table.ctx)
	w.working, w.lose = context.WithCancelCause(w.ctx)
	w.mu.Unlock()
	t, err := w.Open(w)
	if err != nil {
		if _, before := w.state(); w.Optional && (before == nil || before.Error() != err.Error()) {
			env.Log.Info(w.title()+" is not available", zap.Error(err))
		}
		_ = w.take(err) // there is none
		return err
	}
	if device := t.Registrar(); device != nil {
		env.Regions.Table.SetRegistrar(device)
	}
	w.mu.Lock()
	w.transport, w.err = t, nil
	w.mu.Unlock()
	env.Log.Info("listening", zap.String("transport", w.Name))
	w.table.each(func(p *Peer) {
		for _, s := range p.slots {
			s.dialers[w.rank].hurry()
		}
		p.review()
	})
	return nil
}

// take stops new uses of the transport, and returns it, or nil.
func (w *network) take(cause error) transport.Transport {
	w.mu.Lock()
	defer w.mu.Unlock()
	t := w.transport
	w.transport, w.err = nil, cause
	if w.cancel != nil {
		w.cancel()
	}
	return t
}

// close waits for the users of a transport that was taken.
func (w *network) close(t transport.Transport) {
	w.users.wait(w.table.scheduler)
	if t == nil {
		return
	}
	if t.Registrar() != nil {
		w.table.env.Regions.Table.SetRegistrar(nil)
	}
	_ = t.Close() // nothing could be done about it
}

// supervise replaces a transport that is lost, and looks for one while there is none.
func (w *network) supervise() {
	t := w.table
	backoff := sequence.Backoff{Min: 500 * time.Millisecond, Max: 10 * time.Second}
	random := rand.New(rand.NewPCG(uint64(w.rank), 0))
	for {
		if current, _ := w.state(); current == nil {
			sleep(t.ctx, t.scheduler, max(backoff.Next(random), backoff.Min/2))
		} else {
			w.awaitLoss()
			backoff.Reset()
		}
		if t.ctx.Err() != nil {
			return
		}
		_ = w.start() // it keeps the error
	}
}

// awaitLoss closes the transport when that is lost, or returns when the node closes.
func (w *network) awaitLoss() {
	t := w.table
	t.scheduler.Await(w.working) // only start sets it
	if t.ctx.Err() != nil {
		return
	}
	cause := context.Cause(w.working)
	t.env.Log.Warn("transport lost", zap.String("transport", w.Name), zap.Error(cause))
	lost := w.take(cause)
	t.each(func(p *Peer) { p.dropLinks(func(rank int) bool { return rank == w.rank }, cause) })
	w.close(lost)
}

// spawn runs f as a user of the transport, under a context that ends with that or
// after PeerTimeout. It returns nil if the transport is stopping.
func (w *network) spawn(f func(context.Context)) context.CancelCauseFunc {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ctx.Err() != nil {
		return nil
	}
	ctx, cancel := context.WithCancelCause(w.ctx)
	w.users.run(w.table.scheduler, func() {
		defer cancel(nil)
		ctx, stop := w.table.scheduler.WithTimeout(ctx, w.table.env.PeerTimeout)
		defer stop()
		f(ctx)
	})
	return cancel
}

// Failed implements [transport.Handler].
func (w *network) Failed(peer netip.Addr, err error) {
	w.table.env.Log.Info("a link could not be accepted", zap.Stringer("peer", peer), zap.String("transport", w.Name), zap.Error(err))
	w.table.recordConnectError(ends{name: w.table.nameAt(peer, 0)}, err)
}

// Lost implements [transport.Handler].
func (w *network) Lost(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lose(err)
}

// Count implements [transport.Handler].
func (w *network) Count(name string, delta uint64) { w.table.env.Counters.Count(name, delta) }
