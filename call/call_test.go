package call

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must, wantError = sessiontest.Must, sessiontest.WantError

func start(t testing.TB, node *rds.Node, port uint16, config Config) *Endpoint {
	e := New(sessiontest.Socket(t, node, port), config)
	t.Cleanup(func() { e.Close() })
	return e
}

func pair(t testing.TB, config Config) (client, server *Endpoint) {
	return start(t, sessiontest.Node(t), 0, Config{}), start(t, sessiontest.Node(t), 0, config)
}

func echo(_ context.Context, _ string, request []byte) ([]byte, error) { return request, nil }

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(b)
	return b
}

func wantEcho(t testing.TB, client *Endpoint, to rds.Addr, size int) {
	t.Helper()
	request := noise(size)
	if reply, err := client.Call(sessiontest.Context(t), to, "echo", request); err != nil || !bytes.Equal(reply, request) {
		t.Errorf("an echo of %d bytes gave %d bytes and %v", size, len(reply), err)
	}
}

// begin makes a call in the background.
func begin(ctx context.Context, client *Endpoint, to rds.Addr, method string) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := client.Call(ctx, to, method, nil)
		result <- err
	}()
	return result
}

// gate is a handler that holds every call but "echo" until it is let through.
type gate struct {
	entered chan context.Context
	open    chan struct{}
}

func newGate() gate { return gate{make(chan context.Context, 100), make(chan struct{})} }

func (g gate) handle(ctx context.Context, method string, request []byte) ([]byte, error) {
	if method != "echo" {
		g.entered <- ctx
		select {
		case <-g.open:
		case <-ctx.Done():
		}
	}
	return request, ctx.Err()
}

func heldBytes(e *Endpoint) (total int) {
	e.server.budget.mu.Lock()
	defer e.server.budget.mu.Unlock()
	for _, bytes := range e.server.budget.held {
		total += bytes
	}
	return total
}

func wantMayHaveRun(t *testing.T, err, cause error) {
	t.Helper()
	if wantError(t, err, cause); errors.Is(err, ErrNotRun) {
		t.Errorf("%v, but it did", err)
	}
}

// testBodies returns how many bytes the server has read and written by RDMA.
func testBodies(t *testing.T, clientNode, serverNode *rds.Node, sizes ...int) (byRDMA uint64) {
	client, server := start(t, clientNode, 0, Config{}), start(t, serverNode, 0, Config{Handler: echo})
	for _, size := range sizes {
		wantEcho(t, client, server.Addr(), size)
	}
	testnet.WaitFor(t, "the server to hold nothing", func() bool { return heldBytes(server) == 0 })
	if regions := clientNode.State(rds.StateQuery{Regions: true}).Regions; len(regions) > 0 {
		t.Errorf("%d regions are left", len(regions))
	}
	return sessiontest.Counter(serverNode, "send_rdma_bytes")
}

func TestLargeBodiesGoByRDMA(t *testing.T) {
	t.Parallel()
	got := testBodies(t, sessiontest.Node(t), sessiontest.Node(t), 0, 1, firstInline+1, maxInline, maxInline+1, minRDMA-1, minRDMA, minRDMA+1, MaxBody)
	if want := uint64(2 * (2*minRDMA + 1 + MaxBody)); got != want {
		t.Errorf("%d bytes went by RDMA, want %d", got, want)
	}
}

func TestLargeBodiesOnADevice(t *testing.T) {
	rig, config := verbstest.Real(t), rds.Config{Transport: rds.TransportRDMA}
	const size = 3*pieceLen + 1
	if got := testBodies(t, sessiontest.NodeAt(t, rig.A, config), sessiontest.NodeAt(t, rig.B, config), 1, size); got != 2*size {
		t.Errorf("%d bytes went by RDMA, want %d", got, 2*size)
	}
}

