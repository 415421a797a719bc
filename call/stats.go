package call

import (
	"context"
	"errors"
	"sync"
	"syscall"
)

// Stats counts what an [Endpoint] has done. All but Running only grow.
type Stats struct {
	// Calls counts those that the endpoint has begun, and Failures those of them that failed.
	Calls    uint64
	Failures Failures
	// Served counts the handlers that it has started, Failed those of them that
	// returned an error or panicked, and Running those that have yet to return.
	Served, Failed, Running uint64

	// Malformed datagrams are not in this package's format, or break its rules.
	Malformed uint64
	// Stray datagrams belong to no call, or to one that has ended.
	Stray uint64
	// Refused counts requests, and replies, for which there was no handler or no memory.
	Refused uint64
}

// Failures counts calls by why they failed. Each is in one field.
type Failures struct {
	// Down means that the server was down, stopping or not there, so that the call did not run.
	Down uint64
	// Lost means that the server died or fell silent during the call.
	Lost uint64
	// Busy is for [ErrBusy], and Handler for a [HandlerError].
	Busy, Handler uint64
	// Expired and Canceled mean that the call's context ended.
	Expired, Canceled uint64
	// Other is the rest, such as a request over a limit, or an endpoint that is closed.
	Other uint64
}

type failureCounts struct {
	mu sync.Mutex
	Failures
}

func (f *failureCounts) count(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch _, fromHandler := errors.AsType[HandlerError](err); {
	case fromHandler:
		f.Handler++
	case isAbsence(err):
		f.Down++
	case errors.Is(err, ErrBusy):
		f.Busy++
	case errors.Is(err, context.DeadlineExceeded):
		f.Expired++
	case errors.Is(err, context.Canceled):
		f.Canceled++
	case errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.ETIMEDOUT):
		f.Lost++
	default:
		f.Other++
	}
}

// Stats returns the counters.
func (e *Endpoint) Stats() Stats {
	e.failures.mu.Lock()
	defer e.failures.mu.Unlock()
	return Stats{
		Calls: e.calls.Load(), Failures: e.failures.Failures,
		Served: e.server.served.Load(), Failed: e.server.failed.Load(), Running: uint64(e.server.running.Load()),
		Malformed: e.mux.Malformed.Load(), Stray: e.mux.Stray.Load(), Refused: e.mux.Refused.Load(),
	}
}
