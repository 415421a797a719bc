package main

import (
	"context"
	"errors"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/rds"
)

// The trials that only gords runs: many peers and sockets.

// idleTime spans three heartbeats.
const idleTime = 9 * time.Second

func (j job) runMany() (sample, error) {
	if j.Role == roleServer {
		return j.serveMany()
	}
	channels := make([]*msgChannel, manyPeers)
	ip := j.Server
	for i := range channels {
		ip = ip.Next()
		var err error
		if channels[i], err = listenGords(j, ip); err != nil {
			return sample{}, err
		}
	}
	pourAll := func(d time.Duration, last byte) (total int, err error) {
		var pouring sync.WaitGroup
		counts, errs := make([]int, manyPeers), make([]error, manyPeers)
		end := time.Now().Add(d)
		for i, c := range channels {
			pouring.Go(func() { counts[i], errs[i] = pour(c, make([]byte, j.Trial.Size), time.Until(end), last) })
		}
		pouring.Wait()
		for _, count := range counts {
			total += count
		}
		return total, errors.Join(errs...)
	}
	if _, err := pourAll(j.warmUp(), echo); err != nil {
		return sample{}, err
	}
	start := time.Now()
	count, err := pourAll(j.Time, finished)
	return sample{Rate: float64(count) / time.Since(start).Seconds(), Count: count}, err
}

func (j job) serveMany() (sample, error) {
	c, err := listenGords(j, j.Server)
	if err != nil {
		return sample{}, err
	}
	alone := memoryInUse()
	ready()
	buf := make([]byte, j.Trial.Size)
	for left := manyPeers; left > 0; {
		message, err := c.recv(buf)
		if err == nil && message[0] != swallow {
			c.out.Addr = c.in.Addr
			err = c.send(message)
		}
		if err != nil {
			return sample{}, err
		}
		if message[0] == finished {
			left--
		}
	}
	if j.Trial.Work != idle {
		return sample{}, nil
	}

	// The program waits in a receive, as an idle server does.
	ctx, cancel := context.WithTimeout(context.Background(), idleTime)
	defer cancel()
	before := cpuTime()
	if err := c.socket.RecvMsg(ctx, &c.in); !errors.Is(err, context.DeadlineExceeded) {
		return sample{}, errors.Join(errors.New("the node was not idle"), err)
	}
	share := float64(cpuTime()-before) / float64(idleTime)
	return sample{CoreShare: share, PeerMemory: (memoryInUse() - alone) / manyPeers}, nil
}

func memoryInUse() float64 {
	runtime.GC()
	runtime.GC() // pools let go in the second
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapInuse + stats.StackInuse)
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it cannot fail for ourselves
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// runPairs has two goroutines drive a pair of sockets each. The pairs share their nodes,
// unless they are apart. Those with their own peers share only one, and send both ways.
func (j job) runPairs() (sample, error) {
	if j.Role == roleServer {
		ready()
		return sample{}, nil
	}
	burst, ip, directions := 1, j.Server, 1
	var pairs [2][2]*msgChannel
	for i := range pairs {
		if j.Trial.Peer == gordsApart {
			ip = ip.Next().Next().Next()
		}
		hosts := [2]netip.Addr{ip, ip}
		if j.Trial.Work != localPairs {
			burst, hosts[1] = 64, ip.Next()
		}
		if j.Trial.Work == ownPeers {
			directions = 2
			if i > 0 {
				hosts[1] = hosts[1].Next()
			}
		}
		for end, host := range hosts {
			s, err := (&rds.Config{Transport: rds.TransportTCP}).Listen(rds.Addr{IP: host}.String())
			if err != nil {
				return sample{}, err
			}
			pairs[i][end] = &msgChannel{socket: s}
		}
		pairs[i][0].out.Addr, pairs[i][1].out.Addr = pairs[i][1].socket.Addr(), pairs[i][0].socket.Addr()
	}
	return j.timeLoops(len(pairs), func(i int) func() (int, error) {
		buf := make([]byte, j.Trial.Size, 256) // on cache lines of its own
		return func() (count int, err error) {
			for ; count < 256 && err == nil; count += burst {
				from := count / burst % directions
				for n := 0; n < burst && err == nil; n++ {
					err = pairs[i][from].send(buf)
				}
				for n := 0; n < burst && err == nil; n++ {
					_, err = pairs[i][1-from].recv(buf)
				}
			}
			return count, err
		}
	})
}

// timeLoops returns the rate of goroutines that each repeat a step of their own, which
// says how much it has done.
func (j job) timeLoops(goroutines int, stepOf func(int) func() (int, error)) (s sample, err error) {
	for _, d := range []time.Duration{j.warmUp(), j.Time} {
		var running sync.WaitGroup
		var total atomic.Int64
		errs, start := make([]error, goroutines), time.Now()
		for i := range goroutines {
			running.Go(func() {
				var count, n int
				var err error
				for step := stepOf(i); err == nil && time.Since(start) < d; count += n {
					n, err = step()
				}
				errs[i] = err
				total.Add(int64(count))
			})
		}
		running.Wait()
		s, err = sample{Rate: float64(total.Load()) / time.Since(start).Seconds()}, errors.Join(err, errors.Join(errs...))
	}
	return s, err
}
