//go:build linux && !gords_portable

package emulate

import (
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/preload"
	"github.com/gords/gords/rds"
)

// The preloaded library moves plain datagrams through queues in shared memory. What it
// has queued is sent before any trapped call is served. What it may receive is the start
// of inbox.ahead, and is recalled whenever the input needs a decision.

// library is what a socket keeps for the preloaded library.
type library struct {
	// queues is nil until the library has asked for them.
	queues *preload.Queues
	// woken has a value when the library has woken the socket.
	woken chan struct{}
	// receives says that the program takes datagrams, so that reading ahead pays.
	receives bool
	// guarded says that the descriptor is exposed while a receiver of the library may still
	// remove a token. There is then one token at a time, and a receipt tells who took it.
	guarded bool
	// These are reused.
	batch []rds.Message
	added []preload.Slot
}

// serveLibrary serves its requests.
func (s *socket) serveLibrary(c *call) (int, error) {
	switch c.Int(1) {
	case preload.RequestRepair:
		return 0, s.repairTokens(c)
	case preload.RequestMisread:
		err := s.withdrawTokens(c)
		claimed := min(s.misread, 1)
		s.misread -= claimed
		return claimed, err
	}
	if s.queues == nil {
		queues, err := preload.NewQueues()
		if err != nil {
			return 0, err
		}
		s.queues, s.wakes = queues, true
		_ = s.watch(s.emulator.epoll, unix.EPOLL_CTL_MOD) // cannot fail on an open socket
		stopPreempting()
		go s.followLibrary()
	}
	return c.Install(s.queues.File, -1, true)
}

// stopPreempting keeps this process from taking the CPU of a program that wakes it. Where
// no CPU is idle, each datagram would otherwise cost two switches and a write of its own.
var stopPreempting = sync.OnceFunc(func() {
	threads, _ := os.ReadDir("/proc/self/task") // any failure here only costs speed
	for _, entry := range threads {
		thread, _ := strconv.Atoi(entry.Name())
		if attr, err := unix.SchedGetAttr(thread, 0); err == nil && attr.Policy == unix.SCHED_NORMAL {
			_ = unix.SchedSetAttr(thread, &unix.SchedAttr{Policy: unix.SCHED_BATCH, Nice: attr.Nice}, 0)
		}
	}
})

func (s *socket) followLibrary() {
	for closed := false; !closed; {
		<-s.woken
		s.mu.Lock()
		if closed = s.closed; !closed {
			s.queues.Sleep()
			s.collectSends()
			s.wake()
		}
		s.mu.Unlock()
	}
}

// rouse needs no lock.
func (l *library) rouse() {
	select {
	case l.woken <- struct{}{}:
	default:
	}
}

// noteSlowness is for a socket's first trapped send or receive.
func (s *socket) noteSlowness() {
	if s.queues == nil {
		s.emulator.remark(s.emulator.log.Info, "a program sends or receives without the preloaded library, which is slow; "+
			"it may be static, or make its system calls itself")
	}
}

// closeQueues sends what is left in them.
func (s *socket) closeQueues() {
	if s.queues == nil {
		return
	}
	s.queues.Grant(0)
	s.collectSends()
	s.recallInput()
	s.ahead, s.tokens = nil, nil
	s.queues.Close()
	s.queues = nil
	s.rouse()
}

// collectSends passes on what the library has accepted.
func (s *socket) collectSends() {
	if s.queues == nil || s.port == nil {
		return
	}
	defer s.queues.ReleaseSends()
	s.batch = s.batch[:0]
	for _, send := range s.queues.TakeSends() {
		to, err := s.peer, error(nil)
		if len(send.Name) > 0 {
			to, err = parseAddress(send.Name, usualErrors)
		}
		if err != nil {
			s.lose(rds.Addr{}, 1, err)
			continue
		}
		s.batch = append(s.batch, rds.Message{Addr: to, Data: send.Data, Flags: rds.DontWait})
		s.accepted += headerSize + len(send.Data)
	}
	sent := 0
	if len(s.batch) > 0 && len(s.backlogs) == 0 {
		sent, _ = s.port.SendBatch(context.Background(), s.batch) // submit meets the same error
	}
	for _, m := range s.batch[sent:] {
		s.submitAccepted(&outgoing{Message: m})
	}
}

// submitAccepted is for a datagram that it is too late to refuse.
func (s *socket) submitAccepted(m *outgoing) {
	err := s.submit(m)
	if err == nil {
		return
	}
	s.revokeApprovals()
	if errors.Is(err, unix.ENOBUFS) {
		s.postpone(m, false)
		s.backlogs[m.Addr].congested = true
	} else {
		s.lose(m.Addr, 1, err)
	}
}

// revokeApprovals is for when a destination may no longer take datagrams.
func (l *library) revokeApprovals() {
	if l.queues != nil {
		l.queues.Revoke()
	}
}

