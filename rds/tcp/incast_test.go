//go:build linux && !gords_portable

package tcp

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// senders are the links of one node, as its readers see them period after period.
type senders struct {
	incast  incast
	now     time.Time
	windows []receiveWindow
}

func newSenders(links int) *senders {
	return &senders{now: time.Unix(1, 0), windows: make([]receiveWindow, links)}
}

// traffic is what each of the first links brings in a period.
type traffic struct {
	links, bytes      int
	outOfOrder        uint32 // of 1,000 segments
	pathRTT, queueRTT time.Duration
}

// run lets the count of links settle, and returns the first link's bound.
func (s *senders) run(t traffic) int {
	for range 5 {
		s.now = s.now.Add(incastPeriod)
		for i := range s.windows[:t.links] {
			w := &s.windows[i]
			w.unreported = t.bytes
			w.update(&s.incast, s.now, &unix.TCPInfo{
				Data_segs_in: w.segments + 1000,
				Rcv_ooopack:  w.outOfOrder + t.outOfOrder,
				Min_rtt:      uint32(t.pathRTT.Microseconds()),
				Rcv_rtt:      uint32((t.pathRTT + t.queueRTT).Microseconds()),
				Rcv_mss:      1448,
			})
		}
	}
	return s.windows[0].bound
}

func TestWindowsAreBoundedOnlyByManyLinksAndLoss(t *testing.T) {
	const queued = 30 * time.Millisecond
	for name, c := range map[string]struct {
		traffic
		want int
	}{
		"no loss":   {traffic{links: 64, bytes: 1e6, queueRTT: queued}, 0},
		"some loss": {traffic{links: 64, bytes: 1e6, queueRTT: queued, outOfOrder: 50}, 0},
		"few links": {traffic{links: incastLinks - 1, bytes: 1e6, queueRTT: queued, outOfOrder: 500}, 0},
		"incast":    {traffic{links: 64, bytes: 1e6, queueRTT: queued, outOfOrder: 500}, 64 << 10},
		"a long path gets what it holds on top": {
			traffic{links: 64, bytes: 1e6, queueRTT: queued, outOfOrder: 500, pathRTT: 50 * time.Millisecond}, 64<<10 + 100_000,
		},
		"no window is under four segments": {traffic{links: 4096, bytes: 1e6, queueRTT: queued, outOfOrder: 500}, 4 * 1448},
	} {
		if got := newSenders(c.links).run(c.traffic); got != c.want {
			t.Errorf("%s: the bound is %d, want %d", name, got, c.want)
		}
	}
}

func TestAnIncastLastsWhileItsLinksAreBusy(t *testing.T) {
	busy := traffic{links: 64, bytes: 1e6, queueRTT: 30 * time.Millisecond}
	lossy, half, few, trickle := busy, busy, busy, busy
	lossy.outOfOrder, half.links, few.links, trickle.queueRTT = 500, 32, 2, time.Millisecond
	for name, c := range map[string]struct {
		then traffic
		want int
	}{
		"the loss ends":               {busy, 64 << 10},
		"half of the senders stop":    {half, 128 << 10},
		"most of the senders stop":    {few, 0},
		"the windows are hardly used": {trickle, 0},
	} {
		s := newSenders(64)
		s.run(lossy)
		if got := s.run(c.then); got != c.want {
			t.Errorf("%s: the bound is %d, want %d", name, got, c.want)
		}
	}
}
