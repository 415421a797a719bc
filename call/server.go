package call

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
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

// maxLateness is how much longer than usual a request may have been on its way. After
// that its caller may have given up, and is asked before the request runs.
const maxLateness = 50 * time.Millisecond

// maxTimeout keeps a deadline from overflowing the clock.
const maxTimeout = 1 << 62

type server struct {
	mux     *session.Mux
	config  Config
	log     *zap.Logger
	budget  budget
	slots   slots
	penalty atomic.Int32
	// method is that of the last request, which the next is likely to share. It is the reader's.
	method string

	served, failed atomic.Uint64
	running        atomic.Int64
}

// open admits or refuses a request.
func (s *server) open(from *session.Session, d *session.Datagram) session.Work {
	r, _ := parseRequest(d) // valid has seen it
	charge := callOverhead + len(r.metadata) + r.size
	reason, ok := uint64(failedNoHandler), false
	if len(r.metadata) > MaxMetadata {
		reason = failedMetadata
	} else if s.config.Handler != nil {
		reason, ok = s.budget.admit(from.Remote(), charge)
	}
	if !ok {
		s.mux.Refused.Add(1)
		from.Post(&session.Datagram{Kind: kindFailed, ID: d.ID, Value: reason})
		return nil
	}
	if s.method != string(r.method) {
		s.method = string(r.method)
	}
	c := &incoming{
		exchange: exchange{mux: s.mux, session: from, id: d.ID},
		server:   s, charge: charge, method: s.method, metadata: bytes.Clone(r.metadata), size: r.size,
	}
	c.ctx.call = c
	now := session.Now()
	if r.timeout > 0 {
		c.ctx.expiry = now + min(r.timeout, maxTimeout)
	}
	if r.extended && lateness(from, r.sentAt, now) > maxLateness {
		c.inDoubt.Store(true)
	}
	if s.config.ReuseRequests && len(r.inline) == r.size && d.Buffer.Bytes() != nil {
		c.body, c.buffer = slices.Clip(r.inline), d.Buffer
		d.Buffer = rds.Buffer{}
	} else if r.size < minRDMA { // clearing more would hold up the reader
		c.allocate()
		copy(c.body, r.inline)
	}
	if len(r.inline) < r.size {
		c.inPieces, c.piecesDue, c.filling = true, r.size, c.body
	}
	switch {
	case !from.Accept(d.ID, c):
		c.release()
	case s.penalty.Load() <= slowPenalty:
		return c
	default:
		go c.Run()
	}
	return nil
}

// lateness returns how much longer a request has taken than the quickest of its session.
func lateness(s *session.Session, sentAt, now time.Duration) time.Duration {
	skew := session.SkewOf(sentAt, now)
	s.Skew = min(s.Skew, skew)
	return skew - s.Skew
}

func (s *server) noteHandler(took time.Duration) {
	// An update that is lost in a race does no harm.
	if penalty := s.penalty.Load(); took > quickHandler {
		s.penalty.Store(min(penalty+slowPenalty, maxPenalty))
	} else if penalty > 0 {
		s.penalty.Store(penalty - 1)
	}
}

// incoming is the server's end of a call.
type incoming struct {
	exchange
	server   *server
	ctx      handlerContext
	method   string
	metadata []byte
	// inDoubt is set until the client has confirmed a request that came late.
	inDoubt  atomic.Bool
	size     int
	inPieces bool
	// piecesDue is how many more bytes may come in pieces. It is the reader's.
	piecesDue int

	// The rest belongs to Run.
	body    []byte     // the request
	pooled  *[]byte    // its buffer, if that is to be used again
	buffer  rds.Buffer // or that of its datagram
	reply   []byte     // for Config.Release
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
		if d.Value == endExpired {
			c.ctx.end(context.DeadlineExceeded)
		}
		c.Fail(context.Canceled)
	case d.Kind == kindStill:
		c.inDoubt.Store(false)
		c.mux.Wake(&c.waiter)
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
	c.ctx.end(context.Canceled)
}

func (c *incoming) allocate() {
	if c.server.config.ReuseRequests {
		c.pooled = getBuffer(c.size)
		c.body = (*c.pooled)[:c.size:c.size]
	} else {
		c.body = make([]byte, c.size)
	}
}

// Run takes the call from its request to its end.
func (c *incoming) Run() {
	var reply []byte
	var err error = errExited
	defer func() { c.finish(reply, err) }()
	if early := c.prepare(); early != nil {
		err = early
		return
	}
	reply, err = c.handle()
}

