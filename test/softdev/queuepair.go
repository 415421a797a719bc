//go:build linux && !gords_portable

package softdev

import (
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
)

// MaxInline is the size of the largest inline send.
const MaxInline = 192

type queuePair struct {
	resource
	endpoint       *endpoint
	number         uint32
	peer           *queuePair // once connected
	failed         bool
	stopped        func()
	sendCQ, recvCQ *completionQueue

	sendSlots, recvSlots int
	sendsUsed, recvsUsed int
	sends, recvs         fifo[verbs.Work] // not yet carried out
	unsignaled           int              // sends done since the last completion
	hidden               fifo[entry]      // completions of sends that are held
}

func (e *endpoint) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	if err := e.device.enter(CallCreateQP, e.route.Remote.Addr()); err != nil {
		return nil, err
	}
	defer e.unlock()
	sendCQ, sendOK := config.SendCQ.(*completionQueue)
	recvCQ, recvOK := config.RecvCQ.(*completionQueue)
	if !sendOK || !recvOK || e.qp != nil {
		return nil, unix.EINVAL
	}
	if limit := e.limits.Work; limit > 0 && max(config.SendSlots, config.RecvSlots) > limit {
		return nil, unix.ENOMEM
	}
	// Numbers are used again at once, which exposes whoever relies on them.
	number := uint32(1)
	for e.queuePairs[number] != nil {
		number++
	}
	e.qp = &queuePair{
		resource: e.child("queue pair", &e.usage.QPs), endpoint: e, number: number, stopped: config.Stopped,
		sendCQ: sendCQ, recvCQ: recvCQ, sendSlots: config.SendSlots, recvSlots: config.RecvSlots,
	}
	e.queuePairs[number] = e.qp
	sendCQ.armCall, recvCQ.armCall = CallArmSend, CallArmRecv
	for _, q := range []*completionQueue{sendCQ, recvCQ} {
		q.peer = e.route.Remote.Addr()
		q.children++
	}
	return e.qp, nil
}

// destroy reports nothing for the work that is pending.
func (q *queuePair) destroy() {
	q.failed, q.sends, q.recvs = true, fifo[verbs.Work]{}, fifo[verbs.Work]{}
	q.sendCQ.children--
	q.recvCQ.children--
	delete(q.queuePairs, q.number)
	_ = q.release()
}

func (q *queuePair) Number() uint32 { return q.number }

func (q *queuePair) MaxInline() int { return MaxInline }

func (q *queuePair) PostSend(work []verbs.Work) error {
	if err := q.called(CallPostSend, q.sendCQ.peer); err != nil {
		return err
	}
	q.lock()
	defer q.unlock()
	if q.peer == nil && !q.failed {
		return unix.EINVAL
	}
	q.stats.Posts++
	q.stats.Requests += len(work)
	for _, w := range work {
		if w.Flags&verbs.Signaled != 0 {
			q.stats.Signaled++
		}
		if !isSend(&w) {
			q.stats.Transfers++
		}
		if w.Flags&verbs.Inline != 0 {
			q.stats.Inline++
			if len(w.Buf) > MaxInline || w.Op == verbs.OpRead {
				return q.misused("a request cannot be inline")
			}
		}
	}
	err := q.enqueue(work, &q.sends, &q.sendsUsed, q.sendSlots)
	q.run()
	return err
}

func (q *queuePair) PostRecv(work []verbs.Work) error {
	if err := q.called(CallPostRecv, q.recvCQ.peer); err != nil {
		return err
	}
	q.lock()
	defer q.unlock()
	q.stats.RecvPosts++
	err := q.enqueue(work, &q.recvs, &q.recvsUsed, q.recvSlots)
	if q.peer != nil {
		q.peer.run()
	}
	return err
}

func (q *queuePair) enqueue(work []verbs.Work, queue *fifo[verbs.Work], used *int, slots int) error {
	if err := q.usable(); err != nil {
		return err
	}
	for _, w := range work {
		if *used == slots {
			q.stats.FailedPosts++
			return unix.ENOMEM
		}
		*used++
		queue.push(w)
		if q.failed {
			q.fail()
		}
	}
	return nil
}

func isSend(work *verbs.Work) bool {
	return work.Op == verbs.OpSend || work.Op == verbs.OpSendImmediate
}