func TestLargeBodiesNeedNoRegions(t *testing.T) {
	t.Parallel()
	const size = 3 * window * pieceLen
	poor := sessiontest.NodeAt(t, testnet.Addr(t), rds.Config{Transport: rds.TransportTCP, MaxPinnedBytes: pieceLen})
	if got := testBodies(t, poor, sessiontest.Node(t), size); got >= 2*size {
		t.Errorf("all %d bytes went by RDMA, so the pool was never full", got)
	}
}

func TestFailedRDMAFallsBackToADatagram(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	server := start(t, sessiontest.Node(t), 0, Config{Handler: echo})
	p, body := sessiontest.Dial(t, node, server.Addr(), protocolName), noise(firstInline+1)
	badKey := []byte("12345678")
	p.Send(kindRequest, 1, 0, appendRequestPrefix(nil, "", len(body)))
	p.Send(kindKey, 1, 0, badKey)
	p.Expect(kindAgain)
	p.Send(kindPiece, 1, 0, body)
	p.Expect(kindReply)
	p.Send(kindKey, 1, 0, badKey)
	p.Expect(kindAgain)
	p.Send(kindKey, 1, 0, make([]byte, keyLen))
	p.Expect(kindPiece)
	p.Socket.Close()
}

func TestHandlerSeesTheCall(t *testing.T) {
	t.Parallel()
	var server *Endpoint
	ready := make(chan struct{})
	client, server := pair(t, Config{Handler: func(ctx context.Context, method string, _ []byte) ([]byte, error) {
		if <-ready; method == "outer" {
			return server.Call(ctx, server.Addr(), "inner", nil)
		}
		_, hasDeadline := ctx.Deadline()
		return fmt.Append(nil, method, " ", Caller(ctx), hasDeadline), nil
	}})
	close(ready)
	reply, err := client.Call(t.Context(), server.Addr(), "plain", nil)
	if want := fmt.Sprint("plain ", client.Addr(), false); err != nil || string(reply) != want {
		t.Errorf("got %q, %v; want %q", reply, err, want)
	}
	reply, err = client.Call(sessiontest.Context(t), server.Addr(), "outer", nil)
	if want := fmt.Sprint("inner ", server.Addr(), true); err != nil || string(reply) != want {
		t.Errorf("got %q, %v; want %q", reply, err, want)
	}
}

func TestHandlerFailuresComeBack(t *testing.T) {
	t.Parallel()
	client, server := pair(t, Config{MaxHandlers: 1, Handler: func(_ context.Context, method string, _ []byte) ([]byte, error) {
		switch method {
		case "panic":
			panic("out of cheese")
		case "exit":
			runtime.Goexit()
		case "long":
			return nil, errors.New(strings.Repeat("x", 2*pieceLen))
		case "huge":
			return make([]byte, MaxBody+1), nil
		case "own context":
			return nil, context.Canceled
		}
		return nil, errors.New("no such key")
	}})
	for method, want := range map[string]string{
		"error": "no such key", "panic": "the handler failed", "exit": "ended its goroutine", "long": "xxx",
		"huge": "over the limit", "own context": "canceled",
	} {
		_, err := client.Call(sessiontest.Context(t), server.Addr(), method, nil)
		if text, ok := errors.AsType[HandlerError](err); !ok || !strings.Contains(string(text), want) || errors.Is(err, ErrNotRun) {
			t.Errorf("%s: got %.100v, want a HandlerError with %q", method, err, want)
		}
	}
}

func TestPanicGoesToTheLogAndNotToTheCaller(t *testing.T) {
	t.Parallel()
	core, logged := observer.New(zap.ErrorLevel)
	client, server := pair(t, Config{Logger: zap.New(core), Handler: func(context.Context, string, []byte) ([]byte, error) { panic("secret") }})
	_, err := client.Call(sessiontest.Context(t), server.Addr(), "get", nil)
	if _, ran := errors.AsType[HandlerError](err); !ran || strings.Contains(err.Error(), "secret") || strings.Contains(err.Error(), ".go") {
		t.Errorf("the caller got %v", err)
	}
	testnet.WaitFor(t, "the log", func() bool { return logged.Len() > 0 })
	fields := logged.All()[0].ContextMap()
	if stack, _ := fields["stack"].(string); fields["panic"] != "secret" || fields["method"] != "get" || !strings.Contains(stack, "call_test.go") {
		t.Errorf("the log got %v", fields)
	}
}

