//go:build linux && !gords_portable

package twin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testdaemon"
	"github.com/gords/gords/test/testnet"
)

const (
	memorySize = 384 << 10
	unbound    = 9 // a port that no socket has
)

// A world is the socket under test, a neighbour on its node and a peer on another.
// Each step waits for all that it has started, so that its results depend on the
// seed alone.
type world struct {
	t        *testing.T
	ctx      context.Context // of the current step
	random   *rand.Rand
	daemon   *testdaemon.Daemon
	reattach bool

	subject, neighbour, peer *rds.Socket
	peerNode                 *rds.Node
	// names has the address by which the others know a socket, if that is not its own.
	names map[*rds.Socket]rds.Addr
	// The subject's regions and local buffers are parts of heap and allocated.
	heap, allocated []byte
	regions         []*region
	peerMemory      []byte
	peerCookie      rds.Cookie

	// unread datagrams wait at the subject. All are from lastSender, since
	// different senders may overtake each other.
	unread     int
	lastSender *rds.Socket
	results    strings.Builder
}

var steps = []struct {
	name   string
	weight int
	play   func(*world)
}{
	{"send", 8, (*world).send},
	{"send in vain", 2, (*world).sendInVain},
	{"be sent to", 6, (*world).beSentTo},
	{"receive", 10, (*world).receive},
	{"connect", 1, (*world).connect},
	{"register", 8, (*world).register},
	{"unregister", 3, (*world).unregister},
	{"owner writes", 12, (*world).ownerWrites},
	{"peer transfers", 24, (*world).peerTransfers},
	{"peer's atomic", 6, (*world).peerAtomic},
	{"racing additions", 2, (*world).racingAdditions},
	{"own transfer", 8, (*world).ownTransfer},
	{"own ranges", 4, (*world).ownRanges},
	{"peer's ranges", 4, (*world).peerRanges},
	{"own atomic", 3, (*world).ownAtomic},
	{"reset", 1, (*world).reset},
	{"restart", 1, (*world).restart},
}

// step plays one call, and returns its results and the sums of all memory.
func (w *world) step() string {
	var cancel context.CancelFunc
	w.ctx, cancel = context.WithTimeout(w.t.Context(), testnet.Patience)
	defer cancel()
	total := 0
	for _, s := range steps {
		total += s.weight
	}
	chosen := 0
	for n := w.random.IntN(total); n >= steps[chosen].weight; chosen++ {
		n -= steps[chosen].weight
	}
	w.results.Reset()
	steps[chosen].play(w)
	return fmt.Sprintf("%s:%s heap %08x, allocated %08x, peer's %08x",
		steps[chosen].name, &w.results, sum(w.heap), sum(w.allocated), sum(w.peerMemory))
}

func (w *world) note(format string, args ...any) { fmt.Fprintf(&w.results, " "+format+";", args...) }

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatalf("%v, after:%s", err, &w.results)
	}
}

// outcome is an error without the addresses and remedies, which differ between kinds.
func outcome(err error) string {
	if err == nil {
		return "ok"
	}
	text := err.Error()
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		text = errno.Error()
	}
	if failed, ok := errors.AsType[*rds.DeliveryError](err); ok {
		text = fmt.Sprintf("%d times %s", failed.Count, text)
	}
	if failed, ok := errors.AsType[*rds.RangeError](err); ok {
		text = fmt.Sprintf("range %d: %s", failed.Index, text)
	}
	return text
}

func (w *world) addr(s *rds.Socket) rds.Addr { return cmp.Or(w.names[s], s.Addr()) }

// subjectFor is addr for the subject, which as a client has another name on its own node.
func (w *world) subjectFor(sender *rds.Socket) rds.Addr {
	if sender == w.neighbour && w.subject.Addr().Node.IsDrawn() {
		return w.subject.Addr()
	}
	return w.addr(w.subject)
}

func (w *world) chance(oneIn int) bool { return w.random.IntN(oneIn) == 0 }

// size returns a number from 1 to limit, as often small as large.
func (w *world) size(limit int) int { return 1 + w.random.IntN(min(limit, 2<<w.random.IntN(20))) }

// content has few different bytes, so that a write often resembles what it replaces.
func (w *world) content(size int) []byte {
	b := make([]byte, size)
	for i := 0; i < size; {
		value := byte(w.random.IntN(3))
		for end := i + w.size(size-i); i < end; i++ {
			b[i] = value
		}
	}
	return b
}

// split cuts b into up to three segments.
func (w *world) split(b []byte) (segments [][]byte) {
	for range w.random.IntN(3) {
		if len(b) > 1 {
			cut := w.size(len(b) - 1)
			segments, b = append(segments, b[:cut]), b[cut:]
		}
	}
	return append(segments, b)
}

func sum(b []byte) uint32 { return crc32.ChecksumIEEE(b) }

// greet returns when the subject and the peer have heard each other, with the subject's name at the peer.
func (w *world) greet() rds.Addr {
	ctx, cancel := context.WithTimeout(w.t.Context(), testnet.Patience)
	defer cancel()
	w.must(w.subject.SendMsg(ctx, &rds.Message{Addr: w.addr(w.peer)}))
	var m rds.Message
	w.must(w.peer.RecvMsg(ctx, &m))
	w.must(w.subject.Flush(ctx))
	return m.Addr
}

// askWildcard has the peer reach a wildcard at an address that its routes would not
// choose, so that all goes through an alias.
func (w *world) askWildcard(ip netip.Addr) {
	ctx, cancel := context.WithTimeout(w.t.Context(), testnet.Patience)
	defer cancel()
	for _, s := range []*rds.Socket{w.subject, w.neighbour} {
		w.names[s] = rds.Addr{IP: ip, Port: s.Addr().Port, Node: s.Addr().Node}
	}
	var m rds.Message
	w.must(w.peer.SendMsg(ctx, &rds.Message{Addr: w.addr(w.subject)}))
	w.must(w.subject.RecvMsg(ctx, &m))
	w.must(w.peer.Flush(ctx))
	w.names[w.peer] = m.Addr
}

func (w *world) reset() {
	if err := w.peerNode.Reset(w.addr(w.subject).IP, 0); !errors.Is(err, syscall.ENOTCONN) {
		w.must(err)
	}
}

// restart ends all regions. A reattaching socket loses them with its rdsd, and keeps
// everything else, unread datagrams too.
func (w *world) restart() {
	live := map[rds.Cookie]bool{}
	for _, r := range w.regions {
		if r.live {
			live[r.cookie] = true
		}
		r.live = false
	}
	if !w.reattach {
		for cookie := range live {
			w.must(w.subject.Unregister(cookie))
		}
		return
	}
	w.daemon.Restart(syscall.SIGTERM)
	for len(live) > 0 {
		n, err := w.subject.RecvNotification(w.ctx, 0)
		w.must(err)
		if n.Kind != rds.RegionLost || !live[rds.Cookie(n.Token)] {
			w.t.Fatalf("got %+v, and want the loss of one of %v", n, live)
		}
		delete(live, rds.Cookie(n.Token))
	}
	w.greet()
	w.must(w.neighbour.SendMsg(w.ctx, &rds.Message{Addr: w.addr(w.peer)}))
	w.must(w.peer.RecvMsg(w.ctx, &rds.Message{}))
	w.must(w.neighbour.Flush(w.ctx))
}

// pastRestarts repeats a receive that marks the place of a restart, which is the one
// intended difference.
func (w *world) pastRestarts(receive func() error) error {
	for {
		if err := receive(); !w.reattach || !errors.Is(err, rds.ErrNodeRestarted) {
			return err
		}
	}
}
