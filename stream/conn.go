package stream

import (
	"cmp"
	"context"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/deadline"
	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/internal/syserr"
)

var (
	errPeerClosed  = syserr.New(syscall.EPIPE, "broken pipe: the peer has closed the stream")
	errWriteClosed = syserr.New(syscall.EPIPE, "broken pipe: write after CloseWrite")
	errViolation   = syserr.New(syscall.ECONNRESET, "connection reset: data is missing, or the peer broke the protocol")
	errAborted     = syserr.New(syscall.ECONNRESET, "connection reset by the peer")
	errNoListener  = syserr.New(syscall.ECONNREFUSED, "connection refused: the socket there is not listening")
	errBacklogFull = syserr.New(syscall.ECONNREFUSED,
		"connection refused: the listener's backlog is full; it must accept faster, or raise Config.Backlog")
)

// conn is one end of a stream.
type conn struct {
	endpoint *Endpoint
	session  *session.Session
	id       uint64
	// port stands for the stream in the address of the side that dialled. It is set once it is established.
	port     atomic.Uint32
	accepted bool

	reading, writing direction
	// written is where the last data lies in the session. The turn to write guards it.
	written session.Position

	// mu guards the fields below, and each direction's blocked. Take it after a direction's
	// turn, and release it before posting or waiting.
	mu          sync.Mutex
	established bool
	closed      bool
	aborted     bool  // by either end, which discards what the peer had not read
	gone        bool  // from its session, so nothing more is sent or arrives
	readErr     error // follows the unread bytes
	writeErr    error

	unread queue
	window window
	// These are offsets in ours.
	sent, limit uint64
}

// direction is what reading and writing each have.
type direction struct {
	// turn is held for a whole Read or Write.
	turn     sync.Mutex
	waiter   session.Waiter
	blocked  bool
	deadline deadline.Deadline
}

func newConn(e *Endpoint, s *session.Session) *conn {
	c := &conn{endpoint: e, session: s, window: window{granted: firstWindow, size: firstWindow}, limit: firstWindow}
	for _, d := range []*direction{&c.reading, &c.writing} {
		d.deadline.Wake = func() { e.mux.Wake(&d.waiter) }
	}
	return c
}

func (c *conn) opError(op string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // callers compare io.EOF by identity
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

func (c *conn) post(kind session.Kind, value uint64) {
	c.session.Post(&session.Datagram{Kind: kind, ID: c.id, Value: value})
}

// interrupted returns why a call in direction d must end. It is called with mu held.
func (c *conn) interrupted(d *direction) error {
	switch {
	case c.closed:
		return net.ErrClosed
	case d.deadline.Passed():
		return os.ErrDeadlineExceeded
	}
	return nil
}

// wait releases mu until d is woken.
func (c *conn) wait(ctx context.Context, d *direction) {
	d.blocked = true
	c.mu.Unlock()
	c.endpoint.mux.Wait(ctx, &d.waiter)
	c.mu.Lock()
	d.blocked = false
}

// wake is called with mu held.
func (c *conn) wake(d *direction) {
	if d.blocked {
		d.blocked = false
		c.endpoint.mux.Wake(&d.waiter)
	}
}

func (c *conn) Read(p []byte) (int, error) {
	c.reading.turn.Lock()
	defer c.reading.turn.Unlock()
	c.mu.Lock()
	for {
		err := c.interrupted(&c.reading)
		if err == nil && len(p) > 0 && c.unread.empty() {
			err = c.readErr
			if err == nil {
				c.wait(context.Background(), &c.reading)
				continue
			}
		}
		if err == nil {
			break
		}
		c.mu.Unlock()
		return 0, c.opError("read", err)
	}
	n := c.unread.read(p)
	grant := c.window.consume(n, session.Now)
	open := c.readErr == nil
	c.mu.Unlock()
	if grant != 0 && open {
		c.post(kindWindow, grant)
	}
	return n, nil
}

func (c *conn) Write(p []byte) (n int, err error) {
	c.writing.turn.Lock()
	defer c.writing.turn.Unlock()
	for {
		offset, size, err := c.reserve(len(p) - n)
		if size == 0 {
			return n, c.opError("write", err)
		}
		c.written = c.session.PostData(&session.Datagram{Kind: kindData, ID: c.id, Value: offset, Payload: p[n : n+size]})
		n += size
		if n == len(p) {
			return n, nil
		}
	}
}

// reserve waits until some of the wanted bytes may be sent.
func (c *conn) reserve(wanted int) (offset uint64, size int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		switch err := cmp.Or(c.interrupted(&c.writing), c.writeErr); {
		case err != nil || wanted == 0:
			return 0, 0, err
		case c.sent == c.limit:
			c.wait(context.Background(), &c.writing)
		case !c.session.HasRoom():
			c.writing.blocked = true
			c.mu.Unlock()
			err = c.session.AwaitRoom(context.Background(), &c.writing.waiter)
			c.mu.Lock()
			c.writing.blocked, c.writeErr = false, cmp.Or(c.writeErr, err)
		default:
			offset, size = c.sent, int(min(uint64(wanted), c.limit-c.sent, maxPayload))
			c.sent += uint64(size)
			return offset, size, nil
		}
	}
}

