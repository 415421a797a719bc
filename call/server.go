package call

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
)

// The goroutine that receives a request runs it too, as long as handlers are quicker
// than handing one to another goroutine would be.
const (
	quickHandler = 20 * time.Microsecond
	// A slow handler costs slowPenalty points, and a quick one earns one back. The
	// first is free, since a thread that was merely preempted looks the same.
	slowPenalty = 32
	maxPenalty  = 4 * slowPenalty
)

type server struct {
	mux     *session.Mux
	handler Handler
	log     *zap.Logger
	budget  budget
	slots   slots
	penalty atomic.Int32
}

// open admits or refuses a request.
func (s *server) open(from *session.Session, d *session.Datagram) session.Work {
	r, _ := parseRequest(d) // valid has seen it
	charge := callOverhead + r.size
	reason, ok := uint64(failedNoHandler), false
	if s.handler != nil {
		reason, ok = s.budget.admit(from.Remote(), charge)
	}
	if !ok {
		s.mux.Refused.Add(1)
		from.Post(&session.Datagram{Kind: kindFailed, ID: d.ID, Value: reason})
		return nil
	}
	c := &incoming{
		exchange: exchange{mux: s.mux, session: from, id: d.ID},
		server:   s, charge: charge, method: string(r.method), size: r.size, body: bytes.Clone(r.inline),
	}
	if r.size > maxInline {
		c.piecesDue = r.size
	}
	if r.timeout > 0 {
		c.ctx, c.cancel = context.WithTimeout(callerContext{context.Background(), from}, r.timeout)
	} else {
		c.ctx, c.cancel = context.WithCancel(callerContext{context.Background(), from})
	}
	switch {
	case !from.Accept(d.ID, c):
		c.release()
	case r.size <= maxInline && s.penalty.Load() <= slowPenalty && s.slots.tryTake():
		c.hasSlot = true
		return c
	default:
		go c.Run()
	}
	return nil
}

func (s *server) noteHandler(took time.Duration) {
	// An update that is lost in a race does no harm.
	if penalty := s.penalty.Load(); took > quickHandler {
		s.penalty.Store(min(penalty+slowPenalty, maxPenalty))
	} else if penalty > 0 {
		s.penalty.Store(penalty - 1)
	}
}

// callerContext is what [Caller] finds.
type callerContext struct {
	context.Context
	session *session.Session
}

func (c callerContext) Value(key any) any {
	if key == (callerKey{}) {
		return c.session.Remote()
	}
	return nil
}

// incoming is the server's end of a call.
type incoming struct {
	exchange
	server *server
	ctx    context.Context
	cancel context.CancelFunc
	method string
	size   int
	// piecesDue is how many more bytes may come in pieces. It is the reader's.
	piecesDue int

	// The rest belongs to Run.
	body    []byte // the request
	charge  int
	hasSlot bool
	// moving counts RDMA operations, which borrow a body.
	moving   sync.WaitGroup
	inFlight atomic.Int32
}

// Receive implements [session.Exchange].
func (c *incoming) Receive(d *session.Datagram) {
	switch {
	case d.Kind == kindEnd:
		c.Fail(context.Canceled)
	case d.Kind == kindKey:
		c.exchange.Receive(d)
	case d.Kind == kindPiece && len(d.Payload) <= c.piecesDue:
		c.piecesDue -= len(d.Payload)
		c.exchange.Receive(d)
	default:
		c.Fail(c.violation())
	}
}

// Fail implements [session.Exchange].
func (c *incoming) Fail(err error) {
	c.exchange.Fail(err)
	c.cancel()
}

// Run takes the call from its request to its end.
func (c *incoming) Run() {
	var reply []byte
	var err error = HandlerError("the handler ended its goroutine")
	defer func() { c.finish(reply, err) }()
	if early := c.prepare(); early != nil {
		err = early
		return
	}
	reply, err = c.handle()
}

// prepare returns nil once the call has its whole request and a slot.
func (c *incoming) prepare() error {
	if c.size > maxInline {
		if err := c.fetchRequest(); err != nil {
			return err
		}
	}
	if !c.hasSlot {
		if err := c.server.slots.take(c.ctx, c.session.Remote()); err != nil {
			return err
		}
		c.hasSlot = true
	}
	return c.ctx.Err()
}

func (c *incoming) handle() (reply []byte, err error) {
	start := time.Now()
	defer func() {
		if cause := recover(); cause != nil {
			err = errPanicked
			c.server.log.Error("a handler panicked", zap.String("method", c.method), zap.Stringer("caller", c.session.Remote()),
				zap.String("panic", fmt.Sprint(cause)), zap.ByteString("stack", debug.Stack()))
		}
		c.server.noteHandler(time.Since(start))
	}()
	reply, err = c.server.handler(c.ctx, c.method, c.body)
	switch {
	case err != nil && errors.Is(err, c.ctx.Err()):
		return nil, c.ctx.Err()
	case err != nil:
		return nil, HandlerError(err.Error())
	case len(reply) > MaxBody:
		return nil, HandlerError(tooLong("reply", len(reply), MaxBody).Error())
	}
	return reply, nil
}

