package main

import (
	"context"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gords/gords/internal/testnet"
	"github.com/gords/gords/rds"
)

// The first byte of a datagram tells the mirror what to do.
const (
	swallow = iota
	echo
	// flood asks for floodCount datagrams.
	flood
)

const (
	roundTrips = 5000
	floodCount = 500_000
)

// mirror is the far end of the benchmark, always on an embedded node.
func mirror(args []string) error {
	s, err := rds.Listen(args[0])
	m := rds.Message{Data: make([]byte, 64)}
	for err == nil {
		if err = s.RecvMsg(context.Background(), &m); err != nil {
			break
		}
		for n := [...]int{swallow: 0, echo: 1, flood: floodCount}[m.Data[0]]; n > 0 && err == nil; n-- {
			err = s.SendMsg(context.Background(), &m)
		}
	}
	return err
}

type probe struct {
	b      *testing.B
	socket *rds.Socket
	mirror rds.Addr
	data   [64]byte
}

func (p *probe) send(command byte, count int) {
	p.data[0] = command
	m := rds.Message{Addr: p.mirror, Data: p.data[:]}
	for range count {
		check(p.b, p.socket.SendMsg(context.Background(), &m))
	}
}

func (p *probe) receive(count int) {
	m := rds.Message{Data: p.data[:]}
	for range count {
		check(p.b, p.socket.RecvMsg(context.Background(), &m))
	}
}

// BenchmarkAttached does the same work, with 64 B datagrams, from an embedded node
// and through rdsd in turn. It reports the medians for one datagram, and of the
// ratios of the times.
func BenchmarkAttached(b *testing.B) {
	for _, work := range []struct {
		name      string
		datagrams int
		run       func(*probe)
	}{
		{"RoundTrip", roundTrips, func(p *probe) {
			for range roundTrips {
				p.send(echo, 1)
				p.receive(1)
			}
		}},
		{"Send", floodCount, func(p *probe) { p.send(swallow, floodCount); p.send(echo, 1); p.receive(1) }},
		{"Receive", floodCount, func(p *probe) { p.send(flood, 1); p.receive(floodCount) }},
	} {
		b.Run(work.name, func(b *testing.B) {
			ips := testnet.Addrs(b, 4)
			startDaemon(b, ips[1])
			var probes [2]*probe
			for i := range probes {
				far := netip.AddrPortFrom(ips[2+i], 4000)
				spawn(b, "mirror", nil, far.String())
				awaitNode(b, far.Addr())
				probes[i] = &probe{b: b, socket: listen(b, ips[i], 0), mirror: rds.Addr{IP: far.Addr(), Port: far.Port()}}
				work.run(probes[i])
			}
			var times [2][]float64
			var ratios []float64
			for b.Loop() {
				for i, p := range probes {
					start := time.Now()
					work.run(p)
					times[i] = append(times[i], float64(time.Since(start))/float64(work.datagrams))
				}
				ratios = append(ratios, times[1][len(ratios)]/times[0][len(ratios)])
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(times[0]), "embedded-ns")
			b.ReportMetric(median(times[1]), "attached-ns")
			b.ReportMetric(median(ratios), "time-ratio")
		})
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