func TestEndOfTheCallerReachesTheHandler(t *testing.T) {
	t.Parallel()
	g := newGate()
	client, server := pair(t, Config{Handler: g.handle})
	wantEnd := func(ctx context.Context, want error) {
		t.Helper()
		<-ctx.Done()
		wantError(t, ctx.Err(), want)
	}

	ctx, cancel := context.WithCancel(t.Context())
	result := begin(ctx, client, server.Addr(), "wait")
	handler := <-g.entered
	cancel()
	wantMayHaveRun(t, <-result, context.Canceled)
	wantEnd(handler, context.Canceled)

	for timeout := 20 * time.Millisecond; len(g.entered) == 0; timeout *= 2 { // until one gets there in time
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		wantError(t, <-begin(ctx, client, server.Addr(), "wait"), context.DeadlineExceeded)
		cancel()
	}
	wantEnd(<-g.entered, context.DeadlineExceeded)
}

func TestDeathOfEitherSideEndsTheCall(t *testing.T) {
	t.Parallel()
	g := newGate()
	client, server := pair(t, Config{Handler: g.handle, Timeout: time.Hour})
	doomed := start(t, sessiontest.Node(t), 0, Config{})
	begin(t.Context(), doomed, server.Addr(), "wait")
	handler := <-g.entered
	doomed.socket.Close()
	<-handler.Done()

	result := begin(t.Context(), client, server.Addr(), "wait")
	<-g.entered
	server.socket.Close()
	wantMayHaveRun(t, <-result, syscall.ECONNRESET)
}

func TestCallsThatSurelyDidNotRun(t *testing.T) {
	t.Parallel()
	client, server := pair(t, Config{Handler: echo, MaxBytes: 1 << 20})
	ctx := sessiontest.Context(t)
	canceled, cancel := context.WithCancel(ctx)
	cancel()
	call := func(ctx context.Context, to rds.Addr, method string, size int) error {
		_, err := client.Call(ctx, to, method, make([]byte, size))
		return err
	}
	wantError(t, call(canceled, server.Addr(), "", 0), ErrNotRun, context.Canceled)
	wantError(t, call(ctx, rds.Addr{IP: server.Addr().IP, Port: 9}, "", 0), ErrNotRun, syscall.ECONNREFUSED)
	wantError(t, call(ctx, rds.Addr{IP: testnet.Addr(t), Port: 9}, "", 0), ErrNotRun, syscall.ECONNREFUSED)
	wantError(t, call(ctx, rds.Addr{}, "", 0), ErrNotRun)
	wantError(t, call(ctx, client.Addr(), "", 0), ErrNotRun, syscall.ECONNREFUSED)
	wantError(t, call(ctx, server.Addr(), strings.Repeat("m", maxMethod+1), 0), ErrNotRun, syscall.EMSGSIZE)
	wantError(t, call(ctx, server.Addr(), "", MaxBody+1), ErrNotRun, syscall.EMSGSIZE)
	wantError(t, call(ctx, server.Addr(), "", 1<<19), ErrNotRun, ErrBusy)
	must(t, call(ctx, server.Addr(), strings.Repeat("m", maxMethod), 1<<18))
	must(t, server.Shutdown(ctx))
	wantError(t, call(ctx, server.Addr(), "", 0), ErrNotRun, syscall.ECONNREFUSED)
	must(t, client.Close())
	wantError(t, call(ctx, server.Addr(), "", 0), ErrNotRun, net.ErrClosed)
}

