package call

import (
	"context"
	"crypto/x509"
	"sync"
	"time"

	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
)

// Caller returns, to a handler, the address of the socket whose request it has.
func Caller(ctx context.Context) rds.Addr {
	if c, ok := ctx.Value(callKey{}).(*incoming); ok {
		return c.session.Remote()
	}
	return rds.Addr{}
}

// Certificate returns, to a handler, the verified certificate of the caller's node. It is
// nil without TLS, and for a caller on the server's own node. Do not change it.
func Certificate(ctx context.Context) *x509.Certificate {
	if c, ok := ctx.Value(callKey{}).(*incoming); ok {
		return c.session.Certificate()
	}
	return nil
}

// Metadata returns, to a handler, a copy of its request's metadata, or nil if that has none.
func Metadata(ctx context.Context) map[string]string {
	c, ok := ctx.Value(callKey{}).(*incoming)
	if !ok || len(c.metadata) == 0 {
		return nil
	}
	metadata := map[string]string{}
	parseMetadata(c.metadata, metadata)
	return metadata
}

type callKey struct{}

// handlerContext costs no allocation and no timer unless somebody waits on it, which a
// quick handler does not.
type handlerContext struct {
	call *incoming
	// expiry is the deadline by [session.Now], or 0.
	expiry time.Duration

	mu       sync.Mutex
	err      error
	deadline time.Time // made on demand
	// signal ends with this context. It is made, with stop and timer, on demand.
	signal context.Context
	stop   context.CancelFunc
	timer  *time.Timer
}

func (c *handlerContext) Deadline() (time.Time, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.expiry != 0 && c.deadline.IsZero() {
		c.deadline = time.Now().Add(c.expiry - session.Now())
	}
	return c.deadline, c.expiry != 0
}

func (c *handlerContext) Done() <-chan struct{} { return c.watch().Done() }

// AfterFunc spares each context that is derived from this one a goroutine.
func (c *handlerContext) AfterFunc(f func()) func() bool { return context.AfterFunc(c.watch(), f) }

func (c *handlerContext) Value(key any) any {
	if key == (callKey{}) {
		return c.call
	}
	return nil
}

func (c *handlerContext) Err() error { return c.errAt(session.Now()) }

func (c *handlerContext) errAt(now time.Duration) error {
	if c.expiry != 0 && now >= c.expiry {
		c.end(context.DeadlineExceeded)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

func (c *handlerContext) watch() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.signal == nil {
		c.signal, c.stop = context.WithCancel(context.Background())
		if c.err != nil {
			c.stop()
		} else if c.expiry != 0 {
			c.timer = time.AfterFunc(c.expiry-session.Now(), func() { c.end(context.DeadlineExceeded) })
		}
	}
	return c.signal
}

func (c *handlerContext) end(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	c.err = err
	if c.stop != nil {
		c.stop()
	}
	if c.timer != nil {
		c.timer.Stop()
	}
}
