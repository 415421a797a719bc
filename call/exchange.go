package call

import (
	"bytes"
	"context"
	"sync"

	"github.com/gords/gords/internal/session"
)

// maxEvents is more than a peer that keeps to the window can have waiting.
const maxEvents = MaxBody/pieceLen + 4*window

// event is a datagram, with a payload of its own, or the end of an RDMA operation. The
// payload of a piece may be in its place already.
type event struct {
	kind    session.Kind
	value   uint64
	payload []byte
}

// place copies a piece that came before there was a body to fill.
func (e event) place(piece []byte) {
	if &piece[0] != &e.payload[0] {
		copy(piece, e.payload)
	}
}

// exchange is what both ends of a call have: a way to the other, and a queue of what
// has come from there for the one goroutine that drives this end.
type exchange struct {
	mux     *session.Mux
	session *session.Session
	id      uint64
	waiter  session.Waiter

	mu     sync.Mutex
	events []event
	first  [1]event // spares most calls an allocation
	err    error    // follows the events
	// filling is the body whose pieces are due, while the reader may write to it.
	filling []byte
}

func (x *exchange) post(kind session.Kind, value uint64, payload []byte) {
	x.session.Post(&session.Datagram{Kind: kind, ID: x.id, Value: value, Payload: payload})
}

// answer posts the result of a call, which closing the endpoint waits for.
func (x *exchange) answer(kind session.Kind, value uint64, payload []byte) {
	x.session.PostData(&session.Datagram{Kind: kind, ID: x.id, Value: value, Payload: payload, Hold: true})
}

// awaitRoom returns when a body or piece may be posted.
func (x *exchange) awaitRoom(ctx context.Context) (err error) {
	for err == nil && !x.session.HasRoom() {
		if err = ctx.Err(); err == nil {
			err = x.session.AwaitRoom(ctx, &x.waiter)
		}
	}
	return err
}

// Receive implements [session.Exchange].
func (x *exchange) Receive(d *session.Datagram) {
	x.mu.Lock()
	payload := pieceOf(x.filling, d.Value)
	if d.Kind == kindPiece && len(payload) == len(d.Payload) {
		copy(payload, d.Payload)
	} else {
		payload = bytes.Clone(d.Payload)
	}
	x.mu.Unlock()
	x.push(event{d.Kind, d.Value, payload})
}

// fill lets the reader put pieces into body, which it does not touch after fill(nil).
func (x *exchange) fill(body []byte) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.filling = body
}

func (x *exchange) push(e event) {
	x.mu.Lock()
	if x.events == nil {
		x.events = x.first[:0]
	}
	if x.err == nil && len(x.events) == maxEvents {
		x.err = x.violation()
	}
	if x.err == nil {
		x.events = append(x.events, e)
	}
	x.mu.Unlock()
	x.mux.Wake(&x.waiter)
}

// Fail implements [session.Exchange].
func (x *exchange) Fail(err error) {
	x.mu.Lock()
	if x.err == nil {
		x.err = err
	}
	x.mu.Unlock()
	x.mux.Wake(&x.waiter)
}

func (x *exchange) violation() error {
	x.mux.Malformed.Add(1)
	return errViolation
}

// next waits for an event.
func (x *exchange) next(ctx context.Context) (event, error) {
	for {
		x.mu.Lock()
		if len(x.events) > 0 {
			e := x.events[0]
			x.events[0], x.events = event{}, x.events[1:]
			x.mu.Unlock()
			return e, nil
		}
		err := x.err
		x.mu.Unlock()
		if err == nil {
			err = ctx.Err()
		}
		if err != nil {
			return event{}, err
		}
		x.mux.Wait(ctx, &x.waiter)
	}
}
