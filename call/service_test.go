package call

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testdaemon"
	"github.com/gords/gords/test/testnet"
)

func TestServerIsFoundDownAndBackByTheNextCall(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 3)
	client := start(t, sessiontest.NodeAt(t, ips[1], rds.Config{Transport: rds.TransportTCP}), 0, Config{Timeout: time.Hour})
	for _, ip := range []netip.Addr{ips[0], ips[2], ips[0], ips[2]} { // either may have to dial
		to := rds.Addr{IP: ip, Port: 4000}
		for range 20 {
			wantError(t, <-begin(sessiontest.Context(t), client, to, ""), ErrNotRun, syscall.ECONNREFUSED)
		}
		node := sessiontest.NodeAt(t, ip, rds.Config{Transport: rds.TransportTCP})
		server := start(t, node, to.Port, Config{Handler: echo})
		wantEcho(t, client, to, 1)
		must(t, errors.Join(server.Shutdown(sessiontest.Context(t)), node.Close()))
	}
	if got := client.Stats(); got.Calls != 84 || got.Failures != (Failures{Down: 80}) {
		t.Errorf("counted %+v", got)
	}
}

func TestCallerMayWaitForTheServer(t *testing.T) {
	t.Parallel()
	client, to := start(t, sessiontest.Node(t), 0, Config{}), rds.Addr{IP: testnet.Addr(t), Port: 4000}
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := client.Do(ctx, to, Request{WaitForServer: true})
	wantError(t, err, ErrNotRun, context.DeadlineExceeded)

	result := make(chan error)
	go func() {
		_, err := client.Do(sessiontest.Context(t), to, Request{WaitForServer: true})
		result <- err
	}()
	start(t, sessiontest.NodeAt(t, to.IP, rds.Config{}), to.Port, Config{Handler: echo})
	must(t, <-result)
}

func TestRefusalHasTheNodesCause(t *testing.T) {
	t.Parallel()
	for cause, configure := range map[string]func(client, server *rds.Config, ips []netip.Addr){
		"allow-list": func(_, server *rds.Config, _ []netip.Addr) {
			server.Allow = []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
		},
		"demands TLS": func(_, server *rds.Config, ips []netip.Addr) { server.TLS = testcert.New(t).Config(ips...) },
		"unknown authority": func(client, server *rds.Config, ips []netip.Addr) {
			client.TLS, server.TLS = testcert.New(t).Config(ips...), testcert.New(t).Config(ips...)
		},
	} {
		ips, near, far := testnet.Addrs(t, 2), rds.Config{Logger: zap.NewNop()}, rds.Config{Logger: zap.NewNop()}
		configure(&near, &far, ips)
		client, server := start(t, sessiontest.NodeAt(t, ips[0], near), 0, Config{}), start(t, sessiontest.NodeAt(t, ips[1], far), 0, Config{})
		err := <-begin(sessiontest.Context(t), client, server.Addr(), "")
		if wantError(t, err, ErrNotRun, syscall.ECONNREFUSED); !strings.Contains(fmt.Sprint(err), cause) {
			t.Errorf("%v does not say %q", err, cause)
		}
	}
}

