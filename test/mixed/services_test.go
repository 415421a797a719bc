//go:build linux && !gords_portable

package mixed

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"time"

	"github.com/gords/gords/call"
	"github.com/gords/gords/stream"
)

const maxBody = 512 << 10

// request returns a header and the body that follows from it.
func request(random *rand.Rand) (header, []byte) {
	h := header{ID: random.Uint64(), Value: uint64(size(random, maxBody)), Size: uint64(size(random, maxBody))}
	return h, append(h.encode(), pattern(h.ID, int(h.Size))...)
}

// answer checks a request, and returns the reply that it asks for.
func answer(request []byte) (header, []byte) {
	h, body := decode(request)
	if !bytes.Equal(body, pattern(h.ID, int(h.Size))) {
		violation("request %#x has %d bytes that are not the %d that were sent", h.ID, len(body), h.Size)
	}
	return h, h.reply()
}

func (h header) reply() []byte { return pattern(^h.ID, int(h.Value)) }

// serveStreams needs one endpoint for the whole run, whatever becomes of rdsd.
func (m *member) serveStreams() {
	endpoint := stream.New(m.listen(m.seat().FirstPort+streamPort), stream.Config{})
	m.streams = endpoint
	go func() {
		listener, err := endpoint.Listen()
		for err == nil {
			var conn net.Conn
			if conn, err = listener.Accept(); err == nil {
				go serveStream(conn)
			}
		}
		violation("the listener has ended: %v", err)
	}()
}

// serveStream takes io.EOF as the promise that it has every byte. A side that gives up
// closes in order too, so each ends its whole message with a trailer.
func serveStream(conn net.Conn) {
	defer conn.Close()
	if request, err := readConfirmed(conn); err == nil {
		_, reply := answer(request)
		_ = writeConfirmed(conn, reply) // the client reports it
	}
}

var errCutShort = errors.New("the other side gave up")

const trailer = "end of message"

func writeConfirmed(conn net.Conn, message []byte) error {
	if _, err := conn.Write(message); err != nil {
		return err
	}
	if _, err := io.WriteString(conn, trailer); err != nil {
		return err
	}
	return conn.(interface{ CloseWrite() error }).CloseWrite()
}

func readConfirmed(conn net.Conn) ([]byte, error) {
	all, err := io.ReadAll(conn)
	if err != nil {
		return nil, err
	}
	message, whole := bytes.CutSuffix(all, []byte(trailer))
	if !whole {
		return nil, errCutShort
	}
	return message, nil
}

func (m *member) stream(peer seat) attempt {
	return func(ctx context.Context, random *rand.Rand) error {
		conn, err := m.streams.Dial(ctx, peer.addr(streamPort).String())
		if err != nil {
			return err
		}
		defer conn.Close()
		h, message := request(random)
		if err := errors.Join(conn.SetDeadline(time.Now().Add(attemptTime)), writeConfirmed(conn, message)); err != nil {
			return err
		}
		reply, err := readConfirmed(conn)
		// The server never gives up by itself, so here io.EOF must follow the whole reply.
		if errors.Is(err, errCutShort) || err == nil && !bytes.Equal(reply, h.reply()) {
			violation("the stream to %v ended in order, but not after the %d bytes that were written", conn.RemoteAddr(), h.Value)
		}
		return err
	}
}

func (m *member) serveCalls() {
	handler := func(_ context.Context, _ string, request []byte) ([]byte, error) {
		h, reply := answer(request)
		fmt.Println(eventRan, h.ID)
		return reply, nil
	}
	endpoint := call.New(m.listen(m.seat().FirstPort+callPort), call.Config{Handler: handler})
	m.calls = endpoint
	go func() { violation("the endpoint for calls has ended: %v", endpoint.Wait()) }()
}

func (m *member) call(peer seat) attempt {
	return func(ctx context.Context, random *rand.Rand) error {
		h, message := request(random)
		reply, err := m.calls.Call(ctx, peer.addr(callPort), "answer", message)
		if errors.Is(err, call.ErrNotRun) {
			fmt.Println(eventNotRun, h.ID)
		}
		if err == nil && !bytes.Equal(reply, h.reply()) {
			violation("call %#x got a reply that is not its own", h.ID)
		}
		return err
	}
}
