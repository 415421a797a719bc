//go:build linux && !gords_portable

package ib

// A link has two completion queues on one channel, whose descriptor the engine
// polls. The receive queue is always armed, and the send queue only while
// something waits for it.
//
// An event is taken off the channel only by a Read that finds no work. Until
// then the descriptor stays readable, which is all that the engine needs, and
// the queue stays unarmed. So a busy link is simply polled, with no event and
// no system call, and a quiet one pays for them after the data is delivered.
// While the engine spins, not even a Read that finds no work takes the event.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/verbs"
)

type link struct {
	domain      *domain
	gate        *gate
	counters    *counters
	endpoint    verbs.Endpoint
	local, peer netip.Addr
	tos         uint8
	// stopped ends when the queue pair has been stopped, which not every device
	// shows by an event.
	stopped    context.Context
	setStopped context.CancelFunc

	// These are set before the engine sees the link.
	channel verbs.Channel
	parts   []io.Closer // what the queue pair uses
	qp      verbs.QP
	size    ringSize
	state   transport.LinkState

	send sender
	recv receiver

	// These are the reader's.
	spinning  bool
	idleReads uint
	readErr   error

	shrinking atomic.Bool // a call of shrink is to come

	admitting     sync.WaitGroup // the gate's calls of the endpoint
	disconnecting sync.Once
	disconnected  sync.WaitGroup
	close         func() error
}

var (
	_ transport.Verbs = (*link)(nil)
	_ transport.Waker = (*link)(nil)
)

// newLink takes over the endpoint. The caller holds the domain.
func (s *service) newLink(endpoint verbs.Endpoint, peer netip.Addr, tos uint8) *link {
	s.domain.hold()
	l := &link{domain: s.domain, gate: &s.keys.gate, counters: s.counters, endpoint: endpoint, local: endpoint.Route().Local.Addr(), peer: peer, tos: tos}
	l.stopped, l.setStopped = context.WithCancel(context.Background())
	l.close = sync.OnceValue(l.tearDown)
	return l
}

// start ends the handshake. A peer that offers no credits is a kernel.
func (l *link) start(version ext.Version, credits int) {
	l.send.credits.start(credits, len(l.recv.slots))
	route := l.endpoint.Route()
	l.state = transport.LinkState{Version: uint16(version), LinkState: snapshot.LinkState{
		LocalPort: route.Local.Port(), RemotePort: route.Remote.Port(),
		Device: l.domain.attributes.Name, LocalGID: route.LocalGID, RemoteGID: route.RemoteGID,
		LocalQP: l.qp.Number(), RemoteQP: route.RemoteQP, ServiceLevel: route.ServiceLevel,
		SendSlots: l.size.sends, RecvSlots: len(l.recv.slots), SendSGEs: 1,
	}}
}

func (l *link) Peer() netip.Addr           { return l.peer }
func (l *link) Local() netip.AddrPort      { return netip.AddrPortFrom(l.local, 0) }
func (l *link) TOS() uint8                 { return l.tos }
func (l *link) State() transport.LinkState { return l.state }
func (l *link) Descriptor() int            { return l.channel.Descriptor() }

func (l *link) Write(bufs [][]byte) (int, error) { return l.send.write(bufs) }
func (l *link) Post(t *transport.Transfer) error { return l.send.post(t) }
func (l *link) Shutdown()                        { l.send.shutdown() }

func (l *link) SetSpinning(spinning bool) { l.spinning = spinning }

// NewBlock returns memory that Write sends with no copy, or nil.
func (l *link) NewBlock(size int) *buffer.Block {
	if size < minBlock || !l.send.credits.enabled {
		return nil
	}
	return l.domain.pool.take(size).Block
}

// shrinkLater is for a link that has taken memory from the pool.
func (l *link) shrinkLater() {
	if l.shrinking.Load() {
		return
	}
	scheduled := l.shrinking.Swap(true)
	if !scheduled {
		time.AfterFunc(shrinkPeriod, l.shrink)
	}
}

// shrink gives the pool back what the link has stopped needing.
func (l *link) shrink() {
	l.shrinking.Store(false)
	needed := l.recv.cool()
	holding := l.send.shrink(needed)
	if holding {
		l.shrinkLater()
	}
}

func (l *link) Completions(dst []transport.Completion) []transport.Completion {
	return l.send.ended.take(dst)
}