func TestUnroutableServerFailsWithThatCause(t *testing.T) {
	testnet.NeedLinux(t, "a network namespace")
	if !testnet.Isolated(t) {
		return
	}
	testnet.Shell(t, "ip address add 192.0.2.1/32 dev lo\nip route add unreachable 203.0.113.0/24")
	config := rds.Config{Transport: rds.TransportTCP, PeerTimeout: time.Hour, Logger: zap.NewNop()}
	listen := func(address string, handler Handler) *Endpoint {
		socket, err := config.Listen(address)
		must(t, err)
		e := New(socket, Config{Handler: handler, Timeout: time.Hour})
		t.Cleanup(func() { e.Close() })
		return e
	}
	nowhere, barred := rds.Addr{IP: netip.MustParseAddr("198.51.100.1"), Port: 4000}, rds.Addr{IP: netip.MustParseAddr("203.0.113.1"), Port: 4000}
	bound := listen("192.0.2.1:4000", nil)
	for _, client := range []*Endpoint{bound, listen("127.0.0.1:4000", nil), listen(":0", nil)} {
		for range 3 {
			wantError(t, <-begin(sessiontest.Context(t), client, nowhere, ""), ErrNotRun, syscall.ENETUNREACH)
		}
	}
	wantError(t, <-begin(sessiontest.Context(t), bound, barred, ""), ErrNotRun, syscall.EHOSTUNREACH)
	if got := bound.Stats().Failures; got != (Failures{Down: 4}) {
		t.Errorf("counted %+v", got)
	}
	testnet.Shell(t, "ip address add 198.51.100.1/32 dev lo")
	wantEcho(t, bound, listen(nowhere.String(), echo).Addr(), 1)
}

func TestBlockedHandlerHoldsBackNoOtherReply(t *testing.T) {
	t.Parallel()
	node, g := sessiontest.Node(t), newGate()
	server := start(t, sessiontest.Node(t), 0, Config{Handler: g.handle, Timeout: time.Hour})
	p := sessiontest.Dial(t, node, server.Addr(), protocolName)
	const rounds = 20
	for id := uint64(1); id <= 3*rounds; id += 3 {
		for i, method := range []string{"echo", "block", "echo"} {
			p.Send(kindRequest, id+uint64(i), 0, appendRequestPrefix(nil, method, 0))
		}
		p.Expect(kindReply)
		p.Expect(kindReply)
	}
	testnet.WaitFor(t, "the others to block", func() bool { return server.Stats().Running == rounds })
}

func TestMetadataCodeAndCertificate(t *testing.T) {
	t.Parallel()
	ca, ips := testcert.New(t), testnet.Addrs(t, 2)
	secure, seen := ca.Config(ips[0]), make(chan context.Context, 1)
	client := start(t, sessiontest.NodeAt(t, ips[0], rds.Config{TLS: secure}), 0, Config{})
	server := start(t, sessiontest.NodeAt(t, ips[1], rds.Config{TLS: ca.Config(ips[1])}), 0, Config{
		Handler: func(ctx context.Context, _ string, _ []byte) ([]byte, error) {
			seen <- ctx
			return nil, fmt.Errorf("get: %w", &Error{Code: 404, Text: "no such key"})
		},
	})
	for _, metadata := range []map[string]string{nil, {"trace": "7", "": ""}, {"k": strings.Repeat("v", MaxMetadata-5)}} {
		_, err := client.Do(sessiontest.Context(t), server.Addr(), Request{Metadata: metadata, Body: noise(maxInline)})
		coded, _ := errors.AsType[*Error](err)
		if text, _ := errors.AsType[HandlerError](err); coded == nil || coded.Code != 404 || text != "get: no such key" {
			t.Fatalf("got %v", err)
		}
		if ctx := <-seen; !maps.Equal(Metadata(ctx), metadata) || !Certificate(ctx).Equal(secure.Certificates[0].Leaf) {
			t.Errorf("the handler saw %.50v and %v", Metadata(ctx), Certificate(ctx))
		}
	}
	if got := server.Stats(); got.Served != 3 || got.Failed != 3 || got.Running != 0 || client.Stats().Failures != (Failures{Handler: 3}) {
		t.Errorf("the server counts %+v, and the client %+v", got, client.Stats())
	}
}

func TestTooMuchMetadataIsRefusedAtBothEnds(t *testing.T) {
	t.Parallel()
	client, server := pair(t, Config{Handler: echo})
	metadata := map[string]string{"k": strings.Repeat("v", MaxMetadata-4)}
	_, err := client.Do(sessiontest.Context(t), server.Addr(), Request{Metadata: metadata})
	wantError(t, err, ErrNotRun, syscall.EMSGSIZE)
	p := sessiontest.Dial(t, sessiontest.Node(t), server.Addr(), protocolName)
	defer p.Socket.Close()
	p.Send(kindRequest, 1, 0, extend(appendRequestPrefix(nil, "", 0), metadata))
	if _, reason := p.Expect(kindFailed); reason != failedMetadata || server.Stats() != (Stats{Refused: 1}) {
		t.Errorf("the reason is %d, and the server counts %+v", reason, server.Stats())
	}
}