func TestCallFindsARestartedServer(t *testing.T) {
	t.Parallel()
	client, node := start(t, sessiontest.Node(t), 0, Config{}), sessiontest.Node(t)
	for round := range 6 {
		server := start(t, node, 4000, Config{Handler: echo})
		if wantEcho(t, client, server.Addr(), 1); round%2 == 0 {
			must(t, server.Shutdown(sessiontest.Context(t)))
		} else {
			server.socket.Close()
		}
	}
}

func TestHandlersAreBoundedAndClientsTakeTurns(t *testing.T) {
	t.Parallel()
	g := newGate()
	greedy, server := pair(t, Config{Handler: g.handle, MaxHandlers: 2})
	modest := start(t, sessiontest.Node(t), 0, Config{})
	waiting := func(want int) {
		testnet.WaitFor(t, "requests to queue", func() bool {
			s := &server.server.slots
			s.mu.Lock()
			defer s.mu.Unlock()
			total := 0
			for _, q := range s.queues {
				total += q.waiting.Len()
			}
			return total == want
		})
	}
	ctx, cancel := context.WithCancel(t.Context())
	for range 20 {
		begin(ctx, greedy, server.Addr(), "wait")
	}
	waiting(18)
	result := begin(t.Context(), modest, server.Addr(), "echo")
	waiting(19)
	if testnet.WaitFor(t, "handlers", func() bool { return len(g.entered) >= 2 }); len(g.entered) != 2 {
		t.Errorf("%d handlers run, want 2", len(g.entered))
	}
	g.open <- struct{}{}
	g.open <- struct{}{}
	must(t, <-result)
	cancel()
	testnet.WaitFor(t, "the server to hold nothing", func() bool { return heldBytes(server) == 0 })
}

func TestClientsThatDoNotReadDelayNoOther(t *testing.T) {
	t.Parallel()
	const limit = 8 << 20
	large := noise(pieceLen)
	client, server := pair(t, Config{MaxBytes: limit, MaxHandlers: 2, Handler: func(_ context.Context, method string, request []byte) ([]byte, error) {
		return map[string][]byte{"echo": request, "0": large[:firstInline], "1": large}[method], nil
	}})
	node := sessiontest.Node(t)
	for i := range 4 {
		p := sessiontest.Dial(t, node, server.Addr(), protocolName)
		defer p.Socket.Close()
		must(t, p.Socket.SetReadBuffer(4096))
		for id, before := uint64(0), server.Stats().Refused; server.Stats().Refused == before; id++ {
			p.Send(kindRequest, id, 0, appendRequestPrefix(nil, fmt.Sprint(i%2), 0))
			wantEcho(t, client, server.Addr(), 100)
		}
	}
	if held := heldBytes(server); held > limit {
		t.Errorf("the server holds %d bytes, want at most %d", held, limit)
	}
}

func TestSlowHandlersRunTogether(t *testing.T) {
	t.Parallel()
	g := newGate()
	client, server := pair(t, Config{Handler: g.handle})
	var results []<-chan error
	for range 50 {
		wantEcho(t, client, server.Addr(), 1)
		results = append(results, begin(t.Context(), client, server.Addr(), "wait"))
		<-g.entered
	}
	close(g.open)
	for _, result := range results {
		must(t, <-result)
	}
}

func TestShutdownFinishesWhatItHas(t *testing.T) {
	t.Parallel()
	g := newGate()
	client, server := pair(t, Config{Handler: g.handle})
	result := begin(t.Context(), client, server.Addr(), "wait")
	<-g.entered
	var stopped atomic.Bool
	var stopping sync.WaitGroup
	stopping.Go(func() { stopped.Store(server.Shutdown(sessiontest.Context(t)) == nil) })
	testnet.WaitFor(t, "a refusal", func() bool { return errors.Is(<-begin(t.Context(), client, server.Addr(), "echo"), ErrNotRun) })
	close(g.open)
	must(t, <-result)
	if stopping.Wait(); !stopped.Load() || server.Wait() != nil {
		t.Error("the server did not stop cleanly")
	}
}

