package sim

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
)

// socket is a port, and what its program knows.
type socket struct {
	process             *process
	port                port
	addr                address.Socket
	tos                 uint8
	writeBuffer         int
	monitors, connected bool
	pongs               int
	flows               []*flow
	regions             []*region
	news                map[*host]*news // nil unless it monitors peers

	closing, killed      bool
	receiving, listening bool // a goroutine does so until the close
	receivers            int
	calls, flushes       int // in progress
}

func (s *socket) unboundUntil() *stamp { return &s.process.host.unboundUntil[s.addr.Port-firstPort] }

func (s *socket) unread() int {
	for _, state := range s.process.node.State(false).Sockets {
		if state.Port == s.addr.Port {
			return state.Unread
		}
	}
	return 0
}

// unlocked runs f, which may block, without the world's lock.
func (w *world) unlocked(f func()) {
	w.mu.Unlock()
	defer w.mu.Lock()
	f()
}

// spawn runs f beside the driver, with the world's lock, and counts it in running meanwhile.
func (w *world) spawn(running *int, f func()) {
	*running++
	w.scheduler.spawn(func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		f()
		*running--
		kick(w.network.changed)
	})
}

// join blocks until none of those is left.
func (w *world) join(running *int) {
	for ended := 0; *running > 0; {
		w.unlocked(func() { ended = w.scheduler.awaitEnds(ended) })
	}
}

// call is spawn for the calls on a socket.
func (w *world) call(s *socket, f func()) {
	s.calls++
	w.spawn(&s.process.calls, func() {
		f()
		s.calls--
	})
}

// start is call for work that must end once the faults have.
func (w *world) start(s *socket, f func()) {
	w.pending++
	w.call(s, func() {
		f()
		w.pending--
	})
}

// expect fails the run if a call returned an error that is not one of those given.
func (w *world) expect(err error, allowed ...error) {
	if err != nil && !slices.ContainsFunc(allowed, func(a error) bool { return errors.Is(err, a) }) {
		w.failf("call: unexpected error: %v", err)
	}
}

// patience is how long a call waits: not at all if negative, and for ever if zero.
type patience time.Duration

func somePatience(r *rand.Rand) patience {
	return oneOf(r, -1, 0, 0, patience(1+spread(r, int(time.Second))))
}

func (p patience) apply() (context.Context, context.CancelFunc, endpoint.Flags) {
	switch {
	case p < 0:
		return context.Background(), func() {}, endpoint.DontWait
	case p == 0:
		return context.Background(), func() {}, 0
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Duration(p))
	return ctx, cancel, 0
}

// excuses returns the errors with which a call on s may end.
func (p patience) excuses(s *socket) (allowed []error) {
	if s.closing {
		allowed = append(allowed, net.ErrClosed)
	}
	if p < 0 {
		allowed = append(allowed, endpoint.ErrEmpty, endpoint.ErrFull, endpoint.ErrCongested)
	} else if p > 0 {
		allowed = append(allowed, context.DeadlineExceeded)
	}
	return allowed
}

// send sends messages of one socket in order, until one is not accepted.
func (w *world) send(s *socket, messages []*message, wait patience, way sender) {
	w.start(s, func() {
		ctx, cancel, flags := wait.apply()
		defer cancel()
		call := w.now()
		out := make([]endpoint.Outgoing, len(messages))
		for i, m := range messages {
			m.begun, m.begunAt = call, time.Now()
			out[i] = m.outgoing(flags)
		}
		for len(out) > 0 {
			var sent int
			var err error
			w.unlocked(func() { sent, err = way(ctx, s.port, out) })
			for _, m := range messages[:sent] {
				w.logf("sent %v", m)
				m.acceptedAt = w.now()
				s.process.tally.accepted++
			}
			if messages, out = messages[sent:], out[sent:]; err != nil {
				w.rejected(messages, err, wait)
				return
			}
		}
	})
}

