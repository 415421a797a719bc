package rds_test

import (
	"context"
	"testing"

	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// The datagram for a dead peer keeps the first two flushes waiting until it is canceled.
func TestAttachedFlushesHearOfWhatWasSentBeforeEach(t *testing.T) {
	t.Parallel()
	daemon, dead := daemonHost(t, testnet.Addr(t), &rds.Config{}), nowhere(t)
	s := daemon.socket()
	early, late := rds.Addr{IP: s.Addr().IP, Port: 5000}, rds.Addr{IP: s.Addr().IP, Port: 5001}
	send(t, s, early, nil)
	must(t, s.SendMsg(patient(t), &rds.Message{Addr: dead, Flags: rds.Notify}))
	results := make(chan error)
	for range 2 {
		ctx := &watchedContext{Context: patient(t), asleep: make(chan struct{}, 1)}
		go func() { results <- s.Flush(ctx) }()
		<-ctx.asleep
	}
	// The node gets this call after the first of a flush.
	must(t, s.SetTimestamps(false))
	send(t, s, late, nil)
	must(t, s.CancelSentTo(dead))
	for range 2 {
		wantFailure(t, <-results, rds.DeliveryError{Addr: early, Count: 1, Err: rds.ErrRefused})
	}
	wantFailure(t, s.Flush(patient(t)), rds.DeliveryError{Addr: late, Count: 1, Err: rds.ErrRefused})
	must(t, s.Flush(patient(t)))
	_, err := s.RecvNotification(patient(t), 0)
	must(t, err)
}

// watchedContext tells when a call has gone to sleep under it.
type watchedContext struct {
	context.Context
	asleep chan struct{}
}

func (c *watchedContext) Done() <-chan struct{} {
	wait.Kick(c.asleep)
	return c.Context.Done()
}
