package session

import (
	"context"
	"errors"
	"sync"
	"syscall"

	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/rds"
)

// One goroutine at a time is the reader, which keeps datagrams in order. One that has to
// wait becomes the reader if there is none, so a lone exchange needs no hand-off. Otherwise
// it sleeps until the reader wakes it. While nobody reads, the node wakes standBy.
//
// A reader that has woken others leaves when the socket is empty, and the last of them
// to run appoints the next. So what they send meanwhile shares a write.
type reader struct {
	reading, receiving bool    // the latter while it may be blocked
	leader             *Waiter // the reader, unless that is in the background
	// readCtx is that of the reader's receives. Once interrupted, it is replaced.
	readCtx          context.Context
	interrupt        context.CancelFunc
	sleeping, waking int // waiters; the latter were woken and have yet to run
	vacant           sync.Cond
	condemned        []*Session // end when the socket is next found empty

	// These belong to the reader.
	message rds.Message
	in      Datagram
}

// Waiter is where one goroutine at a time waits. The zero value is ready for use.
type Waiter struct {
	woken, asleep bool
	cond          sync.Cond
	mux           *Mux
}

// Wait returns once w has been woken since its last Wait. It reads the socket
// meanwhile, so the caller holds no lock that an Exchange takes.
func (m *Mux) Wait(w *Waiter) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.wait(w)
}

func (m *Mux) wait(w *Waiter) {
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

// await is wait until the ticket, of a queue that is woken only under mu, is stale.
func (m *Mux) await(ticket wait.Ticket, w *Waiter) {
	w.mux = m
	entry := wait.Entry{Waker: (*waker)(w)}
	ticket.Add(&entry)
	m.wait(w)
	entry.Remove()
}

type waker Waiter

func (w *waker) Wake() { w.mux.wake((*Waiter)(w)) }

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

func (m *Mux) wake(w *Waiter) {
	w.woken = true
	if w.asleep {
		w.asleep = false
		m.sleeping--
		m.waking++
		w.cond.Signal()
	} else if m.leader == w {
		m.rouse()
	}
}

// rouse sees to it that there is a reader, and that it looks up.
func (m *Mux) rouse() {
	if m.receiving {
		m.interrupt()
		m.readCtx, m.interrupt = context.WithCancel(context.Background())
	} else if !m.reading {
		m.reading = true
		go m.readInBackground()
	}
}

func (m *Mux) stopReading() {
	m.reading = false
	switch {
	case m.waking > 0 || m.stopped.Err() != nil:
	case m.sleeping > 0 || len(m.condemned) > 0:
		m.rouse()
	default:
		m.vacant.Signal()
	}
}

func (m *Mux) standBy() {
	for peek := (rds.Message{Flags: rds.Peek | rds.Standby}); m.stopped.Err() == nil; {
		_ = m.socket.RecvMsg(m.stopped, &peek) // the reader meets the error again
		m.mu.Lock()
		if !m.reading && m.waking == 0 {
			m.rouse()
		}
		if m.stopped.Err() == nil {
			m.vacant.Wait()
		}
		m.mu.Unlock()
	}
}

// readInBackground is the reader until it has woken the last sleeper, who can do
// its own reading from then on.
func (m *Mux) readInBackground() {
	m.mu.Lock()
	for {
		work, ok := m.receive()
		if work == nil && ok && (m.sleeping > 0 || m.waking == 0) {
			continue
		}
		m.stopReading()
		m.mu.Unlock()
		if work == nil {
			return
		}
		work.Run()
		m.mu.Lock()
		if m.reading {
			m.mu.Unlock()
			return
		}
		m.reading = true
	}
}

// receive handles at most one datagram, and reports whether to go on reading. It releases mu meanwhile.
func (m *Mux) receive() (work Work, ok bool) {
	ctx, condemned := m.readCtx, len(m.condemned)
	m.message.Data, m.message.Flags = m.in.Buffer, 0
	if m.waking > 0 || condemned > 0 {
		m.message.Flags = rds.DontWait
	}
	m.receiving = true
	m.mu.Unlock()
	err := m.socket.RecvMsg(ctx, &m.message)
	m.mu.Lock()
	m.receiving, ok = false, err == nil || errors.Is(err, context.Canceled)
	switch {
	case err == nil:
		work = m.dispatch()
	case errors.Is(err, syscall.EAGAIN):
		for _, s := range m.condemned[:condemned] {
			if s == s.peer.dialled || s == s.peer.accepted {
				s.giveUp(s.verdict)
			}
		}
		m.condemned = m.condemned[condemned:]
	case errors.Is(err, rds.ErrNodeRestarted):
		for _, p := range m.peers {
			p.drop(errRestarted)
		}
	case !ok:
		m.later(func() { m.fail(err) })
	}
	if len(m.deferred) > 0 {
		m.unlock()
		m.mu.Lock()
	}
	return work, ok
}
