package call

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/logqueue"
	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
)

// Handler answers a request, which is its own to keep unless [Config.ReuseRequests] is
// set. It must not change the reply after returning it, until [Config.Release] has got that.
// Handlers run concurrently. The context ends when the caller's
// does, when the caller is gone, and when the call is over.
type Handler func(ctx context.Context, method string, request []byte) (reply []byte, err error)

// Config holds the settings of an [Endpoint]. The zero value of a field is its default.
type Config struct {
	// Handler serves the requests that reach the socket. Without one they are refused.
	Handler Handler
	// MaxHandlers limits the handlers that run at once. Further requests wait, and
	// clients take turns. The default is 256.
	MaxHandlers int
	// MaxWait is how long requests wait while no handler at all finishes. Then they fail
	// with [ErrBusy], so that handlers that wait for each other do not hang. The default is 1 s.
	MaxWait time.Duration
	// MaxBytes limits the requests and unsent replies that the server holds. Each call
	// counts 8 KiB besides its body, and a client gets at most half of what the others
	// leave free. Beyond that, calls fail with [ErrBusy]. The default is 1 GiB.
	MaxBytes int
	// ReuseRequests has the server use a request's memory again when its call is over. A
	// handler may return the request, or a part of it, as its reply, but must not keep it.
	ReuseRequests bool
	// Release gets each reply that a handler has returned, other than nil, once the
	// endpoint has done with it. Its memory may then be used again.
	Release func(reply []byte)
	// Timeout is how long a peer may be silent before its calls fail. It should be well
	// above [rds.Config.PeerTimeout]. The default is 30 s.
	Timeout time.Duration
	// Logger receives the panics of handlers, with their stacks. Nil means Go's package log.
	Logger *zap.Logger
}

// Endpoint makes calls, serves them, or both. It is safe for concurrent use.
type Endpoint struct {
	socket *rds.Socket
	mux    *session.Mux
	server server

	calls    atomic.Uint64
	failures failureCounts
}

// New takes over socket, and starts to serve it. From now on the program may only register
// regions on it, and call ReadRemote and WriteRemote.
func New(socket *rds.Socket, config Config) *Endpoint {
	e := &Endpoint{socket: socket}
	e.mux = session.New(socket, session.Protocol{
		Name: protocolName, MaxPayload: maxPayload, Valid: valid, Open: e.server.open, Timeout: config.Timeout,
	})
	e.server.mux, e.server.config = e.mux, config
	e.server.log, _ = logqueue.Wrap(config.Logger)
	e.server.budget.init(cmp.Or(max(config.MaxBytes, 0), 1<<30))
	e.server.slots.init(cmp.Or(max(config.MaxHandlers, 0), 256), cmp.Or(max(config.MaxWait, 0), time.Second))
	e.mux.Start()
	return e
}

// Addr returns the socket's address.
func (e *Endpoint) Addr() rds.Addr { return e.mux.Addr() }

// Wait blocks until the endpoint is closed, and returns nil, or until its socket fails.
func (e *Endpoint) Wait() error {
	<-e.mux.Stopped().Done()
	if err := context.Cause(e.mux.Stopped()); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

// closeGrace is enough for a Close that no peer holds up.
const closeGrace = 200 * time.Millisecond

// Shutdown refuses further requests, waits until those it has are answered, and
// closes the endpoint. If ctx ends first, it closes it then and returns ctx's error.
// What is left of closing a moment after that goes on in the background.
func (e *Endpoint) Shutdown(ctx context.Context) error {
	var early error
	select {
	case <-e.server.budget.close():
	case <-ctx.Done():
		early = ctx.Err()
	}
	closed := make(chan error, 1)
	go func() { closed <- errors.Join(early, e.Close()) }()
	select {
	case err := <-closed:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-closed:
		return err
	case <-time.After(closeGrace):
		return ctx.Err()
	}
}

// Close fails the calls in progress, ends the contexts of handlers without waiting for
// them, and closes the socket. It waits while replies are on their way, and returns nil
// if the callers' nodes have them all. If a caller is silent for a short while, the error
// matches ETIMEDOUT, and the socket keeps its port until the replies have arrived or are
// lost. To give up on them, close the socket.
func (e *Endpoint) Close() error {
	defer e.server.log.Sync() //nolint:errcheck // a log that fails has nowhere to say so
	if err := e.mux.Close(); err != nil {
		return &net.OpError{Op: "close", Net: "rds", Addr: e.Addr(), Err: err}
	}
	return nil
}