func TestShutdownReportsALostReply(t *testing.T) {
	t.Parallel()
	entered, leave := make(chan struct{}), make(chan struct{})
	client, server := pair(t, Config{Handler: func(context.Context, string, []byte) ([]byte, error) {
		close(entered)
		<-leave
		return nil, nil
	}})
	begin(t.Context(), client, server.Addr(), "")
	<-entered
	client.socket.Close()
	close(leave)
	if server.Shutdown(sessiontest.Context(t)) == nil {
		t.Error("it reported no loss")
	}
}

func TestRepliesGoOnAfterCloseFoundTheCallerSilent(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	server := start(t, node, 0, Config{Handler: echo})
	p := sessiontest.Dial(t, sessiontest.Node(t), server.Addr(), protocolName)
	p.Congest(node, func() {
		p.Send(kindRequest, 1, 0, append(appendRequestPrefix(nil, "", sessiontest.Congesting), noise(sessiontest.Congesting)...))
	})
	wantError(t, server.Close(), syscall.ETIMEDOUT)
	must(t, server.Wait())
	p.Expect(kindReply)
	testnet.WaitFor(t, "the socket to close", func() bool { return len(node.State(rds.StateQuery{}).Sockets) == 0 })
}

func TestShutdownGivesUpWithItsContext(t *testing.T) {
	t.Parallel()
	g := newGate()
	client, server := pair(t, Config{Handler: g.handle})
	result := begin(t.Context(), client, server.Addr(), "wait")
	handler := <-g.entered
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, server.Shutdown(ctx), context.Canceled)
	<-handler.Done()
	wantMayHaveRun(t, <-result, syscall.ECONNRESET)
}

func FuzzServer(f *testing.F) {
	f.Add([]byte{16, 1, 7, 0, 0, 0, 0, 0, 1, 1, 'm', 'b', 19, 1, 0, 0, 0})
	f.Add([]byte{16, 1, 5, 9, 30, 0, 9, 0, 0, 0, 20, 1, 8, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 21, 1, 1, 0, 0, 0})
	node := sessiontest.Node(f)
	f.Fuzz(func(t *testing.T, script []byte) {
		server := start(t, node, 0, Config{Handler: echo})
		p := sessiontest.Dial(t, node, server.Addr(), protocolName)
		defer p.Socket.Close()
		p.Play(script)
		wantEcho(t, server, server.Addr(), 1)
		server.Close()
		testnet.WaitFor(t, "the server to hold nothing", func() bool { return heldBytes(server) == 0 })
	})
}

// FuzzClient answers a call with anything, which is then cancelled.
func FuzzClient(f *testing.F) {
	f.Add([]byte{17, 1, 2, 2, 0, 'o', 'k'}, false)
	f.Add([]byte{22, 1, 0, 0, 0, 17, 1, 0, 1, 20, 23, 1, 0, 1, 0, 21, 1, 1, 1, 0, 0, 18, 1, 0, 3, 0}, true)
	node := sessiontest.Node(f)
	f.Fuzz(func(t *testing.T, script []byte, large bool) {
		client, socket := start(t, node, 0, Config{}), sessiontest.Socket(t, node, 0)
		ctx, cancel := context.WithCancel(t.Context())
		var calling sync.WaitGroup
		calling.Go(func() {
			_, _ = client.Call(ctx, socket.Addr(), "", make([]byte, map[bool]int{true: minRDMA}[large]))
		})
		p := sessiontest.Accept(t, socket)
		p.Expect(kindRequest)
		p.Play(script)
		p.Sync()
		cancel()
		calling.Wait()
		socket.Close()
		if regions := node.State(rds.StateQuery{Regions: true}).Regions; len(regions) > 0 {
			t.Errorf("%d regions are left", len(regions))
		}
	})
}
