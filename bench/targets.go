package main

import "fmt"

// target is a figure, most often a ratio, and the bound that it should keep. The
// value is NaN if a trial that it needs did not run.
type target struct {
	name   string
	value  float64
	bound  float64
	atMost bool
}

func (t target) wanted() string {
	if t.atMost {
		return fmt.Sprintf("at most %g", t.bound)
	}
	return fmt.Sprintf("at least %g", t.bound)
}

func (t target) verdict() string {
	if t.atMost && t.value <= t.bound || !t.atMost && t.value >= t.bound {
		return "met"
	}
	return "MISSED"
}

func targets(r results) []target {
	const atMost, atLeast = true, false
	// ratio compares t with the best of the rivals at the same work.
	ratio := func(t trial, m metric, rivals ...peer) float64 {
		worst := r.ratio(t, t.with(rivals[0]), m)
		for _, p := range rivals[1:] {
			if t.Work == roundTrip {
				worst = max(worst, r.ratio(t, t.with(p), m))
			} else {
				worst = min(worst, r.ratio(t, t.with(p), m))
			}
		}
		return worst
	}
	peakMemory := func(s sample) float64 { return s.PeakMemory }
	busyTrip, batchStream, writeStream := smallTrip.with(gordsBusy), smallStream.with(gordsBatch), largeStream.with(gordsRDMA)

	all := []target{
		{"round trip / net.TCPConn", ratio(smallTrip, meanTime, plainTCP), 0.7, atMost},
		{"round trip p99 / net.TCPConn", ratio(smallTrip, p99Time, plainTCP), 1, atMost},
		{"round trip, busy polling / UCX", ratio(busyTrip, meanTime, ucx), 1.05, atMost},
		{"round trip, GOMAXPROCS=1 / net.TCPConn", ratio(oneThreadTrip, meanTime, plainTCP), 1.5, atMost},
		{"round trip, all cores busy / net.TCPConn", ratio(crowdedTrip, meanTime, plainTCP), 1.5, atMost},
		{"64 B rate / net.TCPConn", ratio(smallStream, rate, plainTCP), 10, atLeast},
		{"64 B rate / ZeroMQ", ratio(smallStream, rate, zeroMQ), 2, atLeast},
		{"64 B rate, batch calls / ZeroMQ", ratio(batchStream, rate, zeroMQ), 4, atLeast},
		{"8 KiB rate / better of ZeroMQ and UCX", ratio(mediumStream, rate, zeroMQ, ucx), 2.5, atLeast},
		{"1 MiB rate / ZeroMQ", ratio(largeStream, rate, zeroMQ), 1.3, atLeast},
		{"1 MiB rate, RDMA writes / raw TCP stream", ratio(writeStream, rate, plainTCP), 0.9, atLeast},
	}
	for _, t := range []trial{smallTrip, busyTrip} {
		all = append(all, target{t.name() + " / better of NATS and gRPC", ratio(t, meanTime, natsCore, grpcStream), 1, atMost})
	}
	for _, t := range []trial{smallStream, batchStream, mediumStream, largeStream, writeStream} {
		all = append(all, target{t.name() + " / better of NATS and gRPC", ratio(t, rate, natsCore, grpcStream), 1, atLeast})
	}
	return append(all, []target{
		{"round trip, ReadFrom and WriteTo / RecvMsg and SendMsg", ratio(smallTrip.with(gordsConn), meanTime, gords), 1.25, atMost},
		{"64 B rate, ReadFrom and WriteTo / RecvMsg and SendMsg", ratio(smallStream.with(gordsConn), rate, gords), 0.75, atLeast},
		{"rds-stress over TCP / kernel RDS", ratio(guestStress, rate, kernelRDS), 1.5, atLeast},
		{"rds-stress requests on Soft-RoCE / kernel RDS", ratio(roceRequests, rate, kernelRDS), 0.8, atLeast},
		{"rds-stress RDMA on Soft-RoCE / kernel RDS", ratio(roceTransfers, rate, kernelRDS), 0.8, atLeast},
		{"rate from 200 peers / from one", r.ratio(fanInStream, smallStream, rate), 0.5, atLeast},
		{"idle with 200 peers, % of a core", r.median(idleNode, func(s sample) float64 { return 100 * s.CoreShare }), 1, atMost},
		{"idle with 200 peers, KiB for each", r.median(idleNode, func(s sample) float64 { return s.PeerMemory / 1024 }), 128, atMost},
		{"allocations for 1,000 datagrams", r.median(longStream, func(s sample) float64 { return 1000 * s.Allocations }), 1, atMost},
		{"peak memory, ten times as long / normal", r.ratio(longStream, smallStream, peakMemory), 1.1, atMost},
		{"register and free / round trip", r.ratio(registration, smallTrip, meanTime), 0.1, atMost},
	}...)
}
