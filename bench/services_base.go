//go:build base

package main

import (
	"errors"
	"net"
)

// The commit given with --base may have no streams, calls, ranges or Borrow, so its build leaves them out.

const borrow = 0

func streamsOf(job) (func() (net.Conn, error), error) { return nil, errors.ErrUnsupported }
func openStream(job) (channel, error)                 { return nil, errors.ErrUnsupported }
func (job) runIdleStreams() (sample, error)           { return sample{}, errors.ErrUnsupported }
func (job) runRanges() (sample, error)                { return sample{}, errors.ErrUnsupported }
func serveCalls(job) error                            { return errors.ErrUnsupported }
func dialCalls(job) (caller, error)                   { return nil, errors.ErrUnsupported }
