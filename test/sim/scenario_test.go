package sim

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
)

// What a seed does changes with the simulation, so each bug that one has found
// is kept as a script.

// play runs a script on one host for each offer, then drains and checks as after a seed.
func play(t *testing.T, offers []*ext.Offer, script func(*world, *rand.Rand)) {
	t.Helper()
	h := inBubble(t, t.Name(), true, func(h *history) {
		w := newWorld(h, 1, true, map[string]uint64{})
		w.mu.Lock()
		defer w.mu.Unlock()
		r := w.generator(0)
		w.network, w.services = newNetwork(h, w.scheduler, w.seed, []int{256 << 10}), []uint8{0}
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
		w.network.ends[1].fuse = challengeLen + introductionLen + greetingLen
		for !w.network.ends[1].severed {
			w.settle()
			w.network.pump(nil)
		}
		w.network.isolate(b.addr.IP, 2*peerTimeout)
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
			m := w.newMessage(r, s, address.Socket{IP: hostAddr(1), Port: port}, 1, nil)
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

func TestDatagramThatIsLateAtBootExpires(t *testing.T) {
	play(t, []*ext.Offer{nil}, func(w *world, r *rand.Rand) {
		s := w.plainSocket(0, 0)
		m := w.newMessage(r, s, s.addr, 1, nil)
		m.lifetime = -1
		w.send(s, []*message{m}, 0, sendSingly)
		w.settle()
	})
}

func TestPeerThatIsBackIsDialledThoughTheBufferIsFull(t *testing.T) {
	play(t, []*ext.Offer{nil, nil, nil}, func(w *world, r *rand.Rand) {
		s, back := w.plainSocket(0, 0), w.plainSocket(1, 0)
		w.expect(s.port.Set(endpoint.WriteBuffer, 1000))
		w.kill(w.hosts[1], true)
		w.kill(w.hosts[2], true)
		w.sendOne(r, s, back, 1)
		w.pass(time.Second)
		w.cancel(s.findFlow(back.addr))
		for port := range uint16(3) {
			m := w.newMessage(r, s, address.Socket{IP: hostAddr(2), Port: firstPort + port}, 1000, nil)
			w.send(s, []*message{m}, 0, sendSingly)
		}
		w.pass(2 * peerTimeout)
		w.launch(r, w.hosts[1], nil)
		w.keepReceiving(r, w.plainSocket(1, 0))
		w.keepListening(s)
		w.checkProgress(r, []*flow{s.findFlow(back.addr)}, 3*time.Second)
	})
}

// respawn gives a host a new process, with the given number of paths.
func (w *world) respawn(r *rand.Rand, h *host, paths int) {
	w.stop(h)
	w.pass(5 * time.Second)
	h.paths = paths
	w.launch(r, h, nil)
}

func TestRestartIsReportedOnANewPathToo(t *testing.T) {
	play(t, []*ext.Offer{nil, nil}, func(w *world, r *rand.Rand) {
		w.respawn(r, w.hosts[0], 2)
		s, peer := w.plainSocket(0, 0), w.hosts[1]
		w.watch(s)
		w.keepListening(s)
		w.sendOne(r, s, w.plainSocket(1, 0), 1)
		w.pass(time.Second)
		w.respawn(r, peer, 1)
		w.sendOne(r, s, w.open(peer.process, 1, 0), 1)
		if w.pass(5 * time.Second); !s.newsOf(peer).restarted {
			w.failf("news: there was none of the restart")
		}
	})
}

func TestSendsAreCountedOnAPathThatNeverHadALink(t *testing.T) {
	play(t, []*ext.Offer{nil, nil}, func(w *world, r *rand.Rand) {
		w.respawn(r, w.hosts[0], 2)
		w.hosts[1].plain = true
		old := w.plainSocket(1, 0)
		w.sendOne(r, w.plainSocket(0, 0), old, 1)
		w.pass(10 * time.Millisecond)
		w.stop(w.hosts[1])
		w.pass(20 * time.Millisecond)
		w.launch(r, w.hosts[1], &ext.Offer{})
		w.sendOne(r, w.open(w.hosts[0].process, 1, 0), old, 1)
	})
}
