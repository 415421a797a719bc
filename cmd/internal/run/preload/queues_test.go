//go:build linux && !gords_portable

package preload

import (
	"math/rand/v2"
	"testing"
	"unsafe"
)

// A program may write anything to the memory, as through a stray pointer.
func TestScribblesStayWithinBounds(t *testing.T) {
	q, err := NewQueues()
	if err != nil {
		t.Fatal(err)
	}
	defer q.Close()
	seed := rand.Uint64()
	t.Log("seed", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	for range 200 {
		for i := range unsafe.Offsetof(q.shared.Sends) {
			q.mapping[i] = byte(random.Uint32())
		}
		for i := range q.shared.Sends.Slots {
			s := &q.shared.Sends.Slots[i]
			s.Older, s.Size, s.NameSize = random.Uint32N(slots+2), random.Uint32(), random.Uint32()
		}
		if sends := q.TakeSends(); len(sends) > slots {
			t.Fatalf("took %d sends from %d slots", len(sends), slots)
		}
		q.ReleaseSends()
		q.Grant(1000)
		if credit := outCredit.of(q.shared.Outbox.Load()); credit > 1000 {
			t.Fatalf("the credit is %d, want 1000 at most", credit)
		}
		q.Offer([]Slot{1, 2}, 0, false, true)
		q.shared.Inbox.Store(random.Uint64())
		if taken, _ := q.Recall(); taken > 2 {
			t.Fatalf("%d of 2 datagrams were taken", taken)
		}
	}
}
