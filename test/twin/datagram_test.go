//go:build linux && !gords_portable

package twin

import (
	"errors"
	"time"

	"github.com/gords/gords/rds"
)

// other returns the peer or the neighbour.
func (w *world) other() *rds.Socket {
	if w.chance(3) {
		return w.neighbour
	}
	return w.peer
}

func (w *world) name(addr rds.Addr) string {
	switch addr {
	case w.addr(w.peer):
		return "the peer"
	case w.addr(w.neighbour):
		return "the neighbour"
	}
	return "another"
}

func (w *world) message(to rds.Addr, limit int) rds.Message {
	segments := w.split(w.content(w.size(limit) - 1))
	return rds.Message{Addr: to, Data: segments[0], More: segments[1:]}
}

// complete notes the end of a message of the subject that had Notify.
func (w *world) complete() {
	n, err := w.subject.RecvNotification(w.ctx, 0)
	w.must(err)
	w.note("notification %d of token %d: %s", n.Kind, n.Token, outcome(n.Err))
}

func (w *world) send() {
	to := w.other()
	batch := make([]rds.Message, w.size(8))
	for i := range batch {
		batch[i] = w.message(w.addr(to), 256<<10)
		if w.chance(4) {
			batch[i].Flags = rds.Borrow
		}
	}
	last := &batch[len(batch)-1]
	if w.chance(2) {
		last.Flags |= rds.Notify
		last.Token = w.random.Uint64()
	}
	sent, err := w.subject.SendBatch(w.ctx, batch)
	w.must(err)
	if last.Flags&rds.Notify != 0 {
		w.complete()
	}
	w.note("flush: %s", outcome(w.subject.Flush(w.ctx)))
	m := rds.Message{Data: make([]byte, 256<<10), Flags: rds.DontWait} // acknowledged means queued
	for range sent {
		w.must(w.pastRestarts(func() error { return to.RecvMsg(w.ctx, &m) }))
		w.note("%s got %d bytes, %08x", w.name(w.addr(to)), m.Size, sum(m.Data[:m.N]))
	}
}

func (w *world) sendInVain() {
	m := w.message(w.addr(w.other()), 64<<10)
	switch w.random.IntN(4) {
	case 0:
		m.Addr.Port = unbound
	case 1:
		m.Data = make([]byte, rds.MaxDatagram+1)
	case 2:
		m.Expiry = time.Unix(1, 0)
	case 3:
		m.Cookie = 1 << 32 // not of this socket
	}
	if w.chance(2) {
		m.Flags = rds.Notify
	}
	err := w.subject.SendMsg(w.ctx, &m)
	if !m.Expiry.IsZero() {
		w.expire(&m, err)
		return
	}
	w.note("send: %s", outcome(err))
	if err == nil && m.Flags == rds.Notify {
		w.complete()
	}
	w.note("flush: %s", outcome(w.subject.Flush(w.ctx)))
}

// expire follows a send that came too late. The call itself says so if it had to wait at all.
func (w *world) expire(m *rds.Message, err error) {
	if err == nil && m.Flags == rds.Notify {
		n, failed := w.subject.RecvNotification(w.ctx, 0)
		w.must(failed)
		err = n.Err
	} else if err == nil {
		err = w.subject.Flush(w.ctx)
	}
	w.note("expired: %v, and then flush: %s", errors.Is(err, rds.ErrExpired), outcome(w.subject.Flush(w.ctx)))
}

// nextSender reads what others have sent, and enough to stay clear of congestion.
func (w *world) nextSender(s *rds.Socket) {
	for w.unread > 0 && s != w.lastSender || w.unread > 16 {
		w.receive()
	}
	w.lastSender = s
}

func (w *world) beSentTo() {
	from := w.other()
	w.nextSender(from)
	for range w.size(12) {
		w.must(from.SendMsg(w.ctx, new(w.message(w.subjectFor(from), 64<<10))))
		w.unread++
	}
	w.must(from.Flush(w.ctx))
}

func (w *world) receive() {
	batch := make([]rds.Message, w.size(4))
	buffers := make([][]byte, len(batch))
	for i := range batch {
		buffers[i] = make([]byte, w.size(64<<10))
		segments := w.split(buffers[i])
		batch[i] = rds.Message{Data: segments[0], More: segments[1:], Flags: rds.DontWait}
	}
	peek := w.chance(5)
	if peek {
		batch[0].Flags |= rds.Peek
	}
	// A batch may end early, so it is filled in as many calls as that takes.
	want := min(len(batch), w.unread)
	if peek || want == 0 {
		want = 1
	}
	for filled := 0; filled < want; {
		err := w.pastRestarts(func() error {
			n, err := w.subject.RecvBatch(w.ctx, batch[filled:])
			filled += n
			return err
		})
		if err != nil {
			w.note("receive with %d unread: %s", w.unread, outcome(err))
			w.unread = 0
			return
		}
	}
	for i, m := range batch[:want] {
		w.note("%d of %d bytes from %s, %08x", m.N, m.Size, w.name(m.Addr), sum(buffers[i][:m.N]))
	}
	if !peek {
		w.unread -= want
	}
}

// connect has a socket send to the subject while that is connected to it, or to another.
func (w *world) connect() {
	from := w.other()
	w.nextSender(from)
	w.must(w.subject.Connect(w.addr(w.other())))
	w.must(from.SendMsg(w.ctx, new(w.message(w.subjectFor(from), 1024))))
	err := from.Flush(w.ctx)
	if err == nil {
		w.unread++
	}
	w.note("from %s: %s", w.name(w.addr(from)), outcome(err))
	w.must(w.subject.Connect(rds.Addr{}))
}
