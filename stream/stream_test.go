package stream

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
)

type suite struct{ *testing.M }

func (s suite) Run() int {
	defer closeIdle()
	return s.M.Run()
}

func TestMain(m *testing.M) {
	becomePeerIfAsked()
	goleak.VerifyTestMain(suite{m})
}

var must, wantError = sessiontest.Must, sessiontest.WantError

// side is an endpoint and what is below it.
type side struct {
	*Endpoint
	node     *rds.Node
	socket   *rds.Socket
	listener net.Listener
}

func newSide(t testing.TB, node *rds.Node, port uint16, config Config) *side {
	s := &side{node: node, socket: sessiontest.Socket(t, node, port)}
	s.Endpoint = New(s.socket, config)
	t.Cleanup(func() { s.Close() })
	var err error
	s.listener, err = s.Listen()
	must(t, err)
	return s
}

func twoSides(t testing.TB, config Config) (client, server *side) {
	return newSide(t, sessiontest.Node(t), 0, config), newSide(t, sessiontest.Node(t), 0, config)
}

func connect(t testing.TB, client, server *side) (dialled, accepted net.Conn) {
	t.Helper()
	dialled, err := client.Dial(sessiontest.Context(t), server.Addr().String())
	must(t, err)
	accepted, err = server.listener.Accept()
	must(t, err)
	must(t, errors.Join(dialled.SetDeadline(time.Now().Add(testnet.Patience)), accepted.SetDeadline(time.Now().Add(testnet.Patience))))
	return dialled, accepted
}

func write(t testing.TB, c net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(c, text)
	must(t, err)
}

// wantRest checks what is left to read, and the error that follows it. Nil means io.EOF.
func wantRest(t testing.TB, c net.Conn, text string, end error) {
	t.Helper()
	if got, err := io.ReadAll(c); string(got) != text || !errors.Is(err, end) {
		t.Errorf("read %q and then %v, want %q and %v", got, err, text, end)
	}
}

func closeWrite(c net.Conn) error { return c.(interface{ CloseWrite() error }).CloseWrite() }

func TestListenAndDialFreeTheirAddresses(t *testing.T) {
	t.Parallel()
	hosts := testnet.Addrs(t, 2)
	address := hosts[0].String() + ":4000"
	for _, local := range []string{hosts[1].String(), hosts[1].String() + ":0", hosts[1].String() + ":4001", address} {
		l, err := Listen(address)
		must(t, err)
		_, err = Listen(address)
		wantError(t, err, syscall.EADDRINUSE)
		dialled, err := Dial(sessiontest.Context(t), local, address)
		must(t, err)
		accepted, err := l.Accept()
		must(t, err)
		must(t, l.Close())
		if dialled.RemoteAddr().String() != address || accepted.RemoteAddr() != dialled.LocalAddr() {
			t.Errorf("%v dialled %v, which sees %v", dialled.LocalAddr(), dialled.RemoteAddr(), accepted.RemoteAddr())
		}
		write(t, dialled, "last words")
		must(t, dialled.Close())
		wantRest(t, accepted, "last words", nil)
		must(t, accepted.Close())
	}
	for _, host := range hosts {
		sessiontest.NodeAt(t, host, rds.Config{})
	}
}

func TestLocalAddressForms(t *testing.T) {
	to, _ := rds.ResolveAddr("127.0.0.1:4000")
	for local, want := range map[string]string{
		"": "127.0.0.1:0", "localhost": "127.0.0.1:0", "localhost:7": "127.0.0.1:7", "::1": "[::1]:0", "[::1]": "[::1]:0", "[::1]:7": "[::1]:7",
	} {
		if got, err := resolveLocal(t.Context(), local, to); err != nil || got.String() != want {
			t.Errorf("%q gave %v, %v; want %s", local, got, err, want)
		}
	}
}

func TestHalfClose(t *testing.T) {
	t.Parallel()
	client, server := twoSides(t, Config{})
	a, b := connect(t, client, server)
	write(t, a, "question")
	must(t, closeWrite(a))
	must(t, closeWrite(a))
	_, err := a.Write([]byte("more"))
	wantError(t, err, syscall.EPIPE)
	wantRest(t, b, "question", nil)
	write(t, b, "answer")
	must(t, b.Close())
	wantRest(t, a, "answer", nil)
	wantError(t, b.Close(), net.ErrClosed)
}

