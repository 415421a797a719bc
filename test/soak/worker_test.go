//go:build linux && !gords_portable

package soak

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/gords/gords/rds"
)

// workerEnv makes the test binary a worker: a process with several nodes, which
// reads a plan and then orders, and answers each with a report.
const workerEnv = "GORDS_SOAK_WORKER"

type plan struct {
	Own, All, Mortal []netip.Addr
	// Life is higher than that of every process that was started before, except
	// that the first ones all have 0.
	Life, Seed  uint64
	Rate        int
	PeerTimeout time.Duration
	// Outages means that mortal nodes may be away for long.
	Outages bool
	// Part is set for a worker of the test of clients, of which Wave come at a time.
	Part part
	Wave int
}

func (p *plan) isMortal(ip netip.Addr) bool { return slices.Contains(p.Mortal, ip) }

type order string

const (
	reachAll    order = "reach all"
	startLoad   order = "start load"
	endLoad     order = "end load"
	stopReading order = "stop reading"
	readAgain   order = "read again"
	takeDelays  order = "take delays"
	measure     order = "measure"
	tally       order = "tally"
)

type usage struct{ Heap, Resident, Goroutines, Descriptors int }

type report struct {
	Usage    usage
	Delays   []time.Duration
	Counters map[string]uint64
	// Sent and Received hold the next stamp, by own address and peer.
	Sent, Received map[netip.Addr]map[netip.Addr]stamp
}

func work() {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	var p plan
	check(in.Decode(&p))
	if p.Part != "" {
		playPart(&p, in, out)
		return
	}
	var members []*member
	for _, ip := range p.Own {
		members = append(members, newMember(&p, ip))
	}
	check(out.Encode(report{}))

	var tasks sync.WaitGroup
	var stop chan struct{}
	for next := order(""); in.Decode(&next) == nil; {
		var r report
		switch next {
		case startLoad:
			stop = make(chan struct{})
			for _, m := range members {
				tasks.Go(func() { m.load(stop) })
			}
		case endLoad:
			close(stop)
			tasks.Wait()
		case reachAll:
			// In turn: two cores cannot finish the handshakes of 200 nodes within PeerTimeout.
			for _, m := range members {
				m.reachAll()
			}
		case stopReading, readAgain:
			for _, m := range members {
				m.setReading(next == readAgain)
			}
		case takeDelays:
			for _, m := range members {
				r.Delays = append(r.Delays, m.takeDelays()...)
			}
		case measure:
			r.Usage = measureUsage()
		case tally:
			r = takeTally(members)
		}
		check(out.Encode(r))
	}
}

func takeTally(members []*member) report {
	r := report{Counters: map[string]uint64{}, Sent: map[netip.Addr]map[netip.Addr]stamp{}, Received: map[netip.Addr]map[netip.Addr]stamp{}}
	for _, m := range members {
		r.Sent[m.node.IP()], r.Received[m.node.IP()] = m.sent, m.tally()
		for name, count := range m.node.State(rds.StateQuery{}).Counters {
			r.Counters[name] += count
		}
	}
	return r
}

func measureUsage() usage {
	runtime.GC()
	runtime.GC() // the second empties the pools
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, err := os.ReadDir("/proc/self/fd")
	check(err)
	statm, err := os.ReadFile("/proc/self/statm")
	check(err)
	var virtual, resident int
	_, err = fmt.Sscan(string(statm), &virtual, &resident)
	check(err)
	return usage{int(memory.HeapAlloc), resident * os.Getpagesize(), runtime.NumGoroutine(), len(descriptors)}
}
