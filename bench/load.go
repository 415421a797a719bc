package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// The trials whose requests come at a set rate.

// leastRequests gives the 99th percentile of an open loop ten requests above it.
const leastRequests = 1000

func (w work) costsCPU() bool { return w == pacedEcho || w == herd }

// pace makes round trips at a steady rate, for the server to measure what they cost it.
func (j job) pace(c channel) (sample, error) {
	period, buf := 100*time.Microsecond, make([]byte, j.Trial.Size)
	if j.Trial.Work == herd {
		period = time.Millisecond
	}
	var count int
	for _, phase := range []struct {
		time time.Duration
		last byte
	}{{j.warmUp(), warmedUp}, {j.Time, finished}} {
		count = 1
		for start := time.Now(); time.Since(start) < phase.time; count++ {
			next := time.Now().Add(period)
			if err := exchange(c, buf, echo); err != nil {
				return sample{}, err
			}
			for time.Now().Before(next) { // sleeping is too coarse
			}
		}
		if err := exchange(c, buf, phase.last); err != nil {
			return sample{}, err
		}
	}
	return sample{Count: count}, nil
}

// offerLoad sends requests at random times, whatever becomes of their replies. Each is
// timed from when it was due, so a sender that falls behind counts against its library.
func (j job) offerLoad(c channel) (sample, error) {
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1) // the sender keeps one while it sleeps
	buf := make([]byte, j.Trial.Size)
	if err := exchange(c, buf, echo); err != nil {
		return sample{}, err
	}
	start, sent := time.Now(), make(chan error, 1)
	go func() { sent <- j.sendAtRandom(c, start) }()
	times := make([]time.Duration, 0, 2*int(j.Time.Seconds()*float64(j.Trial.Load)))
	for {
		reply, err := c.recv(buf)
		if err != nil {
			return sample{}, err
		}
		// The last request counts in any case, since the sender may never get past the warm-up.
		due := time.Duration(binary.BigEndian.Uint64(reply[1:]))
		if due > j.warmUp() || reply[0] == finished {
			times = append(times, time.Since(start)-due)
		}
		if reply[0] == finished {
			return summarize(times), <-sent
		}
	}
}

func (j job) sendAtRandom(c channel, start time.Time) error {
	runtime.LockOSThread() // Go's own timers are too coarse
	err := unix.Prctl(unix.PR_SET_TIMERSLACK, 1, 0, 0, 0)
	buf := make([]byte, j.Trial.Size)
	buf[0] = echo
	for due := time.Duration(0); err == nil && buf[0] != finished; {
		due += time.Duration(rand.ExpFloat64() * float64(time.Second) / float64(j.Trial.Load))
		now := time.Since(start)
		for ; now < due; now = time.Since(start) {
			pause := unix.NsecToTimespec(int64(due - now))
			if err := unix.Nanosleep(&pause, nil); err != nil && !errors.Is(err, unix.EINTR) {
				return err
			}
		}
		if now > j.warmUp()+j.Time {
			buf[0] = finished
		}
		binary.BigEndian.PutUint64(buf[1:], uint64(due))
		err = c.send(buf)
	}
	return err
}

// drawLoadChart returns an SVG image of p50 and p99 against the offered load, on logarithmic axes.
func (r results) drawLoadChart() []byte {
	const left, right, top, bottom, fastest, decades = 70, chartWidth - 150, 40, 400, 10.0, 5
	x := func(load int) float64 {
		return left + (right-left)*math.Log(float64(load)/float64(loads[0]))/math.Log(float64(loads[len(loads)-1])/float64(loads[0]))
	}
	y := func(micros float64) float64 {
		return bottom - (bottom-top)*min(max(math.Log10(micros/fastest), 0), decades)/decades
	}
	var body bytes.Buffer
	fmt.Fprint(&body, `<text x="12" y="22" font-weight="bold">64 B round trip against the offered load: p50 (solid) and p99 (dashed)</text>`+"\n")
	for decade := range decades + 1 {
		level := fastest * math.Pow10(decade)
		fmt.Fprintf(&body, `<path d="M%d %.1fH%d" stroke="#ddd"/><text x="%d" y="%.1f" text-anchor="end">%v</text>`+"\n",
			left, y(level), right, left-8, y(level)+4, time.Duration(level)*time.Microsecond)
	}
	for _, load := range loads {
		fmt.Fprintf(&body, `<text x="%.1f" y="%d" text-anchor="middle">%d k/s</text>`+"\n", x(load), bottom+20, load/1000)
	}
	for i, p := range loadedPeers {
		colour := []string{"#1f77b4", "#d95f02", "#666"}[i]
		fmt.Fprintf(&body, `<text x="%d" y="%d" fill="%s" font-weight="bold">%s</text>`+"\n", right+30, top+10+i*rowHeight, colour, p)
		for dash, m := range []metric{p50Time, p99Time} {
			fmt.Fprintf(&body, `<polyline fill="none" stroke="%s" stroke-width="2" stroke-dasharray="6 %d" points="`, colour, 4*dash)
			for _, load := range loads {
				if value := r.median(offered.at(load).with(p), m); !math.IsNaN(value) {
					fmt.Fprintf(&body, "%.1f,%.1f ", x(load), y(value))
				}
			}
			fmt.Fprint(&body, `"/>`+"\n")
		}
	}
	return svg(bottom+36, &body)
}
