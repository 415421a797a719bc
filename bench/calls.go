package main

import "time"

const (
	callers = 64
	// callDeadline is never reached.
	callDeadline = time.Minute
)

// caller makes one call. As a channel, it has made the whole round trip when send returns.
type caller func(request []byte) error

func (c caller) send(message []byte) error     { return c(message) }
func (caller) recv(buf []byte) ([]byte, error) { return buf, nil }

func (j job) runCalls() (sample, error) {
	serve, dial := serveCalls, dialCalls
	switch j.Trial.Peer {
	case grpcUnary:
		serve, dial = serveUnary, dialUnary
	case netRPC:
		serve, dial = serveNetRPC, dialNetRPC
	}
	if j.Role == roleServer {
		defer ready()
		return sample{}, serve(j) // which goes on until the process is stopped
	}
	c, err := dial(j)
	switch {
	case err != nil:
		return sample{}, err
	case j.Trial.Work == roundTrip || j.Trial.Work == timedCall:
		return j.timeRoundTrips(c)
	}
	requests := make([]byte, callers*j.Trial.Size) // the warm-up takes its page faults
	return j.timeLoops(callers, func(i int) func() (int, error) {
		request := requests[i*j.Trial.Size:][:j.Trial.Size:j.Trial.Size]
		return func() (int, error) { return 1, c(request) }
	})
}