func (l *link) Wait(ctx context.Context, write bool) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if !write && (l.readErr != nil || l.recv.backlogged) {
		return nil
	}
	wait, wake := context.WithCancelCause(ctx)
	defer wake(nil)
	defer l.OnStop(func() { wake(errFlushed) })()
	err := transport.WaitDescriptor(wait, l.Descriptor(), false)
	if errors.Is(err, errFlushed) {
		return nil
	}
	return err
}

func (l *link) OnStop(wake func()) (cancel func() bool) { return context.AfterFunc(l.stopped, wake) }

// Read may return bytes together with the error that follows them.
func (l *link) Read(bufs [][]byte) (int, error) {
	if l.readErr != nil {
		return 0, l.readErr
	}
	dst := vector{rest: bufs}
	err := l.read(&dst)
	if err != nil {
		l.readErr = l.cause(err)
		l.disconnect()
	}
	return dst.moved, l.readErr
}

func (l *link) read(dst *vector) error {
	for {
		received, err := l.recv.fill(dst)
		if err != nil {
			return err
		}
		sent, err := l.send.service()
		if err != nil && !errors.Is(err, errFlushed) {
			return err
		}
		switch {
		case dst.empty():
			return nil
		case (received || sent) && l.stopped.Err() != nil:
			continue // nothing may wake the reader for the flushed receives
		case received || sent:
			return nil
		}
		rearmed, err := l.takeEvents()
		if err != nil || !rearmed {
			return err
		}
	}
}

// strayEventReads is how many idle reads may pass before the channel is read
// with no event expected. A stray one would otherwise keep the poller spinning.
const strayEventReads = 64

// takeEvents empties the channel, and reports whether the queues need another
// look because they were armed again.
func (l *link) takeEvents() (rearmed bool, err error) {
	select {
	case <-l.domain.device.Removed():
		return false, verbs.ErrRemoved
	default:
	}
	if l.spinning {
		return false, nil
	}
	l.idleReads++
	for look := l.idleReads%strayEventReads == 0; look || l.recv.queue.fired.Load() || l.send.queue.fired.Load(); look = false {
		cq, err := l.channel.Next()
		if cq == nil {
			return rearmed, err
		}
		l.counters.add(channelEvents, 1)
		if cq == l.recv.queue.cq {
			err = l.recv.queue.arm()
		} else {
			err = l.send.eventTaken()
		}
		if err != nil {
			return false, err
		}
		rearmed = true
	}
	return rearmed, nil
}

// errFlushed is a symptom: the queue pair stopped for a reason found elsewhere.
var errFlushed = errors.New("the queue pair failed; the peer may have used a key that is not valid here")

func statusError(what string, status verbs.Status) error {
	if status == verbs.Flushed {
		return errFlushed
	}
	return fmt.Errorf("RDMA %s failed: %v", what, status)
}

// cause finds what lies behind a flush.
func (l *link) cause(err error) error {
	if !errors.Is(err, errFlushed) {
		return err
	}
	outside := l.endpoint.Err()
	finished, failure := l.send.outcome()
	switch {
	case errors.Is(outside, verbs.ErrRemoved):
		return outside
	case failure != nil && !errors.Is(failure, errFlushed):
		return failure
	case outside != nil && !errors.Is(outside, verbs.ErrDisconnected):
		return outside
	case finished || outside != nil:
		return io.EOF
	}
	return err
}

// disconnect stops the queue pair. That is a command, for which only Close may wait.
func (l *link) disconnect() {
	l.disconnecting.Do(func() { l.disconnected.Go(l.endpoint.Disconnect) })
}

func (l *link) Close() error { return l.close() }

// tearDown waits for no completion and no event: once the queue pair is
// destroyed, the device has let go of every buffer.
func (l *link) tearDown() error {
	l.gate.leave(l)
	if l.qp != nil {
		l.send.detach()
		l.disconnecting.Do(l.endpoint.Disconnect)
		l.disconnected.Wait()
		_, _ = l.send.outcome()
	}
	err := l.endpoint.Close()
	if l.qp != nil {
		l.send.abandon()
		l.recv.abandon()
		l.domain.links.Add(-1)
	}
	err = errors.Join(err, l.free())
	if l.channel != nil {
		err = errors.Join(err, l.channel.Close())
	}
	return errors.Join(err, l.domain.release())
}