// A scripted peer has the revision 0.
func TestOlderPeerMeetsNoAddition(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	e := start(t, node, 0, Config{Handler: func(context.Context, string, []byte) ([]byte, error) { return nil, &Error{Code: 1} }})
	p := sessiontest.Dial(t, node, e.Addr(), protocolName)
	defer p.Socket.Close()
	p.Send(kindRequest, 1, 0, appendRequestPrefix(nil, "", 0))
	if _, reason := p.Expect(kindFailed); reason != failedHandler {
		t.Errorf("the reason is %#x", reason)
	}
	socket, result := sessiontest.Socket(t, node, 0), make(chan error)
	defer socket.Close()
	go func() {
		_, err := e.Do(sessiontest.Context(t), socket.Addr(), Request{Metadata: map[string]string{"k": "v"}})
		result <- err
	}()
	sessiontest.Accept(t, socket)
	wantError(t, <-result, ErrNotRun, syscall.EPROTONOSUPPORT)
}

func TestBuffersAreUsedAgain(t *testing.T) {
	t.Parallel()
	released := make(chan []byte, 1)
	client, server := pair(t, Config{Handler: echo, ReuseRequests: true, Release: func(reply []byte) {
		clear(reply) // it is the server's again, as the caller and the race detector will confirm
		released <- reply
	}})
	buffer := make([]byte, 2*pieceLen)
	for _, size := range []int{1, maxInline, maxInline + 1, len(buffer), len(buffer) + 1, 1} {
		request := noise(size)
		reply, err := client.Do(sessiontest.Context(t), server.Addr(), Request{Body: request, ReplyBuffer: buffer})
		must(t, err)
		if !bytes.Equal(reply, request) || (&reply[0] == &buffer[0]) != (size <= len(buffer)) || len(<-released) != size {
			t.Errorf("an echo of %d bytes gave %d, at %p of %p", size, len(reply), reply, buffer)
		}
	}
}

// It is not parallel, since it counts what the whole process allocates.
func TestCallsAllocateLittle(t *testing.T) {
	client, server := pair(t, Config{Handler: echo, ReuseRequests: true})
	body := noise(1 << 10)
	count := func(ctx context.Context) float64 {
		return testing.AllocsPerRun(200, func() {
			_, err := client.Do(ctx, server.Addr(), Request{Method: "echo", Body: body, ReplyBuffer: body})
			must(t, err)
		})
	}
	// The race detector makes pools lose some of what they are given.
	if plain, timed := count(context.Background()), count(sessiontest.Context(t)); plain > 12 || timed > plain+4 {
		t.Errorf("a call makes %v allocations at both ends together, and %v with a deadline", plain, timed)
	}
}

func TestLateRequestRunsOnlyIfItsCallerStillWaits(t *testing.T) {
	t.Parallel()
	server := start(t, sessiontest.Node(t), 0, Config{Handler: echo})
	p := sessiontest.Dial(t, sessiontest.Node(t), server.Addr(), protocolName)
	defer p.Socket.Close()
	send := func(id uint64, sentAt time.Duration) {
		b := extend(appendRequestPrefix(nil, "", 0), nil)
		binary.BigEndian.PutUint64(b[requestPrefixLen:], uint64(sentAt))
		p.Send(kindRequest, id, uint64(time.Hour), b)
	}
	send(1, session.Now())
	p.Expect(kindReply)
	send(2, session.Now()-time.Minute)
	p.Expect(kindAsk)
	p.Send(kindEnd, 2, endExpired, nil)
	send(3, session.Now()-time.Minute)
	p.Expect(kindAsk)
	p.Send(kindStill, 3, 0, nil)
	if id, _ := p.Expect(kindReply); id != 3 || server.Stats().Served != 2 {
		t.Errorf("request %d was answered, and %d have run", id, server.Stats().Served)
	}
}

