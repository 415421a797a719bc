package endpoint

import (
	"context"
	"errors"
	"fmt"
	"os"
)

// ExplainFlush adds to the error of a flush that has run out of time which destination
// it was waiting for, and why. It calls awaited only for such an error. If that gives
// no address, the error stays as it is.
func ExplainFlush(err error, awaited func() Peer) error {
	if !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	peer := awaited()
	if !peer.Addr.IsValid() {
		return err
	}
	return &flushTimeout{err, peer}
}

// flushTimeout does not match the peer's error, since the datagrams have not failed.
type flushTimeout struct {
	deadline error
	peer     Peer
}

func (e *flushTimeout) Error() string {
	reason := "there is no link to its node; check that it runs and can be reached"
	if e.peer.Err != nil {
		reason = e.peer.Err.Error()
	} else if e.peer.Up {
		reason = "its node is up, so the socket may be full or the link slow; see rds-info --why"
	}
	return fmt.Sprintf("%v: still waiting for %v: %s", e.deadline, e.peer.Addr, reason)
}

func (e *flushTimeout) Unwrap() error { return e.deadline }

// Timeout and Temporary are what a net.OpError asks of the error in it, without unwrapping it.
func (*flushTimeout) Timeout() bool   { return true }
func (*flushTimeout) Temporary() bool { return true }
