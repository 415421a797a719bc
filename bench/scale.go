package main

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/rds"
)

// The trials that only gords runs: many peers, and many regions.

const (
	liveRegions = 100_000
	// idleTime spans three heartbeats.
	idleTime = 9 * time.Second
)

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

func (j job) runRegister() (sample, error) {
	if j.Role == roleServer {
		ready()
		return sample{}, nil
	}
	c, err := listenGords(j, j.Server)
	if err != nil {
		return sample{}, err
	}
	memory, err := rds.Alloc(j.Trial.Size)
	region := rds.Region{Data: memory, Access: rds.RemoteWrite, UseOnce: true}
	for i := 0; i < liveRegions && err == nil; i++ {
		_, err = c.socket.Register(region)
	}
	count, start := 0, time.Now()
	for ; err == nil && (count%1024 != 0 || time.Since(start) < j.Time); count++ {
		var cookie rds.Cookie
		if cookie, err = c.socket.Register(region); err == nil {
			err = c.socket.Unregister(cookie)
		}
	}
	return sample{Micros: micros(time.Since(start)) / float64(count)}, err
}