func TestBlockedWriteEndsWhenThePeerCloses(t *testing.T) {
	t.Parallel()
	client, server := twoSides(t, Config{})
	a, b := connect(t, client, server)
	go func() {
		_, _ = b.Read(make([]byte, 1))
		b.Close()
	}()
	_, err := a.Write(make([]byte, 2*maxWindow))
	wantError(t, err, syscall.EPIPE)
}

func TestUnreadStreamsStopNoOther(t *testing.T) {
	t.Parallel()
	client, server := twoSides(t, Config{})
	const stuck = 200 // more than the sockets' buffers hold
	for range stuck {
		a, _ := connect(t, client, server)
		_, err := a.Write(make([]byte, firstWindow))
		must(t, err)
		must(t, a.SetWriteDeadline(time.Now().Add(100*time.Microsecond)))
		if n, err := a.Write([]byte{0}); n != 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("a write beyond the window gave %d, %v", n, err)
		}
	}
	a, b := connect(t, client, server)
	write(t, a, "through")
	must(t, a.Close())
	wantRest(t, b, "through", nil)
}

// echoLoad has streams send random bytes to and fro until the returned function is called,
// which checks them. Progress counts the bytes that came back.
func echoLoad(t *testing.T, client, server *side, streams int) (progress func() int64, finish func()) {
	var running sync.WaitGroup
	var stop atomic.Bool
	var echoed atomic.Int64
	check := func(err error) {
		if err != nil {
			t.Error(err)
		}
	}
	seed := testnet.Seed(t)
	for i := range streams {
		a, b := connect(t, client, server)
		sent := make(chan []byte, 1)
		running.Go(func() {
			_, err := io.Copy(b, b)
			check(errors.Join(err, b.Close()))
		})
		running.Go(func() {
			random, sum := rand.New(rand.NewPCG(seed, uint64(i))), sha256.New()
			noise := make([]byte, 1<<19)
			_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(noise)
			for !stop.Load() && !t.Failed() {
				_, err := io.MultiWriter(a, sum).Write(noise[len(noise)-1-random.IntN(1<<random.IntN(20)):])
				check(err)
			}
			check(closeWrite(a))
			sent <- sum.Sum(nil)
		})
		running.Go(func() {
			sum := sha256.New()
			var err error
			for err == nil {
				_, err = io.CopyN(sum, a, 64<<10)
				echoed.Add(64 << 10)
			}
			if !errors.Is(err, io.EOF) || !bytes.Equal(sum.Sum(nil), <-sent) {
				t.Errorf("stream %d came back changed, and ended with %v", i, err)
			}
			check(a.Close())
		})
	}
	return echoed.Load, func() {
		stop.Store(true)
		running.Wait()
	}
}

func TestStreamsOutliveResets(t *testing.T) {
	t.Parallel()
	client, server := twoSides(t, Config{})
	must(t, client.socket.SetWriteBuffer(2*maxPayload)) // so that writers wait for room too
	progress, finish := echoLoad(t, client, server, 3)
	defer finish()
	sessiontest.ResetLinks(t, 20, progress, client.node, server.node)
}

func TestRefusedDials(t *testing.T) {
	t.Parallel()
	client, server := twoSides(t, Config{Backlog: 1})
	refused := func(to rds.Addr) {
		t.Helper()
		_, err := client.Dial(sessiontest.Context(t), to.String())
		if failure, ok := errors.AsType[net.Error](err); !ok || failure.Timeout() || !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("a dial of %v gave %v", to, err)
		}
	}
	refused(rds.Addr{IP: server.node.IP(), Port: 9})
	waiting, err := client.Dial(sessiontest.Context(t), server.Addr().String())
	must(t, err)
	refused(server.Addr())
	must(t, server.listener.Close())
	wantRest(t, waiting, "", syscall.ECONNRESET)
	refused(server.Addr())
	if got := server.Stats().Refused; got != 2 {
		t.Errorf("counted %d refusals, want 2", got)
	}
	must(t, server.Close())
	refused(server.Addr())
}

func TestDialIsRefusedUntilANodeRuns(t *testing.T) {
	t.Parallel()
	client, to := newSide(t, sessiontest.Node(t), 0, Config{Timeout: time.Hour}), rds.Addr{IP: testnet.Addr(t), Port: 9}
	for range 2 { // the second time, there is no more news of it
		_, err := client.Dial(sessiontest.Context(t), to.String())
		wantError(t, err, syscall.ECONNREFUSED)
	}
	connect(t, client, newSide(t, sessiontest.NodeAt(t, to.IP, rds.Config{Transport: rds.TransportTCP}), to.Port, Config{}))
}

