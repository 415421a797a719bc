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
	"sync/atomic"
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
	roleRelay  role = "relay"
)

// job is the part of one process in a trial.
type job struct {
	Trial  trial
	Role   role
	Server netip.Addr
	Time   time.Duration
	// Host is 0 for the server, and counts the clients from 1.
	Host int
	// PEM is the certificate and key of both sides of a trial with TLS.
	PEM []byte
}

func (j job) serverAddress() string { return netip.AddrPortFrom(j.Server, port).String() }

func (j job) warmUp() time.Duration {
	if j.Trial.Condition == delayed {
		return 500 * time.Millisecond // for TCP's window to open
	}
	return min(j.Time/4, 100*time.Millisecond)
}

// The first byte of a message says what the server does with it.
const (
	swallow = iota
	echo
	warmedUp // echo, and start to count allocations and CPU time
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
	goAhead := make(chan struct{})
	go func() {
		if _, err := os.Stdin.Read([]byte{0}); err == nil {
			close(goAhead)
		}
		_, _ = io.Copy(io.Discard, os.Stdin)
		pprof.StopCPUProfile()
		os.Exit(0)
	}()
	if prefix := os.Getenv(profileEnv); prefix != "" {
		file, err := os.Create(prefix + "." + string(j.Role))
		if err != nil {
			return err
		}
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
	}
	s, err := j.run(goAhead)
	if err != nil {
		return err
	}
	s.PeakMemory = peakMemory()
	if err := json.NewEncoder(os.Stdout).Encode(s); err != nil {
		return err
	}
	select {} // the other side may still need this one
}

func ready() { fmt.Println("ready") }

func (j job) run(goAhead <-chan struct{}) (sample, error) {
	if j.Role == roleRelay {
		return sample{}, relay()
	}
	if j.Role != roleServer {
		ready()
	}
	switch w := j.Trial.Work; {
	case w == fanIn || w == idle:
		return j.runMany()
	case w == localPairs || w == linkedPairs || w == ownPeers:
		return j.runPairs()
	case w.movesRanges():
		return j.runRanges()
	case w == idleStreams:
		return j.runIdleStreams()
	case w == incast && j.Role == roleServer:
		return j.readIncast()
	case w == incast:
		<-goAhead // traffic would slow the start of the other senders
	case w == herd && j.Role == roleServer:
		return j.serveHerd()
	case w == eightStreams:
		return j.runStreams()
	case w == timedCall || w == timedCalls:
		return j.runCalls()
	}
	open := map[peer]func(job) (channel, error){
		plainTCP: openTCP, plainTLS: openTCP, unixDatagram: openUnix, gordsStream: openStream, natsCore: openNATS,
	}[j.Trial.Peer]
	if open == nil {
		open = openGords
	}
	c, err := open(j)
	switch w := j.Trial.Work; {
	case err != nil:
		return sample{}, err
	case j.Role == roleServer:
		return serve(c, make([]byte, j.Trial.Size), new(usage))
	case w == roundTrip:
		return j.timeRoundTrips(c)
	case w == pacedEcho || w == herd:
		return j.pace(c)
	case w == openLoop:
		return j.offerLoad(c)
	case w == incast:
		_, err := pour(c, make([]byte, j.Trial.Size), time.Hour, finished)
		return sample{}, err
	}
	return j.timeStream(c)
}

// usage is what a server had used when it was warmed up.
type usage struct{ allocations, cpu atomic.Int64 }

func serve(c channel, buf []byte, before *usage) (sample, error) {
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
			before.allocations.Store(int64(allocations()))
			before.cpu.Store(int64(cpuTime()))
		}
		if err := c.send(message); err != nil {
			return sample{}, err
		}
		if kind == finished {
			cpu := micros(cpuTime() - time.Duration(before.cpu.Load()))
			return sample{CPU: cpu, Allocations: allocations() - float64(before.allocations.Load())}, nil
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
	return summarize(times), exchange(c, buf, finished)
}

// summarize sorts times, of which there is at least one.
func summarize(times []time.Duration) sample {
	slices.Sort(times)
	var total time.Duration
	for _, t := range times {
		total += t
	}
	return sample{Micros: micros(total) / float64(len(times)), P50: micros(times[len(times)/2]), P99: micros(times[len(times)*99/100])}
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// timeStream stops the clock when the server has read all.
func (j job) timeStream(c channel) (sample, error) {
	buf := make([]byte, j.Trial.Size)
	for i := 1; i < len(buf); i += 4096 {
		buf[i] = 1 // untouched pages would all be one page of zeros
	}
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
