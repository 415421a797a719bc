//go:build linux && !gords_portable

package stress

import (
	"cmp"
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

const (
	// Round trips are kept to two digits, and longer ones count as longestRoundTrip.
	longestRoundTrip = time.Hour
	roundTripDigits  = 2
	histogramRows    = 16
	// rememberedKeys bounds the key-o-meter's memory.
	rememberedKeys = 1 << 20
)

// counts are the sums of a stretch of time.
type counts struct {
	// These count requests, bytes of datagrams, and bytes of RDMA.
	sent, received, acked uint64
	bytes                 uint64
	rdmaIn, rdmaOut       uint64

	sendTime, roundTripTime time.Duration
}

func (c *counts) add(more *counts) {
	c.sent += more.sent
	c.received += more.received
	c.acked += more.acked
	c.bytes += more.bytes
	c.rdmaIn += more.rdmaIn
	c.rdmaOut += more.rdmaOut
	c.sendTime += more.sendTime
	c.roundTripTime += more.roundTripTime
}

// sample is what a task did in one step.
type sample struct {
	counts
	roundTrips []time.Duration
	keys       []issuedKey
}

type issuedKey struct {
	key uint32
	at  time.Duration
}

// tally is counts with the distribution of their round trips.
type tally struct {
	counts
	// roundTrips is in nanoseconds, and nil until there is one.
	roundTrips *hdrhistogram.Histogram
	// rows[i] counts those from 2^i to 2^(i+1) µs. The ends take what lies beyond.
	rows [histogramRows]uint64
}

func (t *tally) histogram() *hdrhistogram.Histogram {
	if t.roundTrips == nil {
		t.roundTrips = hdrhistogram.New(1, int64(longestRoundTrip), roundTripDigits)
	}
	return t.roundTrips
}

func (t *tally) record(roundTrip time.Duration) {
	t.acked++
	t.roundTripTime += roundTrip
	_ = t.histogram().RecordValue(int64(min(roundTrip, longestRoundTrip))) // fails only out of range
	t.rows[min(bits.Len64(uint64(roundTrip/time.Microsecond)|1)-1, histogramRows-1)]++
}

func (t *tally) add(more *tally) {
	t.counts.add(&more.counts)
	if more.roundTrips != nil {
		t.histogram().Merge(more.roundTrips)
	}
	for i, n := range more.rows {
		t.rows[i] += n
	}
}

func (t *tally) reset() {
	*t = tally{roundTrips: t.roundTrips}
	if t.roundTrips != nil {
		t.roundTrips.Reset()
	}
}

// meter passes a task's samples to the reporter.
type meter struct {
	mu    sync.Mutex
	tally tally
	keys  []issuedKey
}

// add takes the sample, and empties it.
func (m *meter) add(s *sample) {
	m.mu.Lock()
	m.tally.counts.add(&s.counts)
	for _, roundTrip := range s.roundTrips {
		m.tally.record(roundTrip)
	}
	m.keys = append(m.keys, s.keys...)
	m.mu.Unlock()
	*s = sample{roundTrips: s.roundTrips[:0], keys: s.keys[:0]}
}

// drain moves everything to sum and keys.
func (m *meter) drain(sum *tally, keys []issuedKey) []issuedKey {
	m.mu.Lock()
	defer m.mu.Unlock()
	sum.add(&m.tally)
	m.tally.reset()
	keys = append(keys, m.keys...)
	m.keys = m.keys[:0]
	return keys
}

// keyOMeter finds keys that the stack issues more than once. The sooner one
// comes back, the likelier a late operation hits another request's memory.
type keyOMeter struct {
	Issued uint64 `json:"issued"`
	Reused uint64 `json:"reused"`
	// Soonest is the shortest time between two issues of a key.
	Soonest       time.Duration `json:"-"`
	SoonestMicros float64       `json:"soonest_reuse_us"`
	issuedAt      map[uint32]time.Duration
}

func (k *keyOMeter) add(keys []issuedKey) {
	slices.SortFunc(keys, func(a, b issuedKey) int { return cmp.Compare(a.at, b.at) })
	for _, issued := range keys {
		if k.issuedAt == nil || len(k.issuedAt) == rememberedKeys {
			k.issuedAt = map[uint32]time.Duration{}
		}
		k.Issued++
		if before, reused := k.issuedAt[issued.key]; reused {
			if gap := (issued.at - before).Abs(); k.Reused == 0 || gap < k.Soonest {
				k.Soonest, k.SoonestMicros = gap, micros(gap)
			}
			k.Reused++
		}
		k.issuedAt[issued.key] = issued.at
	}
}
