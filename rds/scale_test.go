//go:build linux && !gords_portable

package rds_test

import (
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// scaleConfig has a TCP port of its own, so that no test's node is at a manyPeer.
var scaleConfig = rds.Config{Transport: rds.TransportTCP, Port: 16399}

func manyPeer(i int) rds.Addr {
	return rds.Addr{IP: netip.AddrFrom4([4]byte{127, 254, byte(i / 250), byte(1 + i%250)}), Port: 4000}
}

func scaleSocket(b *testing.B, addr rds.Addr) *rds.Socket {
	s, err := scaleConfig.Listen(addr.String())
	must(b, err)
	must(b, s.SetLinger(0))
	return s
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func memoryInUse() float64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return float64(m.HeapInuse + m.StackInuse)
}

// BenchmarkAbsentPeers has a datagram wait for each of 10,000 peers. One iteration takes 20 s.
func BenchmarkAbsentPeers(b *testing.B) {
	const peers, settle, window = 10_000, 10 * time.Second, 10 * time.Second
	for b.Loop() {
		s, before := scaleSocket(b, rds.Addr{IP: testnet.Addr(b)}), memoryInUse()
		for i := range peers {
			must(b, s.SendMsg(b.Context(), &rds.Message{Addr: manyPeer(i), Data: []byte("x")}))
		}
		time.Sleep(settle)
		b.ReportMetric((memoryInUse()-before)/peers/1024, "KiB/peer")
		cpu := cpuTime(b)
		time.Sleep(window)
		b.ReportMetric(100*float64(cpuTime(b)-cpu)/float64(window), "%core")

		back, began := scaleSocket(b, manyPeer(peers/2)), time.Now()
		must(b, back.SendMsg(b.Context(), &rds.Message{Addr: s.Addr()}))
		must(b, back.RecvMsg(b.Context(), &rds.Message{}))
		b.ReportMetric(time.Since(began).Seconds()*1000, "ms/return")
		_, _ = back.Close(), s.Close()
	}
}

// BenchmarkTenfold reports how much more CPU it takes to queue datagrams for absent
// peers and close their sockets, with ten times as many of one thing.
func BenchmarkTenfold(b *testing.B) {
	const few = 300
	node, err := rds.NewNode(testnet.Addr(b).String(), &scaleConfig)
	must(b, err)
	defer node.Close()
	cost := func(sockets, peers, backlog int) time.Duration {
		runtime.GC()
		began, all := cpuTime(b), make([]*rds.Socket, sockets)
		for i := range all {
			all[i] = scaleSocket(b, rds.Addr{IP: node.IP()})
			for n := range peers * backlog {
				must(b, all[i].SendMsg(b.Context(), &rds.Message{Addr: manyPeer(n % peers), Flags: rds.Notify}))
			}
		}
		for _, s := range all {
			_ = s.Close() // nothing was delivered
		}
		return cpuTime(b) - began
	}
	for name, of := range map[string]func(int) time.Duration{
		"sockets": func(n int) time.Duration { return cost(n, 1, 10) },
		"peers":   func(n int) time.Duration { return cost(1, n, 10) },
		"backlog": func(n int) time.Duration { return cost(1, 1, 10*n) },
	} {
		b.Run(name, func(b *testing.B) {
			of(10 * few)
			var small, large time.Duration
			for b.Loop() {
				small, large = small+of(few), large+of(10*few)
			}
			b.ReportMetric(float64(large)/float64(small), "times")
		})
	}
}
