package main

import (
	"context"
	"time"
)

// The trials of streams and calls.

const (
	timedCall    work = "call with a deadline"
	timedCalls   work = "calls with a deadline from 64 callers"
	eightStreams work = "writes on eight streams"

	gordsCall  peer = "gords call"
	bareRPC    peer = "bare datagrams"
	minimalRPC peer = "a minimal RPC on TCP"
	netRPC     peer = "net/rpc"
	dRPC       peer = "drpc"
	grpcUnary  peer = "gRPC unary"
	yamuxMux   peer = "yamux"

	callers = 64
	huge    = 4 << 20
	// callDeadline is never reached.
	callDeadline = time.Minute
)

// serviceRow compares a trial with that of a peer.
type serviceRow struct {
	trial
	against peer
	bound   float64
}

func serviceRows() []serviceRow {
	one := func(size int) trial { return newTrial(timedCall, size, "").with(gordsCall) }
	many := func(size int) trial { return newTrial(timedCalls, size, "").with(gordsCall) }
	streams := newTrial(eightStreams, bulk, "").with(gordsStream)
	return []serviceRow{
		{one(small), netRPC, 1},
		{one(small), dRPC, 1},
		{one(bulk), minimalRPC, 1.42},
		{one(huge), minimalRPC, 1.42},
		{one(huge), dRPC, 1},
		{many(small), bareRPC, 0.75},
		{many(small), netRPC, 1},
		{many(small), dRPC, 1},
		{many(small), grpcUnary, 1},
		{many(huge), netRPC, 1},
		{streams, plainTCP, 0.8},
		{streams, yamuxMux, 1},
	}
}

func serviceTrials() (all []trial) {
	var last trial
	for _, row := range serviceRows() {
		if row.trial != last {
			all, last = append(all, row.trial), row.trial
		}
		all = append(all, row.with(row.against))
	}
	return all
}

func (r results) serviceTargets() (all []target) {
	for _, row := range serviceRows() {
		all = append(all, r.compare(row.group(), string(row.against), row.trial, row.with(row.against), row.bound))
	}
	return all
}

// caller makes one call, and puts the reply in place of the request.
type caller func(ctx context.Context, request []byte) error

// send makes a caller a channel, which has made the whole round trip when it returns.
func (c caller) send(message []byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), callDeadline)
	defer cancel()
	return c(ctx, message)
}

func (caller) recv(buf []byte) ([]byte, error) { return buf, nil }

// rpcPeer is a way to make calls. Its dial returns a function that gives each goroutine its caller.
type rpcPeer struct {
	serve func(job) error // goes on in the background
	dial  func(job) (func() (caller, error), error)
}

// shared is the dial of a peer whose goroutines have one caller.
func shared(dial func(job) (caller, error)) func(job) (func() (caller, error), error) {
	return func(j job) (func() (caller, error), error) {
		c, err := dial(j)
		return func() (caller, error) { return c, nil }, err
	}
}

func (j job) runCalls() (sample, error) {
	p := map[peer]rpcPeer{
		gordsCall:  {serveCalls, shared(dialCalls)},
		bareRPC:    {serveBare, dialBare},
		minimalRPC: {serveMinimal, shared(dialMinimal)},
		netRPC:     {serveNetRPC, shared(dialNetRPC)},
		dRPC:       {serveDRPC, dialDRPC},
		grpcUnary:  {serveUnary, shared(dialUnary)},
	}[j.Trial.Peer]
	if j.Role == roleServer {
		defer ready()
		return sample{}, p.serve(j)
	}
	next, err := p.dial(j)
	all := make([]caller, 1, callers)
	if j.Trial.Work == timedCalls {
		all = all[:callers]
	}
	for i := 0; i < len(all) && err == nil; i++ {
		all[i], err = next()
	}
	switch {
	case err != nil:
		return sample{}, err
	case len(all) == 1:
		return j.timeRoundTrips(all[0])
	}
	requests := make([]byte, callers*j.Trial.Size) // the warm-up takes its page faults
	return j.timeLoops(callers, func(i int) func() (int, error) {
		request := requests[i*j.Trial.Size:][:j.Trial.Size:j.Trial.Size]
		return func() (int, error) { return 1, all[i].send(request) }
	})
}