// finish answers. Every call that its client still waits for gets an answer, since the
// lack of one can mean that it did not run.
func (c *incoming) finish(reply []byte, err error) {
	c.body = nil
	waits := err == nil && (len(reply) > maxInline || !c.session.HasRoom())
	if waits && !c.recharge(callOverhead+len(reply)) {
		c.mux.Refused.Add(1)
		waits, err = false, ErrBusy
	}
	if c.hasSlot {
		c.server.slots.give()
	}
	if waits {
		go func() { c.end(c.deliver(reply)) }()
		return
	}
	if err == nil {
		c.answer(kindReply, uint64(len(reply)), reply)
	}
	c.end(err)
}

func (c *incoming) recharge(charge int) bool {
	if !c.server.budget.adjust(c.session.Remote(), charge-c.charge) {
		return false
	}
	c.charge = charge
	return true
}

func (c *incoming) end(err error) {
	if errors.Is(err, context.Canceled) { // by Fail, which has the reason
		c.mu.Lock()
		err = c.err
		c.mu.Unlock()
	}
	text, fromHandler := err.(HandlerError) //nolint:errorlint // it is never wrapped
	switch {
	case err == nil || errors.Is(err, context.Canceled):
	case fromHandler:
		c.answer(kindFailed, failedHandler, []byte(text[:min(len(text), maxErrorText)]))
	case errors.Is(err, context.DeadlineExceeded):
		c.answer(kindFailed, failedExpired, nil)
	case errors.Is(err, ErrBusy):
		c.answer(kindFailed, failedReplyDropped, nil)
	default:
		c.answer(kindFailed, failedViolation, nil)
	}
	c.session.Remove(c.id)
	c.release()
}

func (c *incoming) release() {
	c.cancel()
	c.moving.Wait()
	c.recharge(0)
}

// kindArrived is an event that no datagram is: an RDMA read has brought its piece.
const kindArrived = kindAgain + 1

func (c *incoming) fetchRequest() error {
	defer c.mux.WakeOn(c.ctx, &c.waiter)()
	c.body = make([]byte, c.size)
	arrived := make([]bool, countPieces(c.body))
	for missing := len(arrived); missing > 0; {
		e, err := c.next(c.ctx)
		if err != nil {
			return err
		}
		piece := pieceOf(c.body, e.value)
		switch {
		case piece == nil || arrived[e.value] || e.kind == kindPiece && len(e.payload) != len(piece):
			return c.violation()
		case e.kind == kindKey:
			if err := c.move(rds.RemoteRead, e, piece); err != nil {
				return err
			}
			continue
		case e.kind == kindPiece:
			copy(piece, e.payload)
			c.post(kindMoved, e.value, nil)
		}
		arrived[e.value] = true
		missing--
	}
	c.moving.Wait()
	return nil
}

// deliver sends a reply that has to wait for room or for the client's keys.
func (c *incoming) deliver(reply []byte) error {
	defer c.mux.WakeOn(c.ctx, &c.waiter)()
	if err := c.awaitRoom(c.ctx); err != nil {
		return err
	}
	c.answer(kindReply, uint64(len(reply)), inlinePart(reply))
	for len(reply) > maxInline { // until the client ends the call
		e, err := c.next(c.ctx)
		piece := pieceOf(reply, e.value)
		switch {
		case err != nil:
		case piece == nil || e.kind != kindKey:
			err = c.violation()
		case binary.BigEndian.Uint64(e.payload) != 0:
			err = c.move(rds.RemoteWrite, e, piece)
		default:
			if err = c.awaitRoom(c.ctx); err == nil {
				c.post(kindPiece, e.value, piece)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// move starts to read or write the piece that a key opens. If that fails for any
// reason, the piece goes in a datagram instead.
func (c *incoming) move(op rds.Access, key event, piece []byte) error {
	// The client's next key may overtake the notification of the last.
	if c.inFlight.Load() >= 2*MaxBody/pieceLen {
		return c.violation()
	}
	c.inFlight.Add(1)
	c.moving.Add(1)
	rdma := &rds.RDMA{Op: op, Cookie: rds.Cookie(binary.BigEndian.Uint64(key.payload)), Local: [][]byte{piece}}
	c.session.PostAfter(rdma, &session.Datagram{Kind: kindMoved, ID: c.id, Value: key.value}, func(err error) {
		defer c.moving.Done()
		c.inFlight.Add(-1)
		if err != nil {
			c.post(kindAgain, key.value, nil)
		} else if op == rds.RemoteRead {
			c.push(event{kind: kindArrived, value: key.value})
		}
	})
	return nil
}
