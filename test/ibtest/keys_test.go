//go:build linux && !gords_portable

package ibtest

import (
	"bytes"
	"context"
	"flag"
	"math/rand/v2"
	"net/netip"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

var registrations = flag.Int("registrations", 40_000, "how many regions the test of stale cookies registers on the in-process device")

// asKernel makes a node use its device for every operation, and name only keys.
var asKernel = &ext.Offer{}

// planReal is plan for two nodes on this host's device.
func planReal(t *testing.T) []*node {
	rig := verbstest.Real(t)
	return planOn(t, rig.Provider, rig.A, rig.B)
}

// operate returns how an operation ends.
func operate(from *node, to *engine.Port, transfer endpoint.Transfer) endpoint.Status {
	from.t.Helper()
	ctx, cancel := context.WithTimeout(from.t.Context(), testnet.Patience)
	defer cancel()
	port, m := from.bind(), datagram(to, nil)
	defer port.Close()
	m.Flags, m.Transfer = endpoint.Notify, &transfer
	must(from.t, port.Send(ctx, m))
	note, err := port.RecvNotification(ctx, 0)
	must(from.t, err)
	return note.Status
}

// peek reads one byte. It is 0 if the read has failed.
func peek(from *node, to *engine.Port, cookie mr.Cookie, offset uint64) byte {
	from.t.Helper()
	got := make([]byte, 1)
	status := operate(from, to, endpoint.Transfer{Op: mr.RemoteRead, Cookie: cookie, Offset: offset, Local: [][]byte{got}, Silent: true})
	if (status == endpoint.Delivered) != (got[0] != 0) {
		from.t.Fatalf("a read with status %d brought %d", status, got[0])
	}
	return got[0]
}

// handOver sends a cookie in a message's header.
func handOver(owner *engine.Port, cookie mr.Cookie, to *node) {
	to.t.Helper()
	port := to.bind()
	m := datagram(port, nil)
	m.Cookie = cookie
	must(to.t, owner.Send(to.ctx, m))
	_, err := port.Recv(to.ctx, endpoint.Payload{}, 0)
	must(to.t, err)
}

// churn is a run of registrations.
type churn struct {
	count, attempts int
	// One region in so many ends unspent, and one is large enough to use up the addresses.
	unspent, large int
	useOnce        bool
	runsOut        bool // of the device's keys
}

func TestNoStaleCookieGetsThrough(t *testing.T) {
	// Each attempt breaks the link, and the next waits longer for a new one.
	count, attempts := *registrations, 3+*registrations/50_000
	for name, c := range map[string]struct {
		churn
		limits softdev.Limits
	}{
		"soft-mostly spent": {churn: churn{count: count, attempts: attempts, unspent: 100, large: 2000, useOnce: true}},
		"soft-never spent":  {churn: churn{count: count, attempts: attempts, unspent: 1, large: 2000}},
		"soft-few keys":     {churn{count: count, attempts: attempts, unspent: 1, large: 100, runsOut: true}, softdev.Limits{Regions: 256}},
	} {
		t.Run(name, func(t *testing.T) {
			nodes := plan(t, 2)
			nodes[0].SetQuirks(softdev.Quirks{ReissuesKeys: true})
			nodes[0].SetLimits(c.limits)
			c.run(t, nodes[0], nodes[1])
		})
	}
	t.Run("real", func(t *testing.T) {
		nodes := planReal(t)
		churn{count: 3000, attempts: 5, unspent: 10, large: 1000, useOnce: true}.run(t, nodes[0], nodes[1])
	})
}

// run holds each region against all earlier cookies with its key, and now and then
// has the peer's device try the one that comes closest.
func (c churn) run(t *testing.T, owner, peer *node) {
	seed := rand.Uint64()
	t.Log("seed", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	core, warnings := observer.New(zap.WarnLevel)
	owner.config.Logger, owner.config.Allow = zap.New(core), only(peer)
	startWithoutTCP(owner, peer)
	port, table := owner.bind(), owner.Regions()
	memory, err := arena.Alloc(32 << 20)
	must(t, err)
	defer func() { must(t, arena.Free(memory)) }()
	copy(memory, bytes.Repeat([]byte{1}, 8192))

	lowest, unspent := map[uint32]mr.Cookie{}, map[uint32]bool{}
	var previous mr.Cookie
	var reissued, inSoftware int
	for i := range c.count {
		size := 1 + random.IntN(64<<10)
		if i%c.large == c.large-1 {
			size = len(memory) - 4096
		}
		cookie, err := port.Register(memory[random.IntN(4096):][:size], mr.RemoteRead, c.useOnce)
		must(t, err)
		stale, used := lowest[cookie.Key()]
		switch {
		case cookie.Domain() == 0:
			inSoftware++
		case !used:
			stale = previous
		case uint64(stale.Offset()) < uint64(cookie.Offset())+uint64(size):
			t.Fatalf("with some Offset, the stale cookie %#x reaches region %d: %#x, of %d bytes", stale, i, cookie, size)
		case table.MaySpend(peer.config.Addr, stale) || c.useOnce && unspent[cookie.Key()]:
			t.Fatalf("a late datagram for %#x would spend region %d: %#x", stale, i, cookie)
		default:
			reissued++
		}
		if every := c.count / c.attempts; i%every == every-1 {
			aim := uint64(max(int64(cookie.Offset())-int64(stale.Offset()), 0))
			if peek(peer, port, cookie, 0) != 1 || peek(peer, port, stale, aim) != 0 {
				t.Fatalf("region %d: its cookie %#x fails, or the stale %#x works", i, cookie, stale)
			}
		}

		if random.IntN(c.unspent) == 0 {
			must(t, port.Unregister(cookie))
			unspent[cookie.Key()] = true
		} else if spent, invalidate := table.Retire(port.Addr().Port, cookie.Key()); spent {
			invalidate()
		}
		if previous = cookie; cookie.Domain() != 0 {
			lowest[cookie.Key()] = cookie
		}
	}
	t.Logf("%d regions: %d keys of the device, issued again %d times; %d keys in software", c.count, len(lowest), reissued, inSoftware)
	if said := warnings.FilterMessageSnippet("no key left").Len() == 1; (inSoftware > 0) != c.runsOut || said != c.runsOut {
		t.Errorf("%d keys in software, and the log has %v", inSoftware, warnings.All())
	}
	if owner.Adapter != nil && !c.runsOut && reissued < c.count/2 {
		t.Error("the device hardly issued a key again")
	}
}

func TestLateDatagramSpendsNoLaterRegion(t *testing.T) {
	nodes := plan(t, 2)
	owner, peer := nodes[0], nodes[1]
	owner.SetQuirks(softdev.Quirks{ReissuesKeys: true})
	owner.config.Allow = only(peer)
	startWithoutTCP(owner, peer)
	b := &blocks{t: t, client: owner, server: peer, owner: owner.bind(), worker: peer.bind()}
	b.settle()
	block, first := b.expose(1)
	written := make(chan struct{})
	peer.holdAfterWrite(written)
	b.begin(mr.RemoteWrite, first, filled(2))
	<-written

	// Another peer's datagram spends the key, and the device comes round to it.
	later := first
	for later == first || later.Key() != first.Key() {
		_, invalidate := owner.Regions().Retire(b.owner.Addr().Port, later.Key())
		invalidate()
		_, later = b.expose(3)
	}
	peer.OnWork(nil)
	b.wantOutcome(endpoint.Delivered)
	if err := b.owner.Unregister(later); err != nil || block[0] != 2 {
		t.Errorf("the block holds %d, and the later region: %v", block[0], err)
	}
}

// The stranger even knows the key.
func TestGuessingReadsNothing(t *testing.T) {
	for name, plan := range map[string]func(*testing.T) []*node{"real": planReal, "soft": func(t *testing.T) []*node { return plan(t, 2) }} {
		begin := func(t *testing.T, offer *ext.Offer) (stranger *node, port *engine.Port, cookie mr.Cookie) {
			nodes := plan(t)
			nodes[1].config.Offer = offer
			startWithoutTCP(nodes...)
			port = nodes[0].bind()
			cookie, err := port.Register(filled(1), mr.RemoteRead, true)
			if must(t, err); cookie.Domain() == 0 {
				t.Fatal("the device does not hold the key")
			}
			return nodes[1], port, cookie
		}
		t.Run(name+" by its device", func(t *testing.T) {
			stranger, port, cookie := begin(t, asKernel)
			if peek(stranger, port, cookie, 0) != 0 {
				t.Error("a stranger's device has read the region")
			}
			handOver(port, cookie, stranger)
			if peek(stranger, port, cookie, 0) != 1 {
				t.Error("a peer that was sent the cookie cannot read")
			}
		})
		t.Run(name+" through the owner", func(t *testing.T) {
			stranger, port, cookie := begin(t, nil)
			// An address in the region is not good enough, and after a few tries not even its own.
			for _, away := range []mr.Cookie{1, 4096, 8192, 1 << 20, 0} {
				if peek(stranger, port, cookie+away<<32, 0) != 0 {
					t.Errorf("a stranger has read %d bytes from the region's address", away)
				}
			}
			handOver(port, cookie, stranger)
			if peek(stranger, port, cookie+4096<<32, 0) != 1 {
				t.Error("a peer that was sent the cookie cannot read")
			}
		})
	}
}

func TestThirdNodeUsesACookieFromAPayloadAndThenTheDevice(t *testing.T) {
	nodes := plan(t, 3)
	owner, guesser, third := nodes[0], nodes[1], nodes[2]
	startWithoutTCP(nodes...)
	port := owner.bind()
	cookie, err := port.Register(filled(1), mr.RemoteRead, true)
	must(t, err)
	for away := range mr.Cookie(100) {
		peek(guesser, port, cookie+(away+1)<<44, 0)
	}
	if table := owner.Regions(); table.MaySpend(guesser.config.Addr, mr.Cookie(cookie.Key())) || table.MaySpend(guesser.config.Addr, cookie) {
		t.Error("a stranger can spend the key")
	}
	testnet.WaitFor(t, "a read that the device carries out", func() bool {
		before := owner.counter("recv_rdma_bytes")
		if peek(third, port, cookie, 0) != 1 {
			t.Fatal("the third node cannot read")
		}
		return owner.counter("recv_rdma_bytes") == before
	})
	if drops := third.counter("conn_reset"); drops > 0 {
		t.Errorf("its link broke %d times", drops)
	}
}

func TestKernelThatIsAllowedNeedsNoCookieOfItsOwn(t *testing.T) {
	nodes := plan(t, 2)
	owner, kernel := nodes[0], nodes[1]
	owner.config.Allow, kernel.config.Offer = only(kernel), asKernel
	startWithoutTCP(nodes...)
	port := owner.bind()
	cookie, err := port.Register(filled(1), mr.RemoteRead, true)
	if must(t, err); peek(kernel, port, cookie, 0) != 1 {
		t.Error("it cannot read")
	}
}

func TestNodeSeesALinkEndWithNoEvent(t *testing.T) {
	nodes := plan(t, 2)
	nodes[0].SetQuirks(softdev.Quirks{SilentFlush: true})
	nodes[1].SetQuirks(softdev.Quirks{SilentFlush: true})
	startWithoutTCP(nodes...)
	must(t, ping(nodes[0].ctx, nodes[0].bind(), nodes[1]))
	nodes[0].awaitLink(nodes[1], "rdma")
	before := nodes[0].counter("conn_reset")
	nodes[0].FailOver()
	testnet.WaitFor(t, "the link's end", func() bool { return nodes[0].counter("conn_reset") > before })
}

// holdAfterWrite lets one RDMA write through, and holds what follows it.
func (n *node) holdAfterWrite(written chan<- struct{}) {
	done := false
	n.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
		if done {
			return softdev.Hold
		}
		if done = work.Op == verbs.OpWrite; done {
			close(written)
		}
		return softdev.Proceed
	})
}