// run carries out sends in order until one has to wait.
func (q *queuePair) run() {
	for q.sends.len() > 0 {
		work := q.sends.first()
		if isSend(work) && !q.peer.failed && q.peer.recvs.len() == 0 {
			q.stats.NotReady++
			if q.limits.NoRNRRetry {
				q.finishSend(verbs.ReceiverNotReady)
			}
			return
		}
		verdict := Proceed
		if q.onWork != nil {
			verdict = q.onWork(q.sendCQ.peer, *work)
		}
		switch verdict {
		case Hold:
			return
		case Proceed:
			q.finishSend(q.execute(work))
		case BreakAfter:
			q.execute(work)
			q.sever()
		case BreakBefore:
			q.sever()
		}
	}
}

func (q *queuePair) execute(work *verbs.Work) verbs.Status {
	var need verbs.Access
	if work.Op == verbs.OpRead {
		need = verbs.LocalWrite
	}
	local := q.endpoint.device.memory(work.LocalKey, verbs.Address(work.Buf), len(work.Buf), need)
	switch {
	case local == nil && (len(work.Buf) > 0 || !isSend(work)):
		return verbs.LocalProtection
	case q.peer.failed:
		return verbs.RetriesExceeded
	case isSend(work):
		return q.peer.receive(local, work.Immediate)
	case !q.peer.endpoint.open:
		q.peer.fail()
		return verbs.RemoteInvalid
	}
	need = verbs.RemoteWrite
	if work.Op == verbs.OpRead {
		need = verbs.RemoteRead
	}
	remote := q.peer.endpoint.device.memory(work.RemoteKey, work.RemoteAddr, len(local), need)
	switch {
	case remote == nil:
		q.peer.fail()
		return verbs.RemoteAccess
	case work.Op == verbs.OpRead:
		copy(local, remote)
	default:
		copy(remote, local)
	}
	return verbs.Success
}

// receive places a message, and returns the status for its sender.
func (q *queuePair) receive(message []byte, immediate uint32) verbs.Status {
	work := q.recvs.first()
	buf := q.endpoint.device.memory(work.LocalKey, verbs.Address(work.Buf), len(work.Buf), verbs.LocalWrite)
	ours, theirs := verbs.LocalLength, verbs.RemoteInvalid
	switch {
	case buf == nil:
		ours, theirs = verbs.LocalProtection, verbs.RemoteOperation
	case len(message) <= len(buf):
		q.finishRecv(verbs.Completion{Len: uint32(copy(buf, message)), Immediate: immediate})
		return verbs.Success
	}
	q.finishRecv(verbs.Completion{Status: ours})
	q.fail()
	return theirs
}

func (q *queuePair) finishRecv(c verbs.Completion) {
	c.ID = q.recvs.pop().ID
	q.recvCQ.add(entry{c, &q.recvsUsed, 1})
}

func (q *queuePair) finishSend(status verbs.Status) {
	work := q.sends.pop()
	q.unsignaled++
	if status != verbs.Success || work.Flags&verbs.Signaled != 0 {
		q.hidden.push(entry{verbs.Completion{ID: work.ID, Status: status}, &q.sendsUsed, q.unsignaled})
		q.unsignaled = 0
		q.showCompletions()
	}
	if status != verbs.Success && !q.failed {
		q.fail()
	}
}

func (q *queuePair) showCompletions() {
	for !q.holdSends && q.hidden.len() > 0 {
		q.sendCQ.add(q.hidden.pop())
	}
}

// fail puts the pair in the error state, and flushes its work.
func (q *queuePair) fail() {
	q.failed = true
	for q.sends.len() > 0 {
		q.finishSend(verbs.Flushed)
	}
	for q.recvs.len() > 0 {
		q.finishRecv(verbs.Completion{Status: verbs.Flushed})
	}
	if q.stopped != nil && q.quirks.SilentFlush { // otherwise it would hide a lost event
		q.stopped()
	}
}

// sever fails both ends, and blames the send whose turn it is.
func (q *queuePair) sever() {
	if q.sends.len() > 0 {
		q.finishSend(verbs.RetriesExceeded)
	}
	q.fail()
	q.peer.fail()
}
