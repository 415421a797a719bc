package sim

import (
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/wire"
)

// What a seed does changes with the simulation, so each bug that one has found
// is kept as a script.

// play runs a script on one host for each offer, then drains and checks as after a seed.
func play(t *testing.T, offers []*ext.Offer, script func(*world, *rand.Rand)) {
	t.Helper()
	h := inBubble(t, t.Name(), func(h *history) {
		w := newWorld(h, 1, map[string]uint64{})
		w.mu.Lock()
		defer w.mu.Unlock()
		r := w.generator(0)
		w.network, w.services = newNetwork(h, w.seed, []int{256 << 10}), []uint8{0}
		for _, offer := range offers {
			host := w.addHost()
			host.plain = offer != nil && offer.Features&ext.FeatureReliable == 0
			w.launch(r, host, offer)
		}
		script(w, r)
		w.drain(r)
		w.shutDown()
	})
	if h.failed() {
		t.Fatal(h.report())
	}
}

// plainSocket binds a host's first port, with the default settings.
func (w *world) plainSocket(host int, tos uint8) *socket {
	return w.open(w.hosts[host].process, 0, tos)
}

func (w *world) sendOne(r *rand.Rand, from, to *socket, size int) {
	w.send(from, []*message{w.newMessage(r, from, to.addr, size, nil)}, 0, sendSingly)
	w.settle()
}

func TestLinkLostRightAfterGreetingIsNoRestart(t *testing.T) {
	play(t, []*ext.Offer{nil, nil}, func(w *world, r *rand.Rand) {
		a, b := w.plainSocket(0, 0), w.plainSocket(1, 0)
		w.sendOne(r, a, b, 1)
		for len(w.network.ends) == 0 {
			w.settle()
			w.network.pump(nil)
		}
		w.network.ends[1].fuse = wire.HeaderLen + cong.Size
		for !w.network.ends[1].severed {
			w.settle()
			w.network.pump(nil)
		}
		w.network.isolate(b.addr.Addr(), 2*peerTimeout)
		w.pass(2 * peerTimeout)
	})
}

func TestCongestedKernelIsRedialledForAnyTOS(t *testing.T) {
	play(t, []*ext.Offer{{}, nil}, func(w *world, r *rand.Rand) {
		kernel, s := w.plainSocket(0, 0), w.plainSocket(1, 2)
		w.expect(kernel.port.Set(endpoint.ReadBuffer, 1))
		w.sendOne(r, s, kernel, 1)
		w.pass(time.Second)
		w.sendOne(r, s, kernel, 2)
		w.kill(w.hosts[0], true)
	})
}

func TestRunDoesNotSpanTheNumberOfACanceledDatagram(t *testing.T) {
	play(t, []*ext.Offer{nil, nil}, func(w *world, r *rand.Rand) {
		s := w.plainSocket(0, 0)
		send := func(port uint16) *flow {
			m := w.newMessage(r, s, netip.AddrPortFrom(hostAddr(1), port), 1, nil)
			m.notify, m.gathered = false, false
			w.send(s, []*message{m}, 0, sendPlain)
			w.settle()
			return m.flow
		}
		canceled := send(firstPort + 1)
		send(firstPort)
		send(firstPort + 1)
		w.cancel(canceled)
		w.settle()
		send(firstPort)
	})
}
