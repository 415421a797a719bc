package session

import (
	"context"
	"errors"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/rds"
)

// Who reads the socket.
//
// One goroutine at a time is the reader. A goroutine that has to wait becomes the
// reader if there is none, so a lone exchange needs no hand-off. Otherwise it
// sleeps until the reader wakes it.
//
// If a reader leaves while others sleep, a background reader starts at once. If none
// do, the one that left is likely to be back in microseconds, so only a timer runs,
// and starts a background reader once nobody has read for a whole standby period.
//
// A reader that has woken others leaves when the socket is empty, and the last of them
// to run appoints the next. So what they send meanwhile shares a write.

const standby = time.Millisecond

type reader struct {
	reading bool
	leader  *Waiter // the reader, unless that is in the background
	// readCtx is that of the reader's receives. Once interrupted, it is replaced.
	readCtx   context.Context
	interrupt context.CancelFunc
	// receiving is set while the reader may be blocked in a receive.
	receiving bool

	sleeping int // waiters
	waking   int // waiters that were woken and have yet to run

	standbyTimer     *time.Timer
	standingBy       bool
	turns, turnsSeen uint // as the reader

	// These belong to the reader.
	message rds.Message
	in      Datagram
}

// Waiter is where one goroutine at a time waits. The zero value is ready for use.
type Waiter struct {
	woken, asleep bool
	cond          sync.Cond
}

// Wait returns once w has been woken since its last Wait. It reads the socket
// meanwhile, so the caller holds no lock that an Exchange takes.
func (m *Mux) Wait(w *Waiter) {
	m.mu.Lock()
	defer m.mu.Unlock()
	leads := !w.woken && !m.reading && m.waking == 0
	if leads {
		m.reading, m.leader = true, w
		for ok := true; ok && !w.woken; {
			var work Work
			work, ok = m.receive()
			if work != nil {
				go work.Run()
			}
		}
		m.leader = nil
	}
	if !w.woken {
		w.asleep, w.cond.L = true, &m.mu
		m.sleeping++
	}
	if leads {
		m.stopReading()
	}
	if w.asleep {
		w.cond.Wait()
		m.waking--
		if !m.reading {
			m.stopReading()
		}
	}
	w.woken = false
}

// Wake ends the present or next Wait of w.
func (m *Mux) Wake(w *Waiter) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.wake(w)
}

// WakeOn wakes w when ctx ends, unless stop is called first.
func (m *Mux) WakeOn(ctx context.Context, w *Waiter) (stop func() bool) {
	if ctx.Done() == nil {
		return func() bool { return true }
	}
	return context.AfterFunc(ctx, func() { m.Wake(w) })
}

// waker puts a Waiter in a queue that is woken only with Mux.mu held.
type waker struct {
	mux    *Mux
	waiter *Waiter
}

func (k waker) Wake() { k.mux.wake(k.waiter) }

func (m *Mux) wake(w *Waiter) {
	w.woken = true
	if w.asleep {
		w.asleep = false
		m.sleeping--
		m.waking++
		w.cond.Signal()
	} else if m.leader == w && m.receiving {
		m.interrupt()
		m.readCtx, m.interrupt = context.WithCancel(context.Background())
	}
}

func (m *Mux) stopReading() {
	m.turns++
	m.reading = false
	switch {
	case m.waking > 0 || m.stopped.Err() != nil:
	case m.sleeping > 0:
		m.reading = true
		go m.readInBackground()
	case m.standbyTimer == nil:
		m.standingBy, m.turnsSeen, m.standbyTimer = true, m.turns, time.AfterFunc(standby, m.endStandby)
	case !m.standingBy:
		m.standingBy, m.turnsSeen = true, m.turns
		m.standbyTimer.Reset(standby)
	}
}

func (m *Mux) endStandby() {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.reading:
		m.standingBy = false
	case m.turns != m.turnsSeen:
		m.turnsSeen = m.turns
		m.standbyTimer.Reset(standby)
	default:
		m.standingBy, m.reading = false, true
		go m.readInBackground()
	}
}

// readInBackground is the reader until it has woken the last sleeper, who can do
// its own reading from then on.
func (m *Mux) readInBackground() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for {
		work, ok := m.receive()
		if work == nil && ok && (m.sleeping > 0 || m.waking == 0) {
			continue
		}
		m.stopReading()
		if work == nil {
			return
		}
		m.do(work)
		if m.reading {
			return
		}
		m.reading = true
	}
}

// do runs work without mu. It takes mu again even if work ends the goroutine.
func (m *Mux) do(work Work) {
	m.mu.Unlock()
	defer m.mu.Lock()
	work.Run()
}

// receive handles at most one datagram, and reports whether to go on reading.
// It is called with mu held, and releases it meanwhile.
func (m *Mux) receive() (work Work, ok bool) {
	m.message.Data, m.message.Flags = m.in.Buffer, 0
	if m.waking > 0 {
		m.message.Flags = rds.DontWait
	}
	ctx := m.readCtx
	m.receiving = true
	m.mu.Unlock()
	err := m.socket.RecvMsg(ctx, &m.message)
	interrupted := err != nil && ctx.Err() != nil && errors.Is(err, context.Canceled)
	if err != nil && !interrupted && !errors.Is(err, syscall.EAGAIN) {
		m.fail(err)
	}
	m.mu.Lock()
	m.receiving = false
	if err != nil {
		return nil, interrupted
	}
	return m.dispatch(), true
}