func TestNestedCallsAreRefusedAndDoNotHang(t *testing.T) {
	t.Parallel()
	var self atomic.Pointer[Endpoint]
	client, server := pair(t, Config{MaxHandlers: 1, MaxWait: 20 * time.Millisecond, Handler: func(ctx context.Context, _ string, _ []byte) ([]byte, error) {
		_, err := self.Load().Call(ctx, self.Load().Addr(), "", nil)
		wantError(t, err, ErrNotRun, ErrBusy)
		return nil, nil
	}})
	self.Store(server)
	must(t, <-begin(sessiontest.Context(t), client, server.Addr(), ""))
}

func TestShortTimeoutSparesALivePeer(t *testing.T) {
	t.Parallel()
	const short = 600 * time.Millisecond
	slow := func(ctx context.Context, _ string, _ []byte) ([]byte, error) {
		time.Sleep(3 * short)
		return nil, ctx.Err()
	}
	hasty, patient := start(t, sessiontest.Node(t), 0, Config{Handler: slow, Timeout: short}), start(t, sessiontest.Node(t), 0, Config{Handler: slow})
	there, back := begin(t.Context(), hasty, patient.Addr(), ""), begin(t.Context(), patient, hasty.Addr(), "")
	must(t, errors.Join(<-there, <-back))
}

func TestEndpointOnRdsd(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	daemon := testdaemon.Start(t, testdaemon.Build(t), ip)
	socket, err := (&rds.Config{Reattach: true}).Listen(ip.String() + ":4000")
	must(t, err)
	attached, other := New(socket, Config{Handler: echo}), start(t, sessiontest.Node(t), 0, Config{Handler: echo})
	defer attached.Close()
	wantEcho(t, attached, other.Addr(), 3*window*pieceLen)
	wantEcho(t, other, attached.Addr(), 3*window*pieceLen)

	daemon.Signal(testnet.SIGSTOP)
	testnet.WaitFor(t, "rdsd to stop", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		_, err := socket.Peer(ctx, other.Addr())
		return err != nil
	})
	served := other.Stats().Served
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	var calls sync.WaitGroup
	for _, size := range []int{0, 1 << 20} {
		for _, to := range []rds.Addr{other.Addr(), {IP: other.Addr().IP, Port: 9}} {
			calls.Go(func() {
				_, err := attached.Call(ctx, to, "", make([]byte, size))
				wantError(t, err, context.DeadlineExceeded)
			})
		}
	}
	calls.Wait()
	daemon.Signal(testnet.SIGCONT)
	if wantEcho(t, attached, other.Addr(), 1); other.Stats().Served != served+1 {
		t.Errorf("%d requests ran after their caller had given up", other.Stats().Served-served-1)
	}

	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		daemon.Restart(signal)
		testnet.WaitFor(t, "calls in both directions", func() bool {
			return errors.Join(<-begin(t.Context(), other, attached.Addr(), ""), <-begin(t.Context(), attached, other.Addr(), "")) == nil
		})
	}
}

func FuzzRequest(f *testing.F) {
	f.Add(append(extend(appendRequestPrefix(nil, "get", 1), map[string]string{"trace": "7"}), 'b'))
	f.Add(appendRequestPrefix(nil, "", maxInline+1))
	f.Fuzz(func(t *testing.T, payload []byte) {
		r, ok := parseRequest(&session.Datagram{Payload: payload})
		metadata := map[string]string{}
		if ok && (!parseMetadata(r.metadata, metadata) || metadataLen(metadata) > len(r.metadata) || r.size > MaxBody) {
			t.Errorf("%x gave %+v", payload, r)
		}
	})
}
