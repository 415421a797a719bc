//go:build linux && !gords_portable

package main

import (
	"context"
	"net/netip"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

var manyRegions, manyPeers = largeSize()

// largeSize is a tenth under the race detector, which slows JSON down as much.
func largeSize() (regions, peers int) {
	if build, ok := debug.ReadBuildInfo(); ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return 10_000, 100
	}
	return 100_000, 1000
}

// largeNode has many regions and real peers, and one of them pings it all the time.
type largeNode struct {
	addr       netip.Addr
	roundTrips atomic.Int64
	slowest    atomic.Int64 // nanoseconds
}

func startLargeNode(tb testing.TB) *largeNode {
	addrs := testnet.Addrs(tb, 1+manyPeers)
	n := &largeNode{addr: addrs[manyPeers]}
	_, hub := listen(tb, n.addr, &rds.Config{MaxRegions: 2 * manyRegions})
	memory, err := rds.Alloc(64)
	must(tb, err)
	for range manyRegions {
		_, err := hub.Register(rds.Region{Data: memory, Access: rds.RemoteRead})
		must(tb, err)
	}
	var peer *rds.Socket
	for _, addr := range addrs[:manyPeers] {
		_, peer = listen(tb, addr, &rds.Config{Transport: rds.TransportTCP})
		must(tb, ping(tb.Context(), peer, n.addr))
	}

	var pinging sync.WaitGroup
	tb.Cleanup(pinging.Wait)
	pinging.Go(func() {
		for ctx := tb.Context(); ctx.Err() == nil; n.roundTrips.Add(1) {
			began := time.Now()
			if err := ping(ctx, peer, n.addr); err != nil && ctx.Err() == nil {
				tb.Error(err)
				return
			}
			n.slowest.Store(max(n.slowest.Load(), int64(time.Since(began))))
			time.Sleep(100 * time.Microsecond) // to leave rds-info a core
		}
	})
	return n
}

func ping(ctx context.Context, s *rds.Socket, addr netip.Addr) error {
	ctx, cancel := context.WithTimeout(ctx, testnet.Patience)
	defer cancel()
	if err := s.SendMsg(ctx, &rds.Message{Addr: rds.Addr{IP: addr}}); err != nil {
		return err
	}
	return s.RecvMsg(ctx, &rds.Message{})
}

func TestLargeNodeAnswersInFullWhileTrafficGoesOn(t *testing.T) {
	if !isolated(t) {
		return
	}
	n := startLargeNode(t)
	var out string
	var status int
	var during int64
	testnet.WaitFor(t, "a run in which the node is not starved of CPU", func() bool {
		before := n.roundTrips.Load()
		out, status = rdsInfo(t, "--only", n.addr.String(), "-mnc")
		during = n.roundTrips.Load() - before
		return !strings.Contains(out, "is frozen")
	})

	var keys []string
	for line := range strings.Lines(out) {
		if strings.Contains(line, " software ") {
			keys = append(keys, strings.Fields(line)[1])
		}
	}
	slices.Sort(keys)
	regions, peers := len(slices.Compact(keys)), strings.Count(out, "-C-\n")
	if status != 0 || regions != manyRegions || peers != manyPeers {
		t.Errorf("status %d, %d regions and %d peers:\n%s", status, regions, peers, out[max(len(out)-2000, 0):])
	}
	if resets := regexp.MustCompile(`conn_reset +\d+`).FindString(out); during < 10 || !strings.HasSuffix(resets, " 0") {
		t.Errorf("%d round trips meanwhile, and %q", during, resets)
	}
}

// BenchmarkLargeNode times whole runs of the command, and reports the slowest
// round trip that the node served meanwhile. Its first line is the baseline for that.
func BenchmarkLargeNode(b *testing.B) {
	n := startLargeNode(b)
	for _, flags := range []string{"--version", "-a", "-m", "-m --json"} {
		b.Run(flags, func(b *testing.B) {
			n.slowest.Store(0)
			for b.Loop() {
				must(b, role("rds-info", append(strings.Fields(flags), "--only", n.addr.String())...).Run())
			}
			b.ReportMetric(float64(n.slowest.Load())/1e6, "slowest-ms")
		})
	}
}
