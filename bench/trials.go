package main

import (
	"fmt"
	"slices"
	"strings"
)

// work is what a trial measures.
type work string

const (
	roundTrip work = "round trip"
	oneWay    work = "one way"
	longRun   work = "one way, ten times as long"
	fanIn     work = "from 200 peers"
	idle      work = "idle with 200 peers"
	stress    work = "rds-stress in guests"

	idleStreams work = "idle with 10,000 streams"
	localPairs  work = "two pairs of sockets, each within a node"
	linkedPairs work = "two pairs of sockets, each across a link"
	ownPeers    work = "two sockets of a node, each with its own peer"
	incast      work = "incast from 200 hosts"
	pacedEcho   work = "CPU of an echo at 10,000/s"
	herd        work = "CPU of attached receivers"
	openLoop    work = "open loop"
	rangeReads  work = "20,000 ranges of 4 KiB, read"
	rangeWrites work = "20,000 ranges of 4 KiB, written"
)

// slow work is measured in the first round only.
func (w work) slow() bool { return w == idle || w == longRun || w == idleStreams || w == incast }

func (w work) movesRanges() bool { return w == rangeReads || w == rangeWrites }

// peer is a library, or a way to use one.
type peer string

const (
	gords       peer = "gords"
	gordsBatch  peer = "gords, batch calls"
	gordsConn   peer = "gords, ReadFrom and WriteTo"
	gordsBorrow peer = "gords, Borrow"
	gordsClient peer = "gords, from a client"
	gordsRDMA   peer = "gords, RDMA writes"
	plainTCP    peer = "net.TCPConn"
	zeroMQ      peer = "ZeroMQ"
	ucx         peer = "UCX"
	natsCore    peer = "NATS"
	sendLoop    peer = "a send loop in C"
	kernelRDS   peer = "kernel RDS"

	gordsStream peer = "gords stream"
	gordsTLS    peer = "gords, TLS"
	plainTLS    peer = "crypto/tls"

	gordsAttached       peer = "gords, on one rdsd"
	gordsServerAttached peer = "gords, server on rdsd"
	gordsClientAttached peer = "gords, client on rdsd"
	unixDatagram        peer = "Unix datagram socket"
	ucxShared           peer = "UCX, shared memory"

	gordsApart    peer = "gords, on separate nodes"
	gordsOneRange peer = "gords, as one range"
	gordsHerd     peer = "gords, 1,024 receivers"
)

func (p peer) isGords() bool { return strings.HasPrefix(string(p), string(gords)) }

// condition is a circumstance in which a trial runs.
type condition string

const (
	oneThread condition = "GOMAXPROCS=1"
	overTCP   condition = "TCP"
	overRoCE  condition = "Soft-RoCE"
	byRDMA    condition = "Soft-RoCE, by RDMA"
	delayed   condition = "1 ms of delay"
	shaped    condition = "1 Gbit/s"
)

const (
	small  = 64
	medium = 8 << 10
	bulk   = 64 << 10
	large  = 1 << 20

	manyPeers = 200

	manyRanges, rangeSize = 20_000, 4 << 10
)

var sizeNames = map[int]string{
	small: "64 B", 1 << 10: "1 KiB", medium: "8 KiB", bulk: "64 KiB", 256 << 10: "256 KiB", large: "1 MiB", huge: "4 MiB",
}

type trial struct {
	Peer      peer
	Work      work
	Size      int
	Condition condition
	Load      int // requests a second that an open loop offers
	// Base says that the library is that of the commit given with --base.
	Base bool
}

func newTrial(w work, size int, c condition) trial {
	return trial{Peer: gords, Work: w, Size: size, Condition: c}
}

// group is the part of the name that trials which are compared share.
func (t trial) group() string {
	group := strings.TrimSpace(sizeNames[t.Size] + " " + string(t.Work))
	if t.Condition != "" {
		group += ", " + string(t.Condition)
	}
	if t.Load != 0 {
		group += fmt.Sprintf(" at %d/s", t.Load)
	}
	return group
}

func (t trial) name() string {
	if t.Base {
		return t.group() + ": " + string(t.Peer) + " (base)"
	}
	return t.group() + ": " + string(t.Peer)
}

func (t trial) atBase() trial { t.Base = true; return t }

