package session

import (
	"context"
	"errors"
	"sync"
	"syscall"

	"github.com/gords/gords/rds"
)

// maxAhead keeps what has been read in the processor's cache until it is used.
const maxAhead = 256 << 10

// One goroutine at a time is the reader, which keeps datagrams in order. One that has to
// wait becomes the reader if there is none, so a lone exchange needs no hand-off. Otherwise
// it sleeps until the reader wakes it. While nobody reads, the node wakes standBy.
//
// A reader that has woken others leaves when the socket is empty or it is maxAhead of them,
// and the last of them to run appoints the next. So what they send meanwhile shares a write.
type reader struct {
	reading, receiving bool    // the latter while it may be blocked
	leader             *Waiter // the reader, unless that is in the background
	// readCtx is that of the reader's receives. Once interrupted, it is replaced.
	readCtx          context.Context
	interrupt        context.CancelFunc
	sleeping, waking int // waiters; the latter were woken and have yet to run
	vacant           sync.Cond
	condemned        []*Session // end when the socket is next found empty
	readable         bool       // the last receive left a datagram
	// These count the bytes read while waiters have yet to run, and the receives while something is held.
	ahead, unpushed int

	// These belong to the reader.
	message rds.Message
	in      Datagram
}

// Waiter is where one goroutine at a time waits. The zero value is ready for use.
type Waiter struct {
	woken bool
	sleep chan struct{} // nil unless it sleeps
}

var sleeps = sync.Pool{New: func() any { return make(chan struct{}, 1) }}

// Wait returns once ctx has ended or w has been woken since its last Wait, or for no
// reason. It reads the socket meanwhile, so the caller holds no lock that an Exchange takes.
func (m *Mux) Wait(ctx context.Context, w *Waiter) {
	m.mu.Lock()
	defer m.unlock()
	m.wait(ctx, w)
}

func (m *Mux) wait(ctx context.Context, w *Waiter) {
	leads := !w.woken && !m.reading && m.waking == 0
	if leads {
		m.lead(ctx, w)
	}
	if !w.woken {
		w.sleep = sleeps.Get().(chan struct{})
		m.sleeping++
	}
	if leads {
		m.stopReading()
	}
	if sleep := w.sleep; sleep != nil {
		m.unlock()
		select {
		case <-sleep:
		case <-ctx.Done():
			m.Wake(w)
			<-sleep
		}
		sleeps.Put(sleep)
		m.mu.Lock()
		m.waking--
		if !m.reading {
			m.stopReading()
		}
	}
	w.woken = false
}

// lead reads until w is woken, or it is the turn of those that it has woken.
func (m *Mux) lead(ctx context.Context, w *Waiter) {
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, func() { m.Wake(w) })()
	}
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

// Wake ends the present or next Wait of w.
func (m *Mux) Wake(w *Waiter) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.wake(w)
}

func (m *Mux) wake(w *Waiter) {
	w.woken = true
	if w.sleep != nil {
		w.sleep <- struct{}{}
		w.sleep = nil
		m.sleeping--
		m.waking++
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
		m.unlock()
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
	if m.waking == 0 {
		m.ahead = 0
	}
	ctx, condemned := m.readCtx, len(m.condemned)
	m.message.Flags = 0
	if m.waking > 0 || condemned > 0 {
		m.message.Flags = rds.DontWait
	}
	m.receiving = true
	if m.held.Load() {
		m.unpushed++
	}
	m.unlock()
	var err error
	m.in.Buffer, err = m.socket.RecvBuffer(ctx, &m.message)
	readable := m.socket.Readable()
	m.mu.Lock()
	m.readable = readable
	m.receiving, ok = false, err == nil || errors.Is(err, context.Canceled)
	switch {
	case err == nil:
		work = m.dispatch()
		m.in.Buffer.Release()
		m.ahead += m.message.Size
		ok = m.waking == 0 || m.ahead < maxAhead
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
