package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// target is a figure, most often a ratio, and the bound that it should keep. The
// value is NaN if a trial that it needs did not run.
type target struct {
	// A ratio is of work ÷ against, whose medians are ours and theirs.
	work, against string
	ours, theirs  string
	value         float64
	bound         float64
	atMost        bool
	// rival means that it is against something other than gords.
	rival bool
}

// unbounded is the bound of a figure that is only reported.
const unbounded = 0

func (t target) name() string {
	if t.against == "" {
		return t.work
	}
	return t.work + " / " + t.against
}

func (t target) verdict() string {
	wanted, met := "at least", t.value >= t.bound
	if t.atMost {
		wanted, met = "at most", t.value <= t.bound
	}
	switch {
	case t.bound == unbounded:
		return ""
	case met:
		return fmt.Sprintf("%s %g\tmet", wanted, t.bound)
	}
	return fmt.Sprintf("%s %g\tMISSED", wanted, t.bound)
}

// threeDigits is %.3g without an exponent.
func threeDigits(value float64) string {
	if math.Abs(value) >= 999.5 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.3g", value)
}

// compareBy returns ours ÷ theirs. A rate should be at least the bound, and any other figure at most.
func (r results) compareBy(m metric, unit, work, against string, ours, theirs trial, bound float64) target {
	above, below := r.median(ours, m), r.median(theirs, m)
	return target{
		work: work, against: against, value: above / below, bound: bound, atMost: !strings.HasSuffix(unit, "/s"),
		ours: threeDigits(above) + " " + unit, theirs: threeDigits(below) + " " + unit,
		rival: !theirs.Peer.isGords() && theirs.Peer != bareRPC,
	}
}

func (r results) compare(work, against string, ours, theirs trial, bound float64) target {
	m, unit := ours.headline()
	return r.compareBy(m, unit, work, against, ours, theirs, bound)
}