func TestDialEndsWithItsContext(t *testing.T) {
	t.Parallel()
	client, server := twoSides(t, Config{})
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err := client.Dial(ctx, sessiontest.Socket(t, server.node, 0).Addr().String())
	if failure, ok := errors.AsType[net.Error](err); !ok || !failure.Timeout() || !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want a timeout", err)
	}
}

func TestEndOfPeerIsNeverEndOfFile(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*testing.T, *side){
		"endpoint closes": func(_ *testing.T, s *side) { s.Close() },
		"program dies":    func(_ *testing.T, s *side) { s.socket.Close() },
		"node stops":      func(_ *testing.T, s *side) { s.node.Close() },
		"program restarts": func(t *testing.T, s *side) {
			s.socket.Close()
			newSide(t, s.node, s.Addr().Port, Config{})
		},
		"node restarts": func(t *testing.T, s *side) {
			s.node.Close()
			newSide(t, sessiontest.NodeAt(t, s.node.IP(), rds.Config{}), s.Addr().Port, Config{})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, server := twoSides(t, Config{Timeout: time.Hour})
			cut, peer := connect(t, client, server)
			finished, finishedPeer := connect(t, client, server)
			write(t, peer, "half")
			write(t, finishedPeer, "whole")
			must(t, closeWrite(finishedPeer))
			must(t, server.socket.Flush(sessiontest.Context(t)))
			end(t, server)
			wantRest(t, cut, "half", syscall.ECONNRESET)
			wantRest(t, finished, "whole", nil)
			_, err := cut.Write([]byte{0})
			wantError(t, err, syscall.ECONNRESET)
		})
	}
}

func TestBrokenRulesResetOnlyThatStream(t *testing.T) {
	t.Parallel()
	client, server := twoSides(t, Config{})
	a, b := connect(t, client, server)
	p := sessiontest.Dial(t, client.node, server.Addr(), protocolName)
	breaches := []func(id uint64){
		func(id uint64) { p.Send(kindData, id, 1, []byte("gap")) },
		func(id uint64) { p.Send(kindData, id, 0, make([]byte, firstWindow+1)) },
		func(id uint64) { p.Send(kindFinish, id, 5, nil) },
		func(id uint64) { p.Send(kindClose, id, 5, nil) },
		func(id uint64) { p.Send(kindAccept, id, 0, nil) },
	}
	for id, breach := range breaches {
		p.Send(kindOpen, uint64(id), 0, nil)
		c, err := server.listener.Accept()
		must(t, err)
		breach(uint64(id))
		p.Expect(kindAbort)
		wantRest(t, c, "", syscall.ECONNRESET)
	}
	if got := server.Stats().Malformed; got != uint64(len(breaches)) {
		t.Errorf("counted %d, want %d", got, len(breaches))
	}
	write(t, a, "fine")
	must(t, a.Close())
	wantRest(t, b, "fine", nil)
}

func TestIdleStreamsAreSmall(t *testing.T) {
	const streams, limit = 2_000, 2 << 10
	inUse := func() int {
		runtime.GC()
		runtime.GC() // pools let go in the second
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(stats.HeapInuse + stats.StackInuse)
	}
	node := sessiontest.Node(t)
	client, server := newSide(t, node, 0, Config{}), newSide(t, node, 0, Config{})
	before := inUse()
	accepted := make([]net.Conn, streams)
	for i := range accepted {
		var dialled net.Conn
		dialled, accepted[i] = connect(t, client, server)
		write(t, dialled, "x")
	}
	for _, b := range accepted {
		_, err := b.Read(make([]byte, 1))
		must(t, err)
	}
	if each := (inUse() - before) / (2 * streams); each > limit {
		t.Errorf("an end takes %d bytes, want at most %d", each, limit)
	}
}

func FuzzEndpoint(f *testing.F) {
	f.Add([]byte{16, 1, 0, 0, 0, 18, 1, 2, 0, 0, 'h', 'i', 19, 1, 0, 255, 63, 20, 1, 0, 2, 0, 21, 1, 0, 2, 0})
	f.Add([]byte{16, 1, 0, 0, 0, 16, 1, 0, 0, 0, 22, 1, 0, 9, 0, 4, 0, 0, 1, 0})
	node := sessiontest.Node(f)
	f.Fuzz(func(t *testing.T, script []byte) {
		server := newSide(t, node, 0, Config{})
		p := sessiontest.Dial(t, node, server.Addr(), protocolName)
		defer p.Socket.Close()
		p.Play(script)
		c, err := server.Dial(sessiontest.Context(t), server.Addr().String())
		must(t, err)
		write(t, c, "still serving")
	})
}
