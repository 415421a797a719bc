//go:build linux && !gords_portable

package server

import (
	"context"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/endpoint"
)

// The ways in which a session ends.

// orphanPatience is how long the datagrams of a program that has gone wait with
// none of them getting through, unless its linger time is longer.
const orphanPatience = time.Minute

// beginClose comes after the last datagram from the ring. It frees the port's direct
// rings and regions, and tells the client. It may be repeated.
func (s *session) beginClose() {
	s.drained()
	s.party.Leave()
	s.spent.unwatch()
	s.proxy.EndRegions()
	s.bell.Send(shm.ClosingMark, nil)
}

// close is the client's Close. It fails if the client goes before the lingering ends.
func (s *session) close(linger time.Duration, answer *shm.Reply) error {
	_ = s.proxy.Set(endpoint.Linger, int64(linger)) // a bad one leaves the last
	s.beginClose()
	left := s.proxy.Linger(s.alive, s.proxy.Shut())
	if left > 0 && s.alive.Err() != nil && s.server.stopping.Err() == nil {
		return errClientGone
	}
	answer.AddFailures(0, allFailures(s.proxy.Release()))
	s.server.vacate(s, nil)
	return nil
}

// stop ends the session of a node that stops. The client gets every datagram that
// the node has acknowledged, and the fate of every one that it has sent.
func (s *session) stop(farewell *shm.Reply) []endpoint.Failure {
	s.server.draining.Wait() // for what other programs have sent to this one
	s.proxy.Evacuate(s.server.stopped, s.overflow)
	linger := s.proxy.Shut()
	if s.overflowing {
		s.handOver(shm.BacklogMark, s.out.Written())
	}
	s.bell.Send(shm.StoppingMark, nil)

	s.proxy.Linger(s.server.stopped, linger)
	unread, failures := s.proxy.Release()
	var entries []byte
	for _, n := range unread {
		entries = append(entries, shm.BytesOf(new(s.entryOf(n)))...)
	}
	s.handOver(shm.NoticesMark, entries)
	farewell.AddFailures(0, failures)
	return allFailures(unread, failures)
}

func (s *session) handOver(mark byte, data []byte) {
	if len(data) == 0 {
		return
	}
	if err := s.bell.SendFile(mark, data); err != nil {
		s.log.Warn("cannot hand a program what waits for it", zap.Int("bytes", len(data)), zap.Error(err))
	}
}

// outlive delivers what a program sent before it went, for as long as that makes
// progress. Its port is free for another meanwhile.
func (s *session) outlive() {
	linger := s.proxy.Shut()
	s.proxy.Disown()
	ctx, giveUp := context.WithCancel(s.server.stopped)
	defer giveUp()
	s.server.vacate(s, giveUp)
	defer context.AfterFunc(s.server.stopping, func() { time.AfterFunc(min(linger, maxDrain), giveUp) })()

	for left := s.proxy.Linger(ctx, 0); left > 0 && linger > 0 && ctx.Err() == nil; {
		before := left
		left = s.proxy.Linger(ctx, max(linger, orphanPatience))
		if left == before {
			break
		}
	}
	for _, f := range allFailures(s.proxy.Release()) {
		if f.Status == endpoint.Undelivered {
			s.log.Warn("datagrams of a program that has gone were not delivered", zap.Stringer("to", f.To), zap.Int("count", f.Count))
		}
	}
}

// drain queues what the client has sent so far, and leaves its calls unanswered.
func (s *session) drain() {
	for end := s.in.Position + shm.RingSize; s.in.Position < end; {
		if k, body, _ := s.in.Peek(); k == shm.KindCall {
			s.in.Skip(body)
			continue
		}
		err := s.forward()
		if err != nil {
			return
		}
	}
}

func (s *session) endedWithoutClose(counter *atomic.Uint64, why error) {
	counter.Add(1)
	s.log.Info("attached socket ended without Close", zap.Error(why))
}

// allFailures adds those in notifications to a report.
func allFailures(unread []endpoint.Notification, failures []endpoint.Failure) []endpoint.Failure {
	for _, n := range unread {
		if n.Status != endpoint.Delivered && n.News == 0 {
			failures = endpoint.AddFailures(failures, endpoint.Failure{To: n.Peer, Status: n.Status, Count: 1})
		}
	}
	return failures
}
