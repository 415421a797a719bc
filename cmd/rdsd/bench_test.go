//go:build linux && !gords_portable

package main

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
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

// mirror is the far end of a benchmark.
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

func (p *probe) pingPong() {
	for range roundTrips {
		p.send(echo, 1)
		p.receive(1)
	}
}

func (p *probe) stream() {
	p.send(swallow, floodCount)
	p.send(echo, 1)
	p.receive(1)
}

// BenchmarkAttached does the same work, with 64 B datagrams, from an embedded node
// and through rdsd.
func BenchmarkAttached(b *testing.B) {
	for _, work := range []struct {
		name      string
		datagrams int
		run       func(*probe)
	}{
		{"RoundTrip", roundTrips, (*probe).pingPong},
		{"Send", floodCount, (*probe).stream},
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
			}
			compare(b, work.datagrams, "embedded", "attached", func() { work.run(probes[0]) }, func() { work.run(probes[1]) })
		})
	}
}

// unixMirror answers each datagram on a Unix socket.
func unixMirror(args []string) error {
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: args[0]})
	for buf := make([]byte, 64); err == nil; {
		var from *net.UnixAddr
		if _, from, err = conn.ReadFromUnix(buf); err == nil {
			_, err = conn.WriteToUnix(buf, from)
		}
	}
	return err
}

// BenchmarkDirect has two programs on one rdsd exchange 64 B datagrams. It compares
// their round trip with a Unix datagram socket's, and their rate with that of two
// embedded nodes.
func BenchmarkDirect(b *testing.B) {
	ips := testnet.Addrs(b, 3)
	startDaemon(b, ips[0])
	connect := func(own, far netip.Addr) *probe {
		spawn(b, "mirror", nil, netip.AddrPortFrom(far, 4000).String())
		awaitState(b, far, "the mirror", func(state rds.NodeState) bool { return len(state.Sockets) == 1 })
		return &probe{b: b, socket: listen(b, own, 0), mirror: rds.Addr{IP: far, Port: 4000}}
	}
	direct, embedded := connect(ips[0], ips[0]), connect(ips[1], ips[2])
	name := "@gords-benchmark/" + ips[0].String()
	spawn(b, "unix-mirror", nil, name)
	var conn *net.UnixConn
	testnet.WaitFor(b, "the Unix mirror", func() bool {
		conn, _ = net.DialUnix("unixgram", &net.UnixAddr{Name: name + "/near"}, &net.UnixAddr{Name: name})
		return conn != nil
	})
	defer conn.Close()

	b.Run("RoundTrip", func(b *testing.B) {
		compare(b, roundTrips, "unix", "direct", func() {
			for range roundTrips {
				_, err := conn.Write(direct.data[:])
				check(b, err)
				_, err = conn.Read(direct.data[:])
				check(b, err)
			}
		}, direct.pingPong)
	})
	b.Run("Send", func(b *testing.B) { compare(b, floodCount, "embedded", "direct", embedded.stream, direct.stream) })
}

// compare runs the same work in two ways in turn. It reports the medians for one
// datagram, and of the ratios of the times.
func compare(b *testing.B, datagrams int, baseName, name string, base, run func()) {
	base()
	run()
	var times [2][]float64
	var ratios []float64
	for b.Loop() {
		for i, work := range []func(){base, run} {
			start := time.Now()
			work()
			times[i] = append(times[i], float64(time.Since(start))/float64(datagrams))
		}
		ratios = append(ratios, times[1][len(ratios)]/times[0][len(ratios)])
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(times[0]), baseName+"-ns")
	b.ReportMetric(median(times[1]), name+"-ns")
	b.ReportMetric(median(ratios), "time-ratio")
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
