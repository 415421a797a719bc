package attach

import (
	"bytes"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
)

func newRing(size int) (*producer, *consumer) {
	data, head, tail := make([]byte, size), new(atomic.Uint64), new(atomic.Uint64)
	return new(newProducer(data, head, tail)), new(newConsumer(data, head, tail))
}

func TestRingAgreesWithQueue(t *testing.T) {
	const size = 256
	rapid.Check(t, func(t *rapid.T) {
		p, c := newRing(size)
		var queue [][]byte
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				want := rapid.SliceOfN(rapid.Byte(), 0, size/2-frameSize).Draw(t, "body")
				if body := p.add(kindDatagram, len(want)); body != nil {
					copy(body, want)
					p.publish()
					queue = append(queue, want)
				} else if len(queue) == 0 {
					t.Fatalf("an empty ring has no room for %d bytes", len(want))
				}
			},
			"take": func(t *rapid.T) {
				k, body, err := c.peek()
				if err != nil || (k == 0) != (len(queue) == 0) || k != 0 && !bytes.Equal(body, queue[0]) {
					t.Fatalf("peek = %d, %x, %v with %x queued", k, body, err, queue)
				}
				if k != 0 {
					c.skip(body)
					c.publish()
					queue = queue[1:]
				}
			},
		})
	})
}

func TestLargestRecordTakesHalfTheRingAtMost(t *testing.T) {
	if size := recordSize(callSize + endpoint.MaxSegments*placeSize + wire.MaxPayload); 2*size > ringSize {
		t.Errorf("a record of %d bytes may not fit an empty ring", size)
	}
}

// If these values change after a release, so must layoutVersion.
func TestLayoutIsThatOfItsVersion(t *testing.T) {
	got := [...]int{layoutVersion, sharedSize, callSize, placeSize, departureSize, arrivalSize, int(opClose)}
	if want := [...]int{2, 5512760, 72, 24, 20, 40, 16}; got != want {
		t.Errorf("got %d, want %d", got, want)
	}
}

func FuzzRing(f *testing.F) {
	f.Add([]byte{3, 0, 0, 0, 2, 0, 0, 0, 'a', 'b', 'c'}, uint64(16), uint8(0))
	f.Add([]byte{0, 0, 0, 0, 1, 0, 0, 0}, uint64(1<<63), uint8(31))
	f.Fuzz(func(t *testing.T, content []byte, position uint64, start uint8) {
		const size = 256
		p, c := newRing(size)
		p.advance(int(start) * 8 % size)
		c.advance(p.offset)
		copy(c.data[c.offset:], content)
		c.peer.Store(position)
		for k, body, _ := c.peek(); k != 0; k, body, _ = c.peek() {
			if c.skip(body); c.position > 2*size {
				t.Fatal("read more than the ring holds")
			}
		}
		p.peer.Store(position)
		for p.add(kindDatagram, len(content)) != nil {
			if p.position > 4*size {
				t.Fatal("wrote on and on with a reader that stands still")
			}
		}
	})
}
