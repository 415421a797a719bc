//go:build linux && !gords_portable

package shm

import (
	"bytes"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
)

func newRing(size int) (*Producer, *Consumer) {
	data, head, tail := make([]byte, size), new(atomic.Uint64), new(atomic.Uint64)
	return new(NewProducer(data, head, tail)), new(NewConsumer(data, head, tail))
}

func TestRingAgreesWithQueue(t *testing.T) {
	const size = 256
	rapid.Check(t, func(t *rapid.T) {
		p, c := newRing(size)
		var queue [][]byte
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				want := rapid.SliceOfN(rapid.Byte(), 0, size/2-frameSize).Draw(t, "body")
				if body := p.Add(KindDatagram, len(want)); body != nil {
					copy(body, want)
					p.Publish()
					queue = append(queue, want)
				} else if len(queue) == 0 {
					t.Fatalf("an empty ring has no room for %d bytes", len(want))
				}
			},
			"take": func(t *rapid.T) {
				k, body, err := c.Peek()
				if err != nil || (k == 0) != (len(queue) == 0) || k != 0 && !bytes.Equal(body, queue[0]) {
					t.Fatalf("peek = %d, %x, %v with %x queued", k, body, err, queue)
				}
				if k != 0 {
					c.Skip(body)
					c.Publish()
					queue = queue[1:]
				}
			},
		})
	})
}

func TestLargestRecordTakesHalfTheRingAtMost(t *testing.T) {
	if size := RecordSize(CallSize + endpoint.MaxSegments*PlaceSize + wire.MaxPayload); 2*size > RingSize {
		t.Errorf("a record of %d bytes may not fit an empty ring", size)
	}
}

func FuzzRing(f *testing.F) {
	f.Add([]byte{3, 0, 0, 0, 2, 0, 0, 0, 'a', 'b', 'c'}, uint64(16), uint8(0))
	f.Add([]byte{0, 0, 0, 0, 1, 0, 0, 0}, uint64(1<<63), uint8(31))
	f.Fuzz(func(t *testing.T, content []byte, position uint64, start uint8) {
		const size = 256
		p, c := newRing(size)
		p.Advance(int(start) * 8 % size)
		c.Advance(p.offset)
		copy(c.data[c.offset:], content)
		c.peer.Store(position)
		for k, body, _ := c.Peek(); k != 0; k, body, _ = c.Peek() {
			if c.Skip(body); c.Position > 2*size {
				t.Fatal("read more than the ring holds")
			}
		}
		p.peer.Store(position)
		for p.Add(KindDatagram, len(content)) != nil {
			if p.Position > 4*size {
				t.Fatal("wrote on and on with a reader that stands still")
			}
		}
	})
}

func TestRoomEndsAtWhatIsUnreadAndAtTheEndOfTheRing(t *testing.T) {
	var head, tail atomic.Uint64
	data := make([]byte, 64)
	p, c := NewProducer(data, &head, &tail), NewConsumer(data, &head, &tail)
	wantRoom := func(want int) {
		t.Helper()
		if got := len(p.Room()); got != want {
			t.Fatalf("at %d there is room for %d bytes, want %d", p.Position, got, want)
		}
	}
	p.Add(KindDatagram, 16)
	wantRoom(40)
	copy(PutRecord(p.Room(), KindDatagram, 32), "second")
	p.Advance(40)
	wantRoom(0)
	p.Publish()

	_, first, _ := c.Peek()
	c.Skip(first)
	c.Publish()
	p.Add(KindDatagram, 0)
	wantRoom(16)
	if k, second, err := c.Peek(); k != KindDatagram || len(second) != 32 || string(second[:6]) != "second" {
		t.Errorf("the second record is %q of kind %d: %v", second, k, err)
	}
	tail.Store(1 << 40)
	p.Fits(40)
	wantRoom(0)
}
