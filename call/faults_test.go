package call

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
)

var faults = flag.Int("faults", 40, "how many faults TestAtMostOnceThroughFaults injects")

// history records what became of each request, which begins with its number.
type history struct {
	mu      sync.Mutex
	runs    map[uint64]int
	results map[uint64]error
	last    atomic.Uint64
	replies atomic.Int64
}

var filler = noise(2*pieceLen + 256)

// body is the request or reply that belongs to a number.
func body(number uint64, reply bool) []byte {
	choice := rand.NewPCG(number, map[bool]uint64{true: 1}[reply]).Uint64()
	size := choice % 200
	if choice>>32%16 == 0 {
		size = choice % (2 * pieceLen)
	}
	return append(binary.BigEndian.AppendUint64(nil, number), filler[number%256:][:size]...)
}

func (h *history) handler(t *testing.T) Handler {
	return func(ctx context.Context, _ string, request []byte) ([]byte, error) {
		number := binary.BigEndian.Uint64(request)
		if !bytes.Equal(request, body(number, false)) {
			t.Errorf("request %d arrived changed", number)
		}
		h.mu.Lock()
		h.runs[number]++
		h.mu.Unlock()
		if number%8 == 0 {
			select {
			case <-ctx.Done():
			case <-time.After(time.Millisecond):
			}
		}
		return body(number, true), nil
	}
}

func (h *history) call(ctx context.Context, t *testing.T, random *rand.Rand, client *Endpoint, to rds.Addr) {
	switch patience := time.Duration(random.IntN(3000)) * time.Microsecond; random.IntN(8) {
	case 0:
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	case 1:
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		defer time.AfterFunc(patience, cancel).Stop()
	}
	number := h.last.Add(1)
	request := body(number, false)
	reply, err := client.Call(ctx, to, "", request)
	clear(request) // it is ours again, as the handler and the race detector will confirm
	if err == nil {
		if h.replies.Add(1); !bytes.Equal(reply, body(number, true)) {
			t.Errorf("call %d got a reply that is not its own", number)
		}
	}
	h.mu.Lock()
	h.results[number] = err
	h.mu.Unlock()
}

// The seed fixes the faults and each caller's choices. Their timing is the machine's.
func TestAtMostOnceThroughFaults(t *testing.T) {
	t.Parallel()
	seed := testnet.Seed(t)
	h := &history{runs: map[uint64]int{}, results: map[uint64]error{}}
	config := Config{Handler: h.handler(t), MaxHandlers: 4}
	clientNode, serverNode := sessiontest.Node(t), sessiontest.Node(t)
	const port = 4000
	server := start(t, serverNode, port, config)
	to := server.Addr()
	var client atomic.Pointer[Endpoint]
	client.Store(start(t, clientNode, port, Config{}))

	ctx, stop := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	for i := range 8 {
		callers.Go(func() {
			for random := rand.New(rand.NewPCG(seed, uint64(i))); ctx.Err() == nil; {
				h.call(ctx, t, random, client.Load(), to)
			}
		})
	}
	random := rand.New(rand.NewPCG(seed, seed))
	for range *faults {
		before := h.replies.Load()
		testnet.WaitFor(t, "replies", func() bool { return h.replies.Load() > before+20 })
		switch random.IntN(10) {
		case 0:
			server.Close()
		case 1:
			_ = server.Shutdown(sessiontest.Context(t))
		case 2:
			server.socket.Close()
		case 3:
			serverNode.Close()
			serverNode = sessiontest.NodeAt(t, to.IP, rds.Config{Transport: rds.TransportTCP})
		case 4:
			client.Load().socket.Close()
			client.Store(start(t, clientNode, port, Config{}))
			continue
		default:
			_ = clientNode.Reset(to.IP, 0)
			continue
		}
		server = start(t, serverNode, port, config)
	}
	stop()
	callers.Wait()
	_ = server.Shutdown(sessiontest.Context(t))

	h.mu.Lock()
	defer h.mu.Unlock()
	var notRun, unknown int
	for number, err := range h.results {
		least, most := 0, 1
		switch {
		case err == nil:
			least = 1
		case errors.Is(err, errViolation):
			t.Errorf("call %d: %v", number, err)
		case errors.Is(err, ErrNotRun):
			most = 0
			notRun++
		default:
			unknown++
		}
		if runs := h.runs[number]; runs < least || runs > most {
			t.Errorf("request %d ran %d times, and its call returned %v", number, runs, err)
		}
	}
	t.Logf("%d calls succeeded, %d did not run and %d may have", h.replies.Load(), notRun, unknown)
}
