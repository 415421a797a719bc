package sim

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// keepAlive is when TCP gives up on a silent peer, with Go's settings.
const keepAlive = 150 * time.Second

// end is one side of a simulated link. What it writes stays in flight until the
// driver carries it across. The network's mutex guards it.
type end struct {
	network *network
	station *station
	other   *end
	card    netip.Addr
	seenAs  netip.Addr // by the other
	random  *rand.Rand
	changed chan struct{}

	// stream is what this end wrote and the other has not read, and the first
	// arrived bytes of it have crossed.
	stream            bytes.Buffer
	arrived, capacity int
	written           int // ever
	shut, shutArrived bool
	// fuse is how many more bytes cross before the link is cut, unless negative.
	fuse         int
	stalledUntil time.Time

	// severed means that nothing crosses any more. An end without err does not know.
	severed bool
	answers bool // a severed end gets a reset when it writes
	err     error
	closed  bool
	open    *period

	watcher  func() // is told when it may have become ready
	id       int32
	interest transport.Interest

	queuePair
}

func endOf(link transport.Link) *end {
	if v, ok := link.(verbsEnd); ok {
		return v.end
	}
	return link.(*end)
}

func kick(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (e *end) notify() {
	kick(e.changed)
	if e.watcher != nil {
		e.watcher()
	}
}

func (e *end) inFlight() int { return e.stream.Len() - e.arrived }

func (e *end) readable() bool {
	return e.other.arrived > 0 || e.other.shutArrived || e.err != nil || len(e.completions) > 0
}

func (e *end) writable() bool {
	return e.stream.Len() < e.capacity && len(e.posts) < maxPosts || e.err != nil
}

// ready reports whether it is for what it is watched for.
func (e *end) ready() bool {
	return e.interest&transport.Readable != 0 && e.readable() || e.interest&transport.Writable != 0 && e.writable()
}

// enter starts a call that moves bytes. It sometimes lets other goroutines run
// first, which is how they meet the engine with a system call in progress.
func (e *end) enter(call string) {
	e.network.mu.Lock()
	if e.random.IntN(4) == 0 {
		e.network.mu.Unlock()
		e.network.scheduler.preempt()
		e.network.mu.Lock()
	}
	if e.closed {
		e.network.history.failf("contract: %v called %s on a closed link", e.station.addr, call)
	}
}

func (e *end) Local() netip.AddrPort { return netip.AddrPortFrom(e.card, wire.DefaultLinkPort) }
func (e *end) Peer() netip.Addr      { return e.other.seenAs }

func (e *end) Descriptor() int { return -1 }

func (e *end) Read(bufs [][]byte) (int, error) {
	e.enter("Read")
	defer e.network.mu.Unlock()
	from, got := e.other, 0
	for _, buf := range bufs {
		n := copy(buf, from.stream.Next(min(len(buf), from.arrived)))
		from.arrived -= n
		got += n
	}
	switch {
	case got > 0:
		from.notify()
		return got, nil
	case from.shutArrived:
		return 0, io.EOF
	}
	return 0, e.err
}

func (e *end) Write(bufs [][]byte) (int, error) {
	e.enter("Write")
	defer e.network.mu.Unlock()
	if e.err != nil {
		return 0, e.err
	}
	if e.shut {
		return 0, syscall.EPIPE
	}
	kick(e.network.changed)
	room, taken := e.capacity-e.stream.Len(), 0
	if e.random.IntN(8) == 0 {
		room = min(room, 1+spread(e.random, e.capacity))
	}
	for _, buf := range bufs {
		n, _ := e.stream.Write(buf[:min(len(buf), room-taken)])
		taken += n
		e.written += n
		if n < len(buf) {
			return taken, transport.ErrFull
		}
	}
	return taken, nil
}

func (e *end) Wait(ctx context.Context, write bool) error {
	for {
		e.network.mu.Lock()
		ready := write && e.writable() || !write && e.readable()
		e.network.mu.Unlock()
		if ready {
			return nil
		}
		if !e.network.scheduler.await(ctx, e.changed) {
			return context.Cause(ctx)
		}
	}
}

func (e *end) Shutdown() {
	e.network.mu.Lock()
	defer e.network.mu.Unlock()
	e.shut = true
	kick(e.network.changed)
}

func (e *end) Close() error {
	e.network.mu.Lock()
	defer e.network.mu.Unlock()
	if e.closed || e.interest != 0 {
		e.network.history.failf("contract: %v closed a link twice, or while it was watched", e.station.addr)
	}
	e.closed, e.shut, e.open.until = true, true, time.Now()
	// As with TCP, unread bytes turn the close into a reset.
	if !e.severed && (e.other.arrived > 0 || len(e.posts) > 0) {
		e.sever(false, true)
	}
	e.flushPosts()
	kick(e.network.changed)
	return nil
}

func (e *end) State() transport.LinkState {
	e.network.mu.Lock()
	defer e.network.mu.Unlock()
	return transport.LinkState{LinkState: snapshot.LinkState{Unconfirmed: e.inFlight()}, Measured: true}
}

// sever cuts the link, and says which ends hear of it.
func (e *end) sever(tellThis, tellOther bool) {
	e.lose(tellThis)
	e.other.lose(tellOther)
}

func (e *end) lose(tell bool) {
	if tell {
		e.fail(syscall.ECONNRESET)
	} else if !e.severed && !e.closed {
		e.answers = e.random.IntN(2) == 0
		e.network.scheduler.after(keepAlive, func() {
			e.network.mu.Lock()
			defer e.network.mu.Unlock()
			e.fail(syscall.ETIMEDOUT)
		})
	}
	e.severed = true
}

func (e *end) fail(err error) {
	if e.err == nil {
		e.err = err
		e.notify()
	}
}

// carry takes up to limit bytes across, and reports whether anything happened.
func (e *end) carry(limit int) bool {
	switch {
	case e.inFlight() == 0 && e.shut == e.shutArrived && len(e.posts) == 0:
		return false
	case time.Now().Before(e.stalledUntil) || e.network.parted(e.card, e.other.card):
		return false
	case e.severed:
		if !e.answers || e.err != nil {
			return false
		}
		e.fail(syscall.ECONNRESET)
		return true
	case e.other.closed && (e.inFlight() > 0 || len(e.posts) > 0):
		if e.other.inFlight() <= wire.HeaderLen { // the reset comes behind a few last words
			e.other.arrived = e.other.stream.Len()
		}
		e.sever(true, false)
		return true
	}

	if e.fuse >= 0 {
		limit = min(limit, e.fuse)
	}
	var n int
	if ahead, some := e.aheadOfPost(); some && ahead == 0 {
		n = e.carryPost(limit)
	} else {
		n = min(limit, ahead)
		e.arrived += n
		e.shutArrived = e.shut && e.inFlight() == 0 && !some
		e.other.notify()
	}
	if e.fuse == n {
		tellThis, tellOther := e.random.IntN(6) > 0, e.random.IntN(6) > 0
		e.network.history.logf("link %v>%v cut after %d bytes; writer told: %v, reader told: %v",
			e.station.addr, e.other.station.addr, e.written-e.inFlight(), tellThis, tellOther)
		e.sever(tellThis, tellOther)
	} else if e.fuse > 0 {
		e.fuse -= n
	}
	return true
}
