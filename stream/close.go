package stream

import (
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/gords/gords/internal/session"
)

// CloseWrite ends this side's bytes, and any blocked Write. It then waits for the bytes
// as Close does. Reading goes on.
func (c *conn) CloseWrite() error {
	c.mu.Lock()
	err := c.writeErr
	if c.closed {
		err = net.ErrClosed
	} else if err == nil {
		c.writeErr = errWriteClosed
		c.wake(&c.writing)
	}
	c.mu.Unlock()
	if err != nil && !errors.Is(err, syscall.EPIPE) {
		return c.opError("close", err)
	}
	_, err = c.deliver(kindFinish, err == nil)
	return c.opError("close", err)
}

// Close ends blocked calls, discards unread bytes and waits for the written ones. The
// package's documentation says for how long.
func (c *conn) Close() error {
	c.mu.Lock()
	closed, gone := c.closed, c.gone
	c.closed, c.unread = true, queue{}
	c.reading.deadline.Set(time.Time{})
	c.writing.deadline.Set(time.Time{})
	c.end(net.ErrClosed, net.ErrClosed)
	c.mu.Unlock()
	if closed {
		return c.opError("close", net.ErrClosed)
	}
	c.endpoint.cutOff.Delete(c)
	c.endpoint.counts.open.Add(-1)
	defer c.freePort()
	settled, err := c.deliver(kindClose, !gone)
	if errors.Is(err, session.ErrStillSending) {
		go func() {
			<-settled
			c.endpoint.release()
		}()
	} else {
		c.endpoint.release()
	}
	return c.opError("close", err)
}

// deliver waits until the peer has all that was written. If tell is set, it first sends
// the stream's length in a datagram of the given kind. After [session.ErrStillSending],
// settled is closed when the sending is over.
func (c *conn) deliver(kind session.Kind, tell bool) (settled <-chan struct{}, err error) {
	c.writing.turn.Lock() // behind the data of a Write that is just ending
	written := c.written
	if tell {
		c.post(kind, c.sent)
	}
	c.writing.turn.Unlock()
	if tell && kind == kindClose {
		c.session.Remove(c.id)
	}

	if tell || !c.session.Arrived(written) {
		delivery := c.session.Deliver(written)
		settled, err = delivery.Settled, delivery.Wait()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && c.aborted && written > 0 {
		return nil, errAborted
	}
	return settled, err
}