// prepare returns nil once the call has its whole request and a slot.
func (c *incoming) prepare() error {
	if c.inDoubt.Load() {
		c.post(kindAsk, 0, nil)
	}
	if c.inPieces {
		if err := c.fetchRequest(); err != nil {
			return err
		}
	}
	if c.inDoubt.Load() {
		c.awaitConfirmation()
	}
	if err := c.server.slots.take(&c.ctx, c.session.Remote()); err != nil {
		return err
	}
	c.hasSlot = true
	return nil
}

// awaitConfirmation returns when the client has said that it still waits, or the call has ended.
func (c *incoming) awaitConfirmation() {
	for c.inDoubt.Load() && c.ctx.Err() == nil {
		c.mux.Wait(&c.ctx, &c.waiter)
	}
}

func (c *incoming) handle() (reply []byte, err error) {
	start := session.Now()
	if err := c.ctx.errAt(start); err != nil {
		return nil, err
	}
	c.server.served.Add(1)
	c.server.running.Add(1)
	defer func() {
		if cause := recover(); cause != nil {
			err = errPanicked
			c.server.log.Error("a handler panicked", zap.String("method", c.method), zap.Stringer("caller", c.session.Remote()),
				zap.String("panic", fmt.Sprint(cause)), zap.ByteString("stack", debug.Stack()))
		}
		if err != nil {
			c.server.failed.Add(1)
		}
		c.server.running.Add(-1)
		c.server.noteHandler(session.Now() - start)
	}()
	reply, err = c.server.config.Handler(&c.ctx, c.method, c.body)
	c.reply = reply
	switch {
	case err != nil && errors.Is(err, c.ctx.Err()):
		return nil, c.ctx.Err()
	case err != nil:
		failed := &Error{Text: err.Error()}
		if coded, ok := errors.AsType[*Error](err); ok && c.session.Revision > 0 {
			failed.Code = coded.Code
		}
		return nil, failed
	case len(reply) > MaxBody:
		return nil, &Error{Text: tooLong("reply", len(reply), MaxBody).Error()}
	}
	return reply, nil
}

// finish answers. Every call that its client still waits for gets an answer, since the
// lack of one can mean that it did not run.
func (c *incoming) finish(reply []byte, err error) {
	c.body = nil
	waits := err == nil && (len(c.inlinePart(reply)) < len(reply) || !c.session.HasRoom())
	held := callOverhead + len(reply)
	if c.server.config.ReuseRequests { // the reply may lie in it
		held = max(held, c.charge)
	}
	if waits && !c.recharge(held) {
		c.mux.Refused.Add(1)
		waits, err = false, ErrBusy
	}
	if c.hasSlot {
		c.server.slots.give()
	}
	if waits {
		err = c.deliver(reply)
	} else if err == nil {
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
	failed, fromHandler := err.(*Error) //nolint:errorlint // it is never wrapped
	switch {
	case err == nil || errors.Is(err, context.Canceled):
	case fromHandler:
		c.answer(kindFailed, failedHandler|uint64(failed.Code)<<codeShift, []byte(failed.Text[:min(len(failed.Text), maxErrorText)]))
	case errors.Is(err, errStalled):
		c.mux.Refused.Add(1)
		c.answer(kindFailed, failedBusy, nil)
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
	c.ctx.end(context.Canceled)
	c.moving.Wait()
	if release := c.server.config.Release; release != nil && c.reply != nil {
		release(c.reply)
	}
	putBuffer(c.pooled)
	c.buffer.Release()
	c.reply, c.pooled = nil, nil // the handler may have kept its context
	c.recharge(0)
}

// kindArrived is an event that no datagram is: an RDMA read has brought its piece.
const kindArrived session.Kind = 255

func (c *incoming) fetchRequest() error {
	if c.body == nil {
		c.allocate()
		c.fill(c.body)
	}
	defer c.fill(nil)
	arrived := make([]bool, countPieces(c.body))
	for missing := len(arrived); missing > 0; {
		e, err := c.next(&c.ctx)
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
			e.place(piece)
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
	if err := c.awaitRoom(&c.ctx); err != nil {
		return err
	}
	inline := c.inlinePart(reply)
	c.answer(kindReply, uint64(len(reply)), inline)
	if len(inline) < len(reply) && c.isPushed(reply) {
		for number := range uint64(countPieces(reply)) {
			c.answer(kindPiece, number, pieceOf(reply, number))
		}
		return nil
	}
	for len(inline) < len(reply) { // until the client ends the call
		e, err := c.next(&c.ctx)
		piece := pieceOf(reply, e.value)
		switch {
		case err != nil:
		case piece == nil || e.kind != kindKey:
			err = c.violation()
		case binary.BigEndian.Uint64(e.payload) != 0:
			err = c.move(rds.RemoteWrite, e, piece)
		default:
			if err = c.awaitRoom(&c.ctx); err == nil {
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
