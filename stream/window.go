package stream

import "time"

const (
	// However short the link, a window grows to cachedWindow if it is read within briskLap.
	// Beyond that it must be read within fastLap: a queue that the link does not need only
	// pushes its bytes out of the processor's cache, and every stream adds its own.
	cachedWindow      = 512 << 10
	briskLap, fastLap = 20 * time.Millisecond, 500 * time.Microsecond
)

// window is how far the peer may write. It doubles when a whole one has been read within
// a few round trips. So it follows the rate and the length of the link, and not the
// size of reads, and a slow link or reader does not make a long queue.
type window struct {
	// These are offsets in the peer's bytes.
	received, consumed, granted uint64
	size                        uint64

	// The present lap began at that offset and time.
	lapStart uint64
	lapAt    time.Duration
	// A byte beyond mark, unless that is 0, answers the grant that was made at markedAt.
	mark                uint64
	markedAt, roundTrip time.Duration
}

func (w *window) receive(n int, now func() time.Duration) {
	if w.received == 0 {
		w.lapAt = now()
	}
	w.received += uint64(n)
	if w.mark != 0 && w.received > w.mark {
		if took := now() - w.markedAt; w.roundTrip == 0 || took < w.roundTrip {
			w.roundTrip = took
		}
		w.mark = 0
	}
}

// consume notes that n bytes were read, and returns the limit to grant, or 0.
func (w *window) consume(n int, clock func() time.Duration) (grant uint64) {
	w.consumed += uint64(n)
	step := max(w.size/4, min(w.size, cachedWindow)/2) // each grant costs a write
	if w.granted-w.consumed > w.size-step {
		return 0
	}
	now := clock()
	if w.consumed-w.lapStart >= w.size*3/4 { // which is on its way at the least
		if lap := now - w.lapAt; lap <= max(2*w.roundTrip, fastLap) || lap <= briskLap && w.size < cachedWindow {
			w.size = min(2*w.size, maxWindow)
		}
		w.lapStart, w.lapAt = w.consumed, now
	}
	if w.mark == 0 {
		w.mark, w.markedAt = w.granted, now
	}
	w.granted = w.consumed + w.size
	return w.granted
}
