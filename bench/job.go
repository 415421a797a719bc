package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// jobEnv makes this program one side of a trial.
	jobEnv = "GORDS_BENCH_JOB"
	// profileEnv is a file name prefix for CPU profiles of each side.
	profileEnv = "GORDS_BENCH_PROFILE"

	port = 4000
)

type role string

const (
	roleServer role = "server"
	roleClient role = "client"
	roleHog    role = "hog"
)

// job is the part of one process in a trial.
type job struct {
	Trial  trial
	Role   role
	Server netip.Addr
	Time   time.Duration
}

func (j job) serverAddress() string { return netip.AddrPortFrom(j.Server, port).String() }

func (j job) warmUp() time.Duration { return min(j.Time/4, 100*time.Millisecond) }

// The first byte of a message says what the server does with it.
const (
	swallow = iota
	echo
	warmedUp // echo, and start to count allocations
	finished // echo, and report
)

// channel carries messages to and from the other process.
type channel interface {
	send(message []byte) error
	// recv may return the message in buf or in memory of its own.
	recv(buf []byte) ([]byte, error)
}

// streamer is a channel that has a faster way than send to send many messages.
type streamer interface {
	stream(message []byte, count int) error
}

func runJob(encoded string) error {
	var j job
	if err := json.Unmarshal([]byte(encoded), &j); err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	if prefix := os.Getenv(profileEnv); prefix != "" && j.Role != roleHog {
		file, err := os.Create(prefix + "." + string(j.Role))
		if err != nil {
			return err
		}
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
	}
	s, err := j.run()
	if err != nil {
		return err
	}
	pprof.StopCPUProfile()
	s.PeakMemory = peakMemory()
	if err := json.NewEncoder(os.Stdout).Encode(s); err != nil {
		return err
	}
	select {} // the other side may still need this one
}

func ready() { fmt.Println("ready") }

func (j job) run() (sample, error) {
	if j.Role != roleServer {
		ready()
	}
	switch {
	case j.Role == roleHog:
		for {
			_ = time.Now()
		}
	case j.Trial.Work == fanIn || j.Trial.Work == idle:
		return j.runMany()
	case j.Trial.Work == register:
		return j.runRegister()
	}
	open := map[peer]func(job) (channel, error){plainTCP: openTCP, natsCore: openNATS, grpcStream: openGRPC}[j.Trial.Peer]
	if open == nil {
		open = openGords
	}
	c, err := open(j)
	switch {
	case err != nil:
		return sample{}, err
	case j.Role == roleServer:
		return serve(c, make([]byte, j.Trial.Size))
	case j.Trial.Work == roundTrip:
		return j.timeRoundTrips(c)
	}
	return j.timeStream(c)
}

func serve(c channel, buf []byte) (sample, error) {
	var before float64
	for {
		message, err := c.recv(buf)
		if err != nil {
			return sample{}, err
		}
		kind := message[0]
		if kind == swallow {
			continue
		}
		if kind == warmedUp {
			before = allocations()
		}
		if err := c.send(message); err != nil {
			return sample{}, err
		}
		if kind == finished {
			return sample{Allocations: allocations() - before}, nil
		}
	}
}

// exchange sends a message of the given kind and waits for its echo.
func exchange(c channel, buf []byte, kind byte) error {
	buf[0] = kind
	if err := c.send(buf); err != nil {
		return err
	}
	_, err := c.recv(buf)
	buf[0] = swallow
	return err
}

func (j job) timeRoundTrips(c channel) (sample, error) {
	buf, times := make([]byte, j.Trial.Size), make([]time.Duration, 0, j.Time/time.Microsecond)
	var total time.Duration
	for _, limit := range []time.Duration{j.warmUp(), j.Time} {
		times, total = times[:0], 0
		for start := time.Now(); total < limit; {
			if err := exchange(c, buf, echo); err != nil {
				return sample{}, err
			}
			now := time.Since(start)
			times, total = append(times, now-total), now
		}
	}
	slices.Sort(times)
	s := sample{Micros: micros(total) / float64(len(times)), P99: micros(times[len(times)*99/100])}
	return s, exchange(c, buf, finished)
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// timeStream stops the clock when the server has read all.
func (j job) timeStream(c channel) (sample, error) {
	buf := make([]byte, j.Trial.Size)
	if _, err := pour(c, buf, j.warmUp(), warmedUp); err != nil {
		return sample{}, err
	}
	before, start := allocations(), time.Now()
	count, err := pour(c, buf, j.Time, finished)
	return sample{Rate: float64(count) / time.Since(start).Seconds(), Count: count, Allocations: allocations() - before}, err
}

// pour sends for a while, then exchanges a message of the kind last.
func pour(c channel, buf []byte, d time.Duration, last byte) (count int, err error) {
	run := max(4, (64<<10)/len(buf)) // between looks at the clock
	fast, _ := c.(streamer)
	for start := time.Now(); err == nil && time.Since(start) < d; count += run {
		if fast != nil {
			err = fast.stream(buf, run)
			continue
		}
		for i := 0; i < run && err == nil; i++ {
			err = c.send(buf)
		}
	}
	if err != nil {
		return count, err
	}
	return count, exchange(c, buf, last)
}

func allocations() float64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.Mallocs)
}

func peakMemory() float64 {
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	kibibytes, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
	peak, _ := strconv.ParseFloat(kibibytes, 64)
	return peak * 1024
}
