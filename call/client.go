package call

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"time"

	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
)

// Call has the server at to run a request, and waits for its reply until ctx ends or
// the server is found dead. A method's name has up to 255 bytes. Nothing touches
// request once Call has returned. Errors are [*net.OpError] values.
func (e *Endpoint) Call(ctx context.Context, to rds.Addr, method string, request []byte) (reply []byte, err error) {
	switch {
	case len(method) > maxMethod:
		err = notRun(tooLong("method name", len(method), maxMethod))
	case len(request) > MaxBody:
		err = notRun(tooLong("request", len(request), MaxBody))
	default:
		for again := true; again; {
			c := &outgoing{exchange: exchange{mux: e.mux}, socket: e.socket}
			reply, err = c.run(ctx, to, method, request)
			again = !c.heard && errors.Is(err, session.ErrNotOpened)
		}
	}
	if err != nil {
		return nil, &net.OpError{Op: "call " + method, Net: "rds", Source: e.Addr(), Addr: to, Err: err}
	}
	return reply, nil
}

// outgoing is the client's end of a call.
type outgoing struct {
	exchange
	socket *rds.Socket
	heard  bool // from the server
	prefix [32]byte
}

func (c *outgoing) run(ctx context.Context, to rds.Addr, method string, request []byte) (reply []byte, err error) {
	defer c.mux.WakeOn(ctx, &c.waiter)()
	if c.session, err = c.mux.Dial(ctx, to, &c.waiter); err != nil {
		return nil, notRun(err)
	}
	var timeout time.Duration
	if deadline, ok := ctx.Deadline(); ok {
		timeout = time.Until(deadline)
		if timeout <= 0 {
			return nil, notRun(context.DeadlineExceeded)
		}
	}
	if c.id, err = c.session.Open(c); err != nil {
		return nil, err
	}
	defer c.session.Remove(c.id)
	c.session.Post(&session.Datagram{
		Kind: kindRequest, ID: c.id, Value: uint64(timeout),
		Prefix: appendRequestPrefix(c.prefix[:0], method, len(request)), Payload: inlinePart(request),
	})

	var answer event
	if len(request) > maxInline {
		answer, err = c.transfer(ctx, request, rds.RemoteRead)
	} else {
		answer, err = c.next(ctx)
	}
	c.heard = c.heard || err == nil
	if err == nil && answer.kind == kindReply {
		if answer.value <= maxInline {
			return answer.payload, nil
		}
		reply = make([]byte, answer.value)
		answer, err = c.transfer(ctx, reply, rds.RemoteWrite)
		if err == nil && answer.kind == 0 {
			c.post(kindEnd, 0, nil)
			return reply, nil
		}
	}
	switch {
	case err == nil && answer.kind == kindFailed:
		return nil, failure(answer.value, answer.payload)
	case err == nil:
		err = c.violation()
	case timeout > 0 && errors.Is(err, context.DeadlineExceeded):
		return nil, err // the handler is to see its own deadline, and not a cancelling
	}
	c.post(kindEnd, 0, nil)
	return nil, err
}

// transfer lets the server read or write body, a window of pieces at a time. It returns
// the first event that is not about a piece, or no event once a written body is whole.
//
// The keys are always the client's, in both directions: freeing one never waits on the
// peer, so a call can end at any moment, and no client can use up the server's regions.
func (c *outgoing) transfer(ctx context.Context, body []byte, access rds.Access) (event, error) {
	t := transfer{outgoing: c, body: body, access: access, keys: map[uint64]rds.Cookie{}}
	defer func() {
		for number := range t.keys {
			t.revoke(number)
		}
	}()
	for offered := 0; ; {
		for ; offered < countPieces(body) && len(t.keys) < window; offered++ {
			if err := t.offer(ctx, uint64(offered)); err != nil {
				return event{}, err
			}
		}
		if len(t.keys) == 0 && access == rds.RemoteWrite {
			return event{}, nil
		}
		e, err := c.next(ctx)
		c.heard = c.heard || err == nil
		if err != nil || e.kind < kindKey {
			return e, err
		}
		if err := t.apply(ctx, e); err != nil {
			return event{}, err
		}
	}
}

type transfer struct {
	*outgoing
	body   []byte
	access rds.Access
	// keys has the pieces on their way. Those that go in a datagram have the key 0.
	keys map[uint64]rds.Cookie
}

func (t *transfer) offer(ctx context.Context, number uint64) error {
	key, err := t.socket.Register(rds.Region{Data: pieceOf(t.body, number), Access: t.access, UseOnce: true})
	if err != nil { // the pool is full, or the node cannot reach this memory
		return t.offerPlain(ctx, number)
	}
	t.keys[number] = key
	t.post(kindKey, number, binary.BigEndian.AppendUint64(nil, uint64(key)))
	return nil
}

// offerPlain has a piece go in a datagram.
func (t *transfer) offerPlain(ctx context.Context, number uint64) error {
	t.keys[number] = 0
	if t.access == rds.RemoteWrite {
		t.post(kindKey, number, make([]byte, keyLen))
		return nil
	}
	err := t.awaitRoom(ctx)
	if err == nil {
		t.post(kindPiece, number, pieceOf(t.body, number))
	}
	return err
}

// revoke takes a piece's memory back.
func (t *transfer) revoke(number uint64) {
	if key := t.keys[number]; key != 0 {
		_ = t.socket.Unregister(key) // fails if the key is spent, as it should be
	}
	delete(t.keys, number)
}

func (t *transfer) apply(ctx context.Context, e event) error {
	piece := pieceOf(t.body, e.value)
	key, pending := t.keys[e.value]
	t.revoke(e.value)
	switch {
	case piece == nil:
	case e.kind == kindMoved && pending:
		return nil
	case e.kind == kindAgain && (pending || t.access == rds.RemoteRead):
		return t.offerPlain(ctx, e.value)
	case e.kind == kindAgain: // the write had arrived after all
		return nil
	case e.kind == kindPiece && pending && key == 0 && t.access == rds.RemoteWrite && len(e.payload) == len(piece):
		copy(piece, e.payload)
		return nil
	}
	return t.violation()
}
