package main

// work is what a trial measures.
type work string

const (
	roundTrip work = "round trip"
	oneWay    work = "one way"
	longRun   work = "one way, ten times as long"
	fanIn     work = "from 200 peers"
	idle      work = "idle with 200 peers"
	register  work = "register and free"
	stress    work = "rds-stress in guests"
)

// slow work is measured in the first round only.
func (w work) slow() bool { return w == idle || w == longRun }

// peer is a library, or a way to use one.
type peer string

const (
	gords      peer = "gords"
	gordsBusy  peer = "gords, busy polling"
	gordsBatch peer = "gords, batch calls"
	gordsConn  peer = "gords, ReadFrom and WriteTo"
	gordsRDMA  peer = "gords, RDMA writes"
	plainTCP   peer = "net.TCPConn"
	zeroMQ     peer = "ZeroMQ"
	ucx        peer = "UCX"
	natsCore   peer = "NATS"
	grpcStream peer = "gRPC"
	kernelRDS  peer = "kernel RDS"
)

// condition is a circumstance in which a trial runs.
type condition string

const (
	oneThread condition = "GOMAXPROCS=1"
	busyCores condition = "all cores busy"
	overTCP   condition = "TCP"
	overRoCE  condition = "Soft-RoCE"
)

const (
	small  = 64
	medium = 8 << 10
	large  = 1 << 20

	manyPeers = 200
)

var sizeNames = map[int]string{small: "64 B", 1 << 10: "1 KiB", medium: "8 KiB", 256 << 10: "256 KiB", large: "1 MiB"}

type trial struct {
	Peer      peer
	Work      work
	Size      int
	Condition condition
}

// group is the part of the name that trials which are compared share.
func (t trial) group() string {
	group := sizeNames[t.Size] + " " + string(t.Work)
	if t.Condition != "" {
		group += ", " + string(t.Condition)
	}
	return group
}

func (t trial) name() string { return t.group() + ": " + string(t.Peer) }

func (t trial) with(p peer) trial { t.Peer = p; return t }

var (
	smallTrip     = trial{gords, roundTrip, small, ""}
	oneThreadTrip = trial{gords, roundTrip, small, oneThread}
	crowdedTrip   = trial{gords, roundTrip, small, busyCores}
	smallStream   = trial{gords, oneWay, small, ""}
	mediumStream  = trial{gords, oneWay, medium, ""}
	largeStream   = trial{gords, oneWay, large, ""}
	longStream    = trial{gords, longRun, small, ""}
	fanInStream   = trial{gords, fanIn, small, ""}
	idleNode      = trial{gords, idle, small, ""}
	registration  = trial{gords, register, medium, ""}
	guestStress   = trial{gords, stress, 1 << 10, overTCP}
	roceRequests  = trial{gords, stress, 1 << 10, overRoCE}
	roceTransfers = trial{gords, stress, 256 << 10, overRoCE}
)

func allTrials() []trial {
	var all []trial
	add := func(t trial, peers ...peer) {
		all = append(all, t)
		for _, p := range peers {
			all = append(all, t.with(p))
		}
	}
	rivals := []peer{plainTCP, zeroMQ, ucx, natsCore, grpcStream}
	add(smallTrip, append([]peer{gordsBusy, gordsConn}, rivals...)...)
	add(oneThreadTrip, plainTCP)
	add(crowdedTrip, plainTCP)
	add(smallStream, append([]peer{gordsBatch, gordsConn}, rivals...)...)
	add(fanInStream)
	add(mediumStream, rivals...)
	add(largeStream, append([]peer{gordsRDMA}, rivals...)...)
	add(registration)
	add(longStream)
	add(idleNode)
	add(guestStress, kernelRDS)
	add(roceRequests, kernelRDS)
	add(roceTransfers, kernelRDS)
	return all
}

// sample is the result of one trial. A work fills only the fields that it has.
type sample struct {
	Micros float64 // mean time of one round trip or registration
	P99    float64 // microseconds
	Rate   float64 // datagrams or requests per second
	Count  int     // datagrams in the timed part

	Allocations float64 // in the timed part; for each datagram once both sides are added up
	PeakMemory  float64 // bytes resident; of both sides, once added up
	CoreShare   float64
	PeerMemory  float64 // bytes for each peer
}
