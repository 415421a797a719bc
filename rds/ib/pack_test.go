//go:build linux && !gords_portable

package ib

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/verbstest"
)

func TestOnlySmallWholeFramesShareASend(t *testing.T) {
	bareAck := (&wire.Header{Ack: 1}).Append(nil)
	for name, c := range map[string]struct {
		frames [][]byte
		want   []int
	}{
		"small":             {[][]byte{frame(1, 0), frame(2, 10), frame(3, 100)}, []int{254}},
		"a packet exactly":  {[][]byte{frame(1, 2000), frame(2, 2000), frame(3, 0)}, []int{4096, 48}},
		"one byte over":     {[][]byte{frame(1, 2000), frame(2, 2001)}, []int{2048, 2049}},
		"around fragments":  {[][]byte{frame(1, 10), frame(2, 4100), frame(3, 10)}, []int{58, 4144, 52, 58}},
		"before a bare ack": {[][]byte{frame(1, 10), bareAck}, []int{58, 48}},
	} {
		t.Run(name, func(t *testing.T) {
			rig, adapter, _ := softRig(t)
			a, b := startHosts(t, rig, 0)
			near, far := connect(t, a, b)
			var sizes []int
			adapter.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
				sizes = append(sizes, len(work.Buf))
				return softdev.Proceed
			})
			stream := slices.Concat(c.frames...)
			must(t, near.send(stream))
			must(t, far.expect(stream))
			if !slices.Equal(sizes, c.want) {
				t.Errorf("sends of %v bytes, want %v", sizes, c.want)
			}
		})
	}
}

func TestPackEndsWithTheRing(t *testing.T) {
	// The least ring holds 65 frames of the first size, and no whole number of the second.
	for _, size := range []int{256, 448} {
		t.Run(fmt.Sprint(size, "bytes"), func(t *testing.T) {
			verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
				a, b := startHosts(t, rig, minSlots)
				near, far := connect(t, a, b)
				const pairs = 40
				for seq := range uint64(pairs) {
					pair := slices.Concat(frame(2*seq+1, size-wire.HeaderLen), frame(2*seq+2, size-wire.HeaderLen))
					must(t, near.send(pair))
					must(t, far.expect(pair))
				}
				if packed := a.count("ib_tx_packed_frames"); packed == 0 || packed == pairs {
					t.Errorf("%d of %d pairs were packed, want all but those that meet an end", packed, pairs)
				}
			})
		})
	}
}

func TestKernelNeitherGetsNorSendsPacks(t *testing.T) {
	rig, _, _ := softRig(t)
	b := startHost(t, Config{Addr: rig.B, Provider: rig.Provider})
	kernel, _, err := dialAsForeign(t, rig, linuxRequest(t))
	must(t, err)
	far := newEnd(t, receive(t, b.accepted))
	two := slices.Concat(frame(1, 10), frame(2, 10))
	must(t, far.send(two))
	if got := kernel.received(t); len(got) != 2 {
		t.Errorf("two frames came in %d sends", len(got))
	}
	kernel.send(t, two)
	wantError(t, far.failure(), errFragment)
}

func TestPackMustEndWithAFrame(t *testing.T) {
	first, second := frame(1, 10), frame(2, 10)
	for cut := 1; cut <= len(second); cut++ {
		pack := slices.Concat(first, second[:cut])
		p, err := (&reassembler{packs: true}).add(bytes.Clone(pack))
		if whole := cut == len(second); errors.Is(err, errFragment) == whole || whole && !bytes.Equal(p.bytes, pack) {
			t.Errorf("with %d bytes of the second frame: got %d bytes, error %v", cut, len(p.bytes), err)
		}
	}
}