func (r results) targets() []target {
	rival := func(work string, t trial, p peer, bound float64) target {
		return r.compare(work, string(p), t, t.with(p), bound)
	}
	tail := func(work string, t trial, p peer, bound float64) target {
		return r.compareBy(p99Time, "µs", work+", p99", string(p), t, t.with(p), bound)
	}
	atMost := func(work string, t trial, m metric, bound float64) target {
		return target{work: work, value: r.median(t, m), bound: bound, atMost: true}
	}
	atLeast := func(work string, t trial, m metric, bound float64) target {
		return target{work: work, value: r.median(t, m), bound: bound}
	}
	const tripName, embedded = "64 B round trip", "embedded nodes"
	localTrip := smallTrip.with(gordsAttached)

	all := []target{
		rival(tripName, smallTrip, plainTCP, 0.6),
		tail(tripName, smallTrip, plainTCP, 1),
		rival(tripName, smallTrip, ucx, unbounded),
		rival(tripName+", GOMAXPROCS=1", oneThreadTrip, plainTCP, 1.5),
		rival("CPU of an echo at 10,000/s", echoCost, plainTCP, 1.2),

		rival("64 B one way", smallStream, plainTCP, 10),
		rival("64 B one way", smallStream, zeroMQ, 2),
		rival("64 B one way", smallStream, natsCore, 1),
		rival("64 B one way, batch calls", smallStream.with(gordsBatch), zeroMQ, 4),
		rival("8 KiB one way", mediumStream, ucx, 1.6),
		rival("1 MiB one way", largeStream, sendLoop, 0.75),
		rival("1 MiB one way, Borrow", largeStream.with(gordsBorrow), sendLoop, 0.9),
		rival("1 MiB one way", largeStream, ucx, unbounded),
		rival("1 MiB one way", largeStream, zeroMQ, 1.3),
		rival("1 MiB RDMA writes", largeStream.with(gordsRDMA), plainTCP, 0.9),
		r.compare("ReadRemote of 20,000 ranges of 4 KiB", "one range", scatteredReads, scatteredReads.with(gordsOneRange), 0.6),
		r.compare("WriteRemote of 20,000 ranges of 4 KiB", "one range", scatteredWrites, scatteredWrites.with(gordsOneRange), 0.6),
		rival("1 MiB one way, TLS", largeStream.with(gordsTLS), plainTLS, 0.9),
		rival("64 KiB one way, 1 ms of delay", delayedStream, plainTCP, 0.9),

		rival(tripName+" on one rdsd", localTrip, unixDatagram, 0.5),
		rival(tripName+" on one rdsd", localTrip, ucxShared, unbounded),
		r.compare("64 B one way on one rdsd", embedded, smallStream.with(gordsAttached), smallStream, 0.8),
		r.compare(tripName+", server attached", embedded, smallTrip.with(gordsServerAttached), smallTrip, 1.6),
		r.compare("64 B one way, receiver attached", embedded, smallStream.with(gordsServerAttached), smallStream, 0.6),
		r.compare("64 B one way, sender attached", embedded, smallStream.with(gordsClientAttached), smallStream, 0.6),
		r.compare("CPU of an echo, 1,024 attached receivers", "one receiver", receiverCost.with(gordsHerd), receiverCost, 3),

		r.compare(tripName+" of a client", "a node with an address", smallTrip.with(gordsClient), smallTrip, 1.05),

		rival("Stream, 64 B round trip", smallTrip.with(gordsStream), plainTCP, 0.7),
		rival("Stream, 1 MiB writes", largeStream.with(gordsStream), plainTCP, 0.8),
		rival("Stream, 64 KiB writes, 1 ms of delay", delayedStream.with(gordsStream), plainTCP, unbounded),
		atMost("KiB for each of 10,000 idle streams, at the costlier end", restingStreams, peerMemory, 2),

		r.compare("64 B one way from 200 peers", "one peer", fanInStream, smallStream, 0.5),
		r.compare("Two busy pairs of sockets within one node", "two nodes", pairsWithin, pairsWithin.with(gordsApart), 0.9),
		r.compare("Two busy pairs of sockets across one link", "two links", pairsAcross, pairsAcross.with(gordsApart), 0.9),
		r.compare("Two busy sockets of one node, each with its own peer", "two nodes", pairsFanned, pairsFanned.with(gordsApart), 0.9),
		atLeast("Incast, share of the link's rate that is delivered", incastStream, linkShare, 0.9),
		atLeast("Incast, the least sender's share of the mean", incastStream, leastShare, 0.5),
		atLeast("Incast of TCP connections, share of the link's rate", incastStream.with(plainTCP), linkShare, unbounded),
		atLeast("Incast of TCP connections, the least sender's share", incastStream.with(plainTCP), leastShare, unbounded),
		atMost("Idle with 200 peers, % of a core", idleNode, func(s sample) float64 { return 100 * s.CoreShare }, 1),
		atMost("Idle with 200 peers, KiB of heap and stack for each", idleNode, peerMemory, 128),
		atMost("Allocations in a million datagrams", longStream, func(s sample) float64 { return 1e6 * s.Allocations }, 1000),
		r.compareBy(func(s sample) float64 { return s.PeakMemory / (1 << 20) }, "MiB",
			"Peak memory in a run ten times as long", "a normal run", longStream, smallStream, 1.1),
		r.compare("64 B one way, ReadFrom and WriteTo", "RecvMsg and SendMsg", smallStream.with(gordsConn), smallStream, 0.75),

		rival("TCP, -t 4 -d 16 -q 1k", guestStress, kernelRDS, 1.5),
		rival("Soft-RoCE, -q 1k -d 8", roceRequests, kernelRDS, 1.2),
		rival("Soft-RoCE, -q 256k -d 4", roceBulk, kernelRDS, 1),
		rival("Soft-RoCE, -D 256k -d 4", roceTransfers, kernelRDS, 1.2),
	}
	for _, load := range loads {
		name, median, p99 := fmt.Sprintf("%d k requests/s", load/1000), 1.0, 1.2
		if !slices.Contains(ordinaryLoads, load) {
			median, p99 = unbounded, unbounded
		}
		all = append(all, rival(name+", median", offered.at(load), plainTCP, median), tail(name, offered.at(load), plainTCP, p99))
	}
	all = append(all, r.serviceTargets()...)
	return append(all, r.changes()...)
}

// changes compares each trial with itself on the library given with --base.
func (r results) changes() (all []target) {
	const tolerance = 0.05
	for _, t := range allTrials() {
		change := r.compare(t.name(), "base", t, t.atBase(), 1-tolerance)
		if change.atMost {
			change.bound = 1 + tolerance
		}
		if all = append(all, change); t.Work == roundTrip {
			all = append(all, r.compareBy(p99Time, "µs", t.name()+", p99", "base", t, t.atBase(), 1+tolerance))
		}
	}
	return all
}