func (w *world) rejected(messages []*message, err error, wait patience) {
	first := messages[0]
	s := first.flow.from
	w.logf("did not send %v: %v", first, err)
	w.expect(err, append(wait.excuses(s), w.excuses(first)...)...)
	if errors.Is(err, endpoint.ErrExpired) {
		s.process.tally.failed++
	}
	if s.monitors && errors.Is(err, endpoint.ErrCongested) {
		first.flow.heldBackAt = first.begun
	}
	for _, m := range messages {
		m.rejected = true
		m.retire()
	}
}

// buffers holds those of receivers between runs, which would otherwise spend
// most of their time clearing new ones.
var buffers = make(chan []byte, 128)

func takeBuffer() []byte {
	select {
	case buf := <-buffers:
		return buf
	default:
		return make([]byte, wire.MaxPayload)
	}
}

func returnBuffer(buf []byte) {
	select {
	case buffers <- buf:
	default:
	}
}

// receive makes one call, for as many datagrams as there are sizes of buffers.
func (w *world) receive(s *socket, way receiver, wait patience, extra endpoint.Flags, sizes ...int) error {
	ctx, cancel, flags := wait.apply()
	defer cancel()
	batch := make([]endpoint.Incoming, len(sizes))
	buf := takeBuffer()
	defer returnBuffer(buf)
	for i, size := range sizes {
		share := len(buf) / len(sizes)
		batch[i].Data = buf[i*share:][:min(size, share)]
	}
	call, got := w.now(), 0
	var err error
	s.receivers++
	w.unlocked(func() { got, err = way(ctx, s.port, batch, flags|extra) })
	s.receivers--
	w.expect(err, wait.excuses(s)...)
	for _, in := range batch[:got] {
		m := w.identify(s, in.From, in.Size)
		if m != nil {
			w.checkWhole(m, in)
		}
		if extra&endpoint.Peek != 0 {
			continue
		}
		if s.process.tally.read++; m != nil {
			w.logf("read %v", m)
			w.arrived(m, s, call)
		}
	}
	return err
}

func (w *world) keepReceiving(r *rand.Rand, s *socket) {
	if s.receiving {
		return
	}
	s.receiving = true
	way, sizes := oneOf(r, receivers...), slices.Repeat([]int{wire.MaxPayload}, oneOf(r, 1, 1, 1, 4))
	w.logf("%v reads from now on", s.addr)
	w.call(s, func() {
		for err := error(nil); err == nil; {
			err = w.receive(s, way, 0, 0, sizes...)
		}
	})
}

func (w *world) keepListening(s *socket) {
	if s.listening {
		return
	}
	s.listening = true
	w.call(s, func() {
		for {
			var n endpoint.Notification
			var err error
			w.unlocked(func() { n, err = s.port.RecvNotification(context.Background(), 0) })
			if err != nil {
				w.expect(err, patience(0).excuses(s)...)
				return
			}
			w.notified(s, n)
		}
	})
}

func (w *world) flush(s *socket, wait patience) {
	w.start(s, func() {
		w.join(&s.flushes) // flushes that overlap report the same failures, which the checker counts
		s.flushes++
		defer func() { s.flushes-- }()
		ctx, cancel, _ := wait.apply()
		defer cancel()
		call := w.now()
		var failures []endpoint.Failure
		var err error
		w.logf("%v flushes", s.addr)
		w.unlocked(func() { failures, err = s.port.Flush(ctx) })
		w.logf("%v has flushed: %v", s.addr, err)
		w.expect(err, wait.excuses(s)...)
		if w.reported(s, failures); err == nil {
			w.settled(s, call)
		}
	})
}

func (w *world) cancel(f *flow) {
	s := f.from
	w.start(s, func() {
		w.logf("%v cancels what it sent to %v", s.addr, f.to)
		f.cancels++
		var err error
		w.unlocked(func() { err = s.port.Cancel(f.to) })
		f.cancels--
		f.canceledAt = w.now()
		w.expect(err, patience(0).excuses(s)...)
	})
}