// end makes the stream gone. It is called with mu held.
func (c *conn) end(readErr, writeErr error) {
	c.gone, c.readErr, c.writeErr = true, cmp.Or(c.readErr, readErr), cmp.Or(c.writeErr, writeErr)
	c.wake(&c.reading)
	c.wake(&c.writing)
}

// abort ends the stream and tells the peer.
func (c *conn) abort(err error) {
	c.mu.Lock()
	c.aborted = true
	c.end(err, err)
	c.mu.Unlock()
	c.post(kindAbort, abortReset)
	c.session.Remove(c.id)
}

// Fail implements [session.Exchange].
func (c *conn) Fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.established && !c.gone {
		c.endpoint.counts.noteEnd(err)
	}
	if !c.closed && c.sent > 0 {
		c.endpoint.cutOff.Store(c, struct{}{})
	}
	c.end(err, err)
}

// Receive implements [session.Exchange].
func (c *conn) Receive(d *session.Datagram) {
	c.mu.Lock()
	late := c.gone
	legal := late
	if !late {
		legal = c.apply(d)
	}
	ended := !late && c.gone
	c.mu.Unlock()
	if !legal {
		c.endpoint.mux.Malformed.Add(1)
		c.endpoint.counts.noteEnd(errViolation)
		c.abort(errViolation)
	} else if ended {
		c.session.Remove(d.ID)
	}
}

// apply acts on d, unless that breaks the protocol. It is called with mu held.
func (c *conn) apply(d *session.Datagram) (legal bool) {
	switch {
	case d.Kind == kindAbort:
		err := abortError(d.Value)
		if c.established {
			c.endpoint.counts.noteEnd(err)
		}
		c.aborted = true
		c.end(err, err)
	case d.Kind == kindAccept && !c.established:
		c.established = true
		c.port.Store(uint32(uint16(d.Value)))
		c.wake(&c.reading)
	case !c.established || d.Kind == kindAccept:
		return false
	case d.Kind == kindWindow:
		c.limit = max(c.limit, d.Value)
		c.wake(&c.writing)
	case d.Value != c.window.received:
		return false
	case d.Kind == kindClose:
		c.end(io.EOF, errPeerClosed)
	case d.Kind == kindFinish:
		c.readErr = io.EOF
		c.wake(&c.reading)
	case c.readErr != nil || uint64(len(d.Payload)) > c.window.granted-c.window.received:
		return false
	default:
		c.window.receive(len(d.Payload), session.Now)
		c.unread.push(d)
		c.wake(&c.reading)
	}
	return true
}

func abortError(reason uint64) error {
	switch reason {
	case abortNoListener:
		return errNoListener
	case abortBacklogFull:
		return errBacklogFull
	}
	return errAborted
}

func (c *conn) SetDeadline(t time.Time) error      { return c.setDeadlines(t, &c.reading, &c.writing) }
func (c *conn) SetReadDeadline(t time.Time) error  { return c.setDeadlines(t, &c.reading) }
func (c *conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.writing) }

func (c *conn) setDeadlines(t time.Time, directions ...*direction) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	for _, d := range directions {
		d.deadline.Set(t)
	}
	return nil
}