// hasBase reports whether the trial is compared with the library of an earlier commit.
func (t trial) hasBase() bool {
	newer := []peer{gordsStream, gordsCall, gordsBorrow, gordsClient}
	return t.Peer.isGords() && !slices.Contains(newer, t.Peer) && t.Work != incast && !t.Work.movesRanges()
}

func (t trial) at(load int) trial { t.Load = load; return t }

func (t trial) with(p peer) trial { t.Peer = p; return t }

var (
	smallTrip     = newTrial(roundTrip, small, "")
	oneThreadTrip = newTrial(roundTrip, small, oneThread)
	smallStream   = newTrial(oneWay, small, "")
	mediumStream  = newTrial(oneWay, medium, "")
	largeStream   = newTrial(oneWay, large, "")
	longStream    = newTrial(longRun, small, "")
	fanInStream   = newTrial(fanIn, small, "")
	idleNode      = newTrial(idle, small, "")
	guestStress   = newTrial(stress, 1<<10, overTCP)
	roceRequests  = newTrial(stress, 1<<10, overRoCE)
	roceBulk      = newTrial(stress, 256<<10, overRoCE)
	roceTransfers = newTrial(stress, 256<<10, byRDMA)

	delayedStream   = newTrial(oneWay, bulk, delayed)
	incastStream    = newTrial(incast, medium, shaped)
	restingStreams  = newTrial(idleStreams, small, "").with(gordsStream)
	pairsWithin     = newTrial(localPairs, small, "")
	pairsAcross     = newTrial(linkedPairs, small, "")
	pairsFanned     = newTrial(ownPeers, small, "")
	echoCost        = newTrial(pacedEcho, small, "")
	receiverCost    = newTrial(herd, small, "")
	scatteredReads  = newTrial(rangeReads, manyRanges*rangeSize, "")
	scatteredWrites = newTrial(rangeWrites, manyRanges*rangeSize, "")
	offered         = newTrial(openLoop, small, "")
)

// The open loop's loads, and who bears them.
var (
	ordinaryLoads = []int{2_000, 5_000, 10_000, 20_000, 30_000}
	loads         = slices.Concat(ordinaryLoads, []int{100_000, 300_000, 1_000_000})
	loadedPeers   = []peer{gords, plainTCP}
)

func allTrials() []trial {
	var all []trial
	add := func(t trial, peers ...peer) {
		all = append(all, t)
		for _, p := range peers {
			all = append(all, t.with(p))
		}
	}
	add(smallTrip, plainTCP, ucx, gordsClient, gordsStream, gordsCall, gordsServerAttached, gordsAttached, unixDatagram, ucxShared)
	add(oneThreadTrip, plainTCP)
	add(smallStream, gordsServerAttached, gordsClientAttached, gordsAttached, gordsBatch, gordsConn, plainTCP, zeroMQ, natsCore)
	add(fanInStream)
	add(mediumStream, ucx)
	add(largeStream, sendLoop, gordsBorrow, ucx, zeroMQ, gordsRDMA, plainTCP, gordsStream, gordsTLS, plainTLS)
	add(scatteredReads, gordsOneRange)
	add(scatteredWrites, gordsOneRange)
	add(longStream)
	add(idleNode)
	add(delayedStream, gordsStream, plainTCP)
	add(incastStream, plainTCP)
	all = append(all, serviceTrials()...)
	add(restingStreams)
	add(pairsWithin, gordsApart)
	add(pairsAcross, gordsApart)
	add(pairsFanned, gordsApart)
	add(echoCost, plainTCP)
	add(receiverCost, gordsHerd)
	for _, load := range loads {
		add(offered.at(load), loadedPeers[1:]...)
	}
	add(guestStress, kernelRDS)
	add(roceRequests, kernelRDS)
	add(roceBulk, kernelRDS)
	add(roceTransfers, kernelRDS)
	return all
}

// sample is the result of one trial. A work fills only the fields that it has.
type sample struct {
	Micros   float64 // mean time of one round trip
	P50, P99 float64 // microseconds
	Rate     float64 // datagrams or requests per second
	Count    int     // datagrams in the timed part

	Allocations float64 // in the timed part; for each datagram once both sides are added up
	PeakMemory  float64 // bytes resident; of both sides, once added up
	CoreShare   float64
	PeerMemory  float64 // bytes for each peer or stream
	CPU         float64 // microseconds of the server's for each request
	LeastShare  float64 // of the mean, that any sender got
}
