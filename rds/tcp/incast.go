//go:build linux && !gords_portable

package tcp

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// When many senders overflow the network in front of a node, TCP lets some starve
// and spends the link on repeats. The node then bounds their receive windows, so
// that each keeps an equal part of incastQueue in the network's queue. Grants cannot
// do this: no socket is congested, and a kernel would not ask for them.

const (
	incastQueue = 4 << 20
	// An incast begins when there are incastLinks busy links and one of them gets over
	// a lossShare'th of its segments out of order. It ends when there are fewer.
	incastLinks = 8
	lossShare   = 16
	// A busy link brings busyBytes in a period and, if its window is bounded, uses a
	// quarter of that.
	busyBytes    = 64 << 10
	incastPeriod = 500 * time.Millisecond

	unboundedWindow = 1 << 30
)

// census is the busy links of one period.
type census struct {
	links int
	// pathRTT is the least round trip that any has seen, in microseconds. A link's
	// own includes the queue, if that has stood since the link came up.
	pathRTT uint32
}

func (c census) with(links int, rtt uint32) census {
	if links > 0 && (c.links == 0 || rtt < c.pathRTT) {
		c.pathRTT = rtt
	}
	c.links += links
	return c
}

// incast is what the links of a node know together. Its lock is a leaf.
type incast struct {
	mu                sync.Mutex
	active            bool
	periodEnd         time.Time
	current, previous census
}

// report is called at most once in a period for each link. It returns the links that
// share the queue, which are none unless there is an incast, and the period's end.
func (c *incast) report(now time.Time, busy, lossy bool, rtt uint32) (sharing census, next time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if late := now.Sub(c.periodEnd); late >= 0 {
		c.previous = c.current
		if late > 4*incastPeriod {
			c.previous = census{}
		}
		c.current, c.periodEnd = census{}, now.Add(incastPeriod)
	}
	if busy {
		c.current = c.current.with(1, rtt)
	}
	links := max(c.current.links, c.previous.links)
	c.active = links >= incastLinks && (c.active || lossy)
	if c.active {
		sharing = census{links, c.current.with(c.previous.links, c.previous.pathRTT).pathRTT}
	}
	return sharing, c.periodEnd
}

// receiveWindow is a link's side of that. Only the goroutine that reads uses it.
type receiveWindow struct {
	unreported int
	next       time.Time
	bound      int // or 0
	// As of the last report.
	at                   time.Time
	segments, outOfOrder uint32
}

// received is called for each read.
func (w *receiveWindow) received(l *link, bytes int) {
	before := w.unreported
	w.unreported += bytes
	if w.unreported/busyBytes == before/busyBytes {
		return
	}
	now := time.Now()
	if now.Before(w.next) {
		return
	}
	info, err := unix.GetsockoptTCPInfo(l.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return
	}
	// A bound is set anew in each period, because Linux's own tuning may have raised it.
	wasBounded, size := w.bound != 0, unboundedWindow
	w.update(&l.owner.incast, now, info)
	if w.bound != 0 {
		size = w.bound
		l.owner.handler.Count("tcp_window_bounded", 1)
	}
	if wasBounded || w.bound != 0 {
		_ = unix.SetsockoptInt(l.fd, unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, size) // without it, TCP shares as it can
	}
}

// update reports, and sets the bound. On top of its part of the queue a link gets what
// the path holds at its present rate, so that long paths are still filled.
func (w *receiveWindow) update(c *incast, now time.Time, info *unix.TCPInfo) {
	rate := float64(w.unreported) / float64(max(now.Sub(w.at).Microseconds(), 1))
	busy := 4*rate*float64(info.Rcv_rtt) >= float64(w.bound)
	lossy := info.Rcv_ooopack-w.outOfOrder > (info.Data_segs_in-w.segments)/lossShare
	sharing, next := c.report(now, busy, lossy, info.Min_rtt)
	*w = receiveWindow{next: next, at: now, segments: info.Data_segs_in, outOfOrder: info.Rcv_ooopack}
	if sharing.links > 0 {
		inPath := int(min(rate*float64(sharing.pathRTT), unboundedWindow/2))
		w.bound = max(incastQueue/sharing.links+inPath, 4*int(info.Rcv_mss))
	}
}