// grantCredit says how much the library may accept. The port cannot be asked for its room,
// but surely has some for the first bufferful. Beyond that, the library goes on only
// once the port has taken more than it can hold, which shows that peers acknowledge.
func (s *socket) grantCredit() {
	if s.queues == nil {
		return
	}
	credit := s.sendBuffer
	for _, b := range s.backlogs {
		credit -= b.bytes
	}
	if s.accepted <= s.sendBuffer+min(s.sendBuffer, 2*preload.SlotSize) {
		credit = min(credit, s.sendBuffer-s.accepted)
	}
	if s.hinted || s.full() {
		credit = 0
	}
	s.queues.Grant(credit)
}

// mayOffer reports whether a receive would get a bare datagram, if anything.
func (s *socket) mayOffer() bool {
	return s.queues != nil && s.receives && !s.exposed && len(s.tokens)+s.queues.Tokens() < maxTokens/2 &&
		len(s.completed)+len(s.released)+len(s.operations)+len(s.staged) == 0 && s.cleared == 0 && !s.hinted &&
		s.timestamp == 0 && s.trace[0] == 0
}

// reviewOffer forgets what the library has received, and recalls the rest if it must.
func (s *socket) reviewOffer() {
	if s.mayOffer() {
		s.ahead = slices.Delete(s.ahead, 0, s.queues.Taken())
	} else {
		s.recallInput()
	}
}

// recallInput leaves the input and its tokens to the supervisor.
func (s *socket) recallInput() {
	if s.queues != nil {
		taken, tokens := s.queues.Recall()
		s.ahead = slices.Delete(s.ahead, 0, taken)
		s.tokens = append(s.tokens, make([]token, tokens)...)
	}
}

// offerInput gives the library what it can take, and reports whether the descriptor's
// readiness for input is now its business.
func (s *socket) offerInput() bool {
	if !s.mayOffer() {
		return false
	}
	room := s.receiveBuffer - s.bytesAhead()
	for s.hasHead && s.head.Cookie == 0 && s.head.Size <= min(room, preload.SlotSize) {
		room -= s.head.Size
		if !s.readIntoSlot() {
			break
		}
	}
	more := s.hasHead || s.headError != nil
	if len(s.ahead) == 0 && (more || len(s.tokens) > 0) {
		s.recallInput()
		return false
	}
	s.added = s.added[:0]
	for _, d := range s.ahead[s.queues.Offered():] {
		s.added = append(s.added, d.slot)
	}
	post := s.queues.Offer(s.added, len(s.tokens), more, s.news)
	s.tokens = s.tokens[:0]
	if post {
		_ = sendNow(s.own, nil) // fails only after the last close
	}
	return true
}

// readIntoSlot moves the port's first datagram to ahead, if there is a slot for it.
func (s *socket) readIntoSlot() bool {
	slot, buffer := s.queues.NewSlot()
	if slot == 0 {
		return false
	}
	s.head = rds.Message{Data: buffer, Flags: rds.DontWait}
	err := s.port.RecvMsg(context.Background(), &s.head)
	if err == nil {
		var name [unix.SizeofSockaddrInet6]byte
		s.head.Data = buffer[:s.head.N]
		s.queues.Describe(slot, appendAddress(name[:0], s.head.Addr), s.head.N)
		s.ahead, s.news = append(s.ahead, early{s.head, slot}), true
	} else {
		s.queues.Release(slot)
	}
	s.hasHead = false
	s.refreshHead()
	return err == nil
}

// deductAhead has the port congested when it and the queue together hold a bufferful.
// That matters only while the queue cannot take all. It goes by quarters, since each
// change may be a call to rdsd.
func (s *socket) deductAhead() {
	deducted := 0
	if s.hasHead && s.queues != nil && !s.exposed {
		quarter := max(s.receiveBuffer/4, 1)
		deducted = (s.bytesAhead() + quarter/2) / quarter * quarter
	}
	if deducted != s.deducted {
		s.deducted = deducted
		_ = s.port.SetReadBuffer(s.portReadBuffer()) // if the node has gone, the next call tells
	}
}

// repairTokens empties the descriptor, whatever the library was removing from it.
func (s *socket) repairTokens(c *call) error {
	if s.queues == nil || s.exposed {
		return s.withdrawTokens(c)
	}
	theirs, err := c.borrow(&s.descriptor)
	if err != nil {
		return err
	}
	s.recallInput()
	s.queues.DismissRemovers()
	for err == nil {
		_, err = takeNow(theirs, nil)
	}
	s.tokens = s.tokens[:0]
	return nil
}

// endOffers comes before the tokens become datagrams. A receiver that is about to remove
// one may stay stopped for any time, or be dead, so it is not waited for.
func (s *socket) endOffers(c *call) error {
	if s.queues == nil {
		return nil
	}
	if err := s.repairTokens(c); err != nil || !s.queues.Removing() {
		return err
	}
	if err := unix.SetsockoptInt(int(c.borrowed), unix.SOL_SOCKET, unix.SO_PASSCRED, 1); err != nil {
		return err
	}
	s.queues.TakeReceipt() // of an empty token
	s.guarded = true
	return nil
}

// removedByLibrary reports whether the token that has gone was taken by mistake, and so
// is no input that the program has got.
func (l *library) removedByLibrary() bool { return l.guarded && l.queues.TakeReceipt() }
