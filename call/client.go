package call

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
)

// Request is a call with its options.
type Request struct {
	// Method has up to 255 bytes.
	Method string
	// Body has up to [MaxBody] bytes. Nothing touches it once the call has returned.
	Body []byte
	// Metadata, such as a trace's id, reaches the handler through [Metadata].
	// It has up to [MaxMetadata] bytes.
	Metadata map[string]string
	// ReplyBuffer takes the reply, from its start, if its capacity is enough. Nothing touches
	// it once the call has returned, but a call that fails may have written to it.
	ReplyBuffer []byte
	// WaitForServer has the call wait, until its context ends, for a server that is down
	// or shutting down. Without it, such a call fails at once.
	WaitForServer bool
}

// Call is [Endpoint.Do] with no options.
func (e *Endpoint) Call(ctx context.Context, to rds.Addr, method string, request []byte) (reply []byte, err error) {
	return e.Do(ctx, to, Request{Method: method, Body: request})
}

// Do has the server at to run a request, and waits for its reply until ctx ends or
// the server is found dead. Errors are [*net.OpError] values.
func (e *Endpoint) Do(ctx context.Context, to rds.Addr, r Request) (reply []byte, err error) {
	e.calls.Add(1)
	switch size := metadataLen(r.Metadata); {
	case len(r.Method) > maxMethod:
		err = notRun(tooLong("method name", len(r.Method), maxMethod))
	case len(r.Body) > MaxBody:
		err = notRun(tooLong("request", len(r.Body), MaxBody))
	case size > MaxMetadata:
		err = notRun(tooLong("set of metadata", size, MaxMetadata))
	default:
		reply, err = e.persist(ctx, to, &r)
	}
	if err != nil {
		e.failures.count(err)
		return nil, &net.OpError{Op: "call " + r.Method, Net: "rds", Source: e.Addr(), Addr: to, Err: err}
	}
	return reply, nil
}

// persist repeats a request that surely did not run, as far as its caller wants that.
func (e *Endpoint) persist(ctx context.Context, to rds.Addr, r *Request) ([]byte, error) {
	const maxPause = 50 * time.Millisecond
	for pause := time.Millisecond; ; pause = min(2*pause, maxPause) {
		c := &outgoing{exchange: exchange{mux: e.mux}, socket: e.socket}
		reply, err := c.run(ctx, to, r)
		if !c.heard && errors.Is(err, session.ErrNotOpened) {
			continue
		}
		if !r.WaitForServer || !isAbsence(err) {
			return reply, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w; waiting for the server: %w", err, ctx.Err())
		}
	}
}

// outgoing is the client's end of a call.
type outgoing struct {
	exchange
	socket *rds.Socket
	heard  bool   // from the server
	buffer []byte // for the reply, until it is taken; guarded by mu
	prefix [48]byte
}

// Receive implements [session.Exchange].
func (c *outgoing) Receive(d *session.Datagram) {
	switch {
	case d.Kind == kindAsk:
		c.session.Post(&session.Datagram{Kind: kindStill, ID: d.ID})
	case d.Kind == kindReply && d.Value == uint64(len(d.Payload)):
		c.mu.Lock()
		reply := c.buffer[:0]
		reply, c.buffer = append(reply, d.Payload...), nil
		c.mu.Unlock()
		c.push(event{d.Kind, d.Value, reply})
	default:
		c.exchange.Receive(d)
	}
}

// forget gives the caller its buffer back.
func (c *outgoing) forget() {
	c.session.Remove(c.id)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.buffer, c.filling = nil, nil
}

func (c *outgoing) run(ctx context.Context, to rds.Addr, r *Request) (reply []byte, err error) {
	err = c.mux.Open(ctx, to, &c.waiter, func(s *session.Session, id uint64) session.Exchange {
		c.session, c.id = s, id
		return c
	})
	if err != nil {
		return nil, notRun(err)
	}
	defer c.forget()
	var timeout time.Duration
	if deadline, ok := ctx.Deadline(); ok {
		timeout = time.Until(deadline)
		if timeout <= 0 {
			return nil, notRun(context.DeadlineExceeded)
		}
	}
	prefix := appendRequestPrefix(c.prefix[:0], r.Method, len(r.Body))
	if c.session.Revision > 0 {
		prefix = extend(prefix, r.Metadata)
	} else if len(r.Metadata) > 0 {
		return nil, notRun(errNoMetadata)
	}
	inline := c.inlinePart(r.Body)
	c.session.Post(&session.Datagram{Kind: kindRequest, ID: c.id, Value: uint64(timeout), Prefix: prefix, Payload: inline, Hold: true})
	c.mu.Lock()
	c.buffer = r.ReplyBuffer // only now, since it may be the body, which a quick reply can overtake
	c.mu.Unlock()

	var answer event
	if len(inline) < len(r.Body) {
		answer, err = c.transfer(ctx, r.Body, rds.RemoteRead)
	} else {
		answer, err = c.next(ctx)
	}
	c.heard = c.heard || err == nil
	if err == nil && answer.kind == kindReply {
		if answer.value == uint64(len(answer.payload)) {
			return intoBuffer(answer.payload, r.ReplyBuffer), nil
		}
		reply = slices.Grow(r.ReplyBuffer[:0], int(answer.value))[:answer.value]
		c.fill(reply)
		answer, err = c.transfer(ctx, reply, rds.RemoteWrite)
		if err == nil && answer.kind == 0 {
			if !c.isPushed(reply) {
				c.post(kindEnd, 0, nil)
			}
			return reply, nil
		}
	}
	why := uint64(0)
	switch {
	case err == nil && answer.kind == kindFailed:
		return nil, failure(answer.value, answer.payload)
	case err == nil:
		err = c.violation()
	case errors.Is(err, context.DeadlineExceeded):
		why = endExpired
	}
	c.post(kindEnd, why, nil)
	return nil, err
}

// intoBuffer moves a reply that came early to the buffer that is meant for it.
func intoBuffer(reply, buffer []byte) []byte {
	if len(reply) > cap(buffer) {
		return reply
	}
	return append(buffer[:0], reply...) // which costs nothing if it is there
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
	// rdsd would copy the memory all the same, and one that is stopped would keep it past ctx.
	if t.socket.Attached() || len(t.body) < minRDMA {
		return t.offerPlain(ctx, number)
	}
	key, err := t.socket.Register(rds.Region{Data: pieceOf(t.body, number), Access: t.access, UseOnce: true})
	if err != nil { // the pool is full, or the node cannot reach this memory
		return t.offerPlain(ctx, number)
	}
	t.keys[number] = key
	t.session.Post(&session.Datagram{
		Kind: kindKey, ID: t.id, Value: number, Payload: binary.BigEndian.AppendUint64(nil, uint64(key)), Hold: true,
	})
	return nil
}

// offerPlain has a piece go in a datagram.
func (t *transfer) offerPlain(ctx context.Context, number uint64) error {
	t.keys[number] = 0
	if t.access == rds.RemoteWrite {
		if !t.isPushed(t.body) {
			t.post(kindKey, number, make([]byte, keyLen))
		}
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
		e.place(piece)
		return nil
	}
	return t.violation()
}
