//go:build linux && !gords_portable

package ib

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

// oraclePayload is the most that Oracle's kernel sends, where pages have 64 KiB.
const oraclePayload = wire.MaxPayload + 64<<10

func TestFramesArriveAsWritten(t *testing.T) {
	eachFraming(t, func(t *testing.T, rig verbstest.Rig) {
		var stream []byte
		for i, size := range []int{0, 1, 4095, 4096, 4097, 8192, 8193, wire.MaxPayload, oraclePayload, 0} {
			stream = append(stream, frame(uint64(i+1), size)...)
		}
		stream = (&wire.Header{Flags: wire.FlagMap}).Append(stream) // an empty control frame
		stream = (&wire.Header{Ack: 9}).Append(stream)
		a, b := startHosts(t, rig, 0)
		near, far := connect(t, a, b)
		random := testnet.Rand(t)
		together(t, func() error { return near.finish(stream, random) }, func() error { return far.expect(stream) })
		if err := far.failure(); !errors.Is(err, io.EOF) || far.inbox.Len() > 0 {
			t.Errorf("the stream ended with %v and %d more bytes, want EOF", err, far.inbox.Len())
		}
		if sent, got := a.count("ib_ack_sent"), b.count("ib_ack_received"); !near.link.send.credits.enabled && (sent != 1 || got != 1) {
			t.Errorf("%d acknowledgements counted as sent and %d as received, want 1", sent, got)
		}
	})
}

func TestBothDirectionsAtOnceNeverDeadlock(t *testing.T) {
	for _, slots := range []int{minSlots, 5, defaultSlots, 1024} {
		t.Run(fmt.Sprint(slots, "slots"), func(t *testing.T) {
			verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
				a, b := startHosts(t, rig, slots)
				near, far := connect(t, a, b)
				seed := testnet.Seed(t)
				stream := frames(rand.New(rand.NewPCG(seed, 0)), 700)
				// Each end keeps reading, and so granting credits, until both are done.
				exchange := func(e *end, side uint64, last func() error) func() error {
					return func() error {
						if err := e.sendInPieces(stream, rand.New(rand.NewPCG(seed, side))); err != nil {
							return err
						}
						if err := e.expect(stream); err != nil {
							return err
						}
						return last()
					}
				}
				goodbye := frame(1, 0)
				together(t,
					exchange(near, 1, func() error { return near.expect(goodbye) }),
					exchange(far, 2, func() error { return far.send(goodbye) }))
			})
		})
	}
}

func TestLinkStateDescribesBothEnds(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := startHosts(t, rig, 16)
		l, err := a.Dial(patiently(t), routeTo(rig.B), 40)
		must(t, err)
		near, far := newEnd(t, l.(*link)), newEnd(t, receive(t, b.accepted))
		if near.Peer() != rig.B || far.Peer() != rig.A || near.TOS() != 40 || far.TOS() != 40 {
			t.Errorf("peers %v and %v, TOS %d and %d", near.Peer(), far.Peer(), near.TOS(), far.TOS())
		}
		port := uint16(16385)
		if rig.A.Is4() {
			port = 18634
		}
		x, y := near.State(), far.State()
		if x.RemotePort != port || x.LocalPort != y.RemotePort || x.LocalQP != y.RemoteQP || x.RemoteQP != y.LocalQP ||
			x.LocalGID != y.RemoteGID || x.RemoteGID != y.LocalGID || x.Device == "" ||
			x.Version != 0x0401 || y.Version != 0x0401 || x.SendSlots != 16 || y.RecvSlots != 16 {
			t.Errorf("the states disagree:\n%+v\n%+v", x, y)
		}
	})
}

func TestEveryFragmentCarriesTheHighestAck(t *testing.T) {
	rig, _, _ := softRig(t)
	a, b := startHosts(t, withLinuxFraming(rig), 0)
	near, far := connect(t, a, b)
	first, second := frame(1, 10), frame(2, 5000)
	wire.SetAck(first, 7)
	must(t, near.send(slices.Concat(first, second)))
	wire.SetAck(second, 7)
	must(t, far.expect(slices.Concat(first, second)))
}

func TestClosingEndsThePeersStreamAfterItsData(t *testing.T) {
	eachFraming(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := startHosts(t, rig, 0)
		near, far := connect(t, a, b)
		must(t, near.send(frame(1, 100)))
		must(t, far.expect(frame(1, 100)))
		must(t, near.Close())
		if err := far.failure(); !errors.Is(err, io.EOF) {
			t.Errorf("got %v, want EOF", err)
		}
	})
}

func TestSpinningReaderLeavesTheEventForLater(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := startHosts(t, rig, 0)
		near, far := connect(t, a, b)
		far.SetSpinning(true)
		for seq := range uint64(50) {
			must(t, near.send(frame(seq+1, 64)))
			must(t, errors.Join(far.expect(frame(seq+1, 64)), far.poll()))
		}
		if events := b.count("ib_evt_handler_call"); events != 0 {
			t.Errorf("%d events were taken", events)
		}
		far.SetSpinning(false)
		if must(t, far.poll()); verbstest.Readable(t, far.Descriptor()) {
			t.Error("the descriptor stays readable for a reader that would sleep")
		}
		must(t, near.send(frame(51, 64)))
		must(t, far.expect(frame(51, 64)))
	})
}

func TestIdleLinkIsNotReadable(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := startHosts(t, rig, 0)
		near, far := connect(t, a, b)
		for seq := range uint64(50) {
			must(t, near.send(frame(seq+1, 64)))
			must(t, far.expect(frame(seq+1, 64)))
			// The event may trail its completion, and then takes one more read.
			for reads := 0; verbstest.Readable(t, far.Descriptor()); reads++ {
				if must(t, far.poll()); reads == 2 {
					t.Fatal("the descriptor stays readable with nothing to read")
				}
			}
		}
	})
}
