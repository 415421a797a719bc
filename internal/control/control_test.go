//go:build linux && !gords_portable

package control

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type query struct{ Repeat int }

func testService(tb testing.TB) Service[query, string] {
	return Service[query, string]{
		Addr:   netip.AddrPortFrom(testnet.Addr(tb), 16385),
		State:  func(q query) string { return strings.Repeat("x", min(max(q.Repeat, 0), 1<<20)) },
		Owners: func() Owners { return nil },
		Reset: func(peer netip.Addr, tos uint8) error {
			if tos == 0 {
				return nil
			}
			return syserr.Errorf(syscall.ENOTCONN, "no link to %v", peer)
		},
		Attach: func(want Binding, pid int) (address.Socket, func(*net.UnixConn), error) {
			port := want.Port
			if port == 1 || pid != os.Getpid() {
				return address.Socket{}, nil, syscall.EADDRINUSE
			}
			return address.Socket{Port: port + 1}, func(conn *net.UnixConn) { conn.Close() }, nil
		},
	}
}

func start(tb testing.TB, service Service[query, string]) (*Server, Node) {
	tb.Helper()
	server, err := Listen(service)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(server.Close)
	node, err := Find(service.Addr)
	if err != nil {
		tb.Fatal(err)
	}
	return server, node
}

func counter(s *Server, name string) uint64 {
	counters := map[string]uint64{}
	s.AddCounters(counters)
	return counters[name]
}

func TestNodeIsDiscoveredAndAnswers(t *testing.T) {
	service := testService(t)
	service.Daemon = true
	server, node := start(t, service)
	want := Node{Addr: service.Addr, Daemon: true, PID: os.Getpid(), UID: os.Geteuid()}
	if nodes, err := Discover(); node != want || !slices.Contains(nodes, want) {
		t.Fatalf("found %+v and discovered %+v, %v", node, nodes, err)
	}
	if state, err := State[string](t.Context(), node, query{1 << 20}); err != nil || len(state) != 1<<20 {
		t.Errorf("State gave %d bytes, %v", len(state), err)
	}
	if err := Reset(t.Context(), node, service.Addr.Addr(), 0); err != nil {
		t.Error(err)
	}
	if err := Reset(t.Context(), node, service.Addr.Addr(), 1); !errors.Is(err, syscall.ENOTCONN) {
		t.Errorf("Reset = %v", err)
	}

	server.Close()
	if _, err := State[string](t.Context(), node, query{}); !errors.Is(err, ErrNoNode) {
		t.Errorf("State of a closed node = %v", err)
	}
	if n := counter(server, "control_malformed"); n != 0 {
		t.Errorf("discovery counted as %d malformed requests", n)
	}
}

func TestEmbeddedNodeIsAttachedOnlyOnRequest(t *testing.T) {
	_, node := start(t, testService(t))
	if _, _, _, err := Attach(node.Addr, Binding{Port: 7}, false, nil); !errors.Is(err, ErrNoNode) {
		t.Errorf("Attach = %v", err)
	}
	if _, _, _, err := Attach(node.Addr, Binding{Port: 1}, true, nil); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("Attach to a port in use = %v", err)
	}
	conn, got, port, err := Attach(node.Addr, Binding{Port: 7}, true, nil)
	if err != nil || got != node || port.Port != 8 {
		t.Fatalf("Attach = %v, %v, %v", got, port, err)
	}
	conn.Close()
}

func TestFrozenNodeKeepsItsPID(t *testing.T) {
	node := Node{Addr: netip.AddrPortFrom(testnet.Addr(t), 16385)}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	if err := errors.Join(unix.Bind(fd, &unix.SockaddrUnix{Name: node.socketName()}), unix.Listen(fd, 8)); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := State[string](ctx, node, query{}); !errors.Is(err, context.Canceled) {
		t.Errorf("State with an ended context = %v", err)
	}
	// The second round finds the backlog full.
	for range 2 {
		if _, err := State[string](t.Context(), node, query{}); !errors.Is(err, ErrFrozen) {
			t.Errorf("State = %v", err)
		}
		for range 10 {
			if found, err := Find(node.Addr); err != nil || found.PID != os.Getpid() {
				t.Fatalf("Find = %+v, %v", found, err)
			}
		}
	}
}

func TestWhoIsAdmittedAndTrusted(t *testing.T) {
	user := func(uid int, groups ...int) credentials { return credentials{uid: uid, groups: groups} }
	for name, c := range map[string]struct {
		node, caller    credentials
		groups          []int
		admits, trusted bool
	}{
		"same user":                {user(1000, 1000), user(1000, 1000), nil, true, true},
		"root calls a user":        {user(1000, 1000), user(0, 0), nil, true, false},
		"root calls a service":     {user(990, 50), user(0, 0), nil, true, true},
		"user calls root":          {user(0, 0), user(1000, 1000), nil, false, true},
		"member calls a service":   {user(990, 50), user(1000, 1000, 50), []int{50}, true, true},
		"stranger calls a service": {user(990, 50), user(1000, 1000), []int{50}, false, false},
		"user is named":            {user(1002, 1002), user(1000, 50), []int{50}, true, true},
		"node is unmapped":         {user(unknownID, 50), user(0, 50), nil, true, false},
		"caller is unmapped":       {user(65534, 65534), user(unknownID, unknownID), []int{65534}, false, false},
		"users share a group":      {user(1001, 100), user(1000, 100), []int{100}, true, false},
	} {
		if admits, trusted := c.node.admits(c.caller, c.groups), c.caller.trusts(c.node, []int{1002}); admits != c.admits || trusted != c.trusted {
			t.Errorf("%s: admitted %v, trusted %v", name, admits, trusted)
		}
	}
}

func TestOtherUserIsRefusedAndCounted(t *testing.T) {
	service, seen := testService(t), make(chan credentials, 1)
	server, err := listen(service, conversationTimeout, func(caller credentials) bool { seen <- caller; return false })
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	if _, _, _, err := Attach(service.Addr, Binding{Port: 7}, true, nil); !errors.Is(err, syscall.EACCES) || counter(server, "control_denied") != 1 {
		t.Errorf("Attach = %v", err)
	}
	if got, want := <-seen, ownCredentials(); got.pid != want.pid || got.uid != want.uid || !slices.Equal(got.groups, want.groups) {
		t.Errorf("the node saw %+v, not %+v", got, want)
	}
}

// say sends raw bytes and returns the node's verdict.
func say(tb testing.TB, node Node, text string) error {
	tb.Helper()
	conn, _, err := connect(node)
	if err != nil {
		tb.Fatal(err)
	}
	defer conn.Close()
	reader := bufio.NewReader(conn)
	if _, err := readReply[nothing](reader, maxRequest); err != nil {
		return err
	}
	_, _ = io.WriteString(conn, text) // the node may hang up on a long one
	_ = conn.CloseWrite()
	_, err = readReply[json.RawMessage](reader, maxReply)
	return err
}

var badRequests = map[string]syscall.Errno{
	"GET / HTTP/1.1\r\n":                           syscall.EINVAL,
	`{"version":1,"op":"sta`:                       syscall.EIO,
	`{"version":2,"op":"state"}` + "\n":            syscall.EPROTONOSUPPORT,
	`{"version":1,"op":"\u001b[2J"}` + "\n":        syscall.EOPNOTSUPP,
	`{"version":1,"op":"state","query":[]}` + "\n": syscall.EINVAL,
	strings.Repeat("[", 3*maxRequest):              syscall.EMSGSIZE,
}

func TestBadRequestsAreRefusedAndCounted(t *testing.T) {
	server, node := start(t, testService(t))
	for text, want := range badRequests {
		if err := say(t, node, text); !errors.Is(err, want) {
			t.Errorf("%.40q: got %v, want %v", text, err, want)
		}
	}
	if n := counter(server, "control_malformed"); n != uint64(len(badRequests)) {
		t.Errorf("%d were counted", n)
	}
	if err := say(t, node, `{"version":1,"op":"state","later":true}`+"\n"); err != nil {
		t.Errorf("a request with an unknown key: %v", err)
	}
}

func TestSilentCallersAreBoundedAndDoNotDelayClose(t *testing.T) {
	service := testService(t)
	server, err := Listen(service)
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	node := Node{Addr: service.Addr}
	for range maxConversations {
		conn, _, err := connect(node)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		if _, err := readReply[nothing](bufio.NewReader(conn), maxRequest); err != nil {
			t.Fatal(err)
		}
	}
	// The tests of rds-info, which ask every node of the host, may be turned away too.
	if err := say(t, node, ""); !errors.Is(err, syscall.EAGAIN) || counter(server, "control_busy") == 0 {
		t.Errorf("one more caller got %v", err)
	}
}

func TestAttachWaitsOutABurstOfCallers(t *testing.T) {
	service, release := testService(t), make(chan struct{})
	service.Attach = func(Binding, int) (address.Socket, func(*net.UnixConn), error) {
		<-release
		return address.Socket{Port: 7}, func(conn *net.UnixConn) { conn.Close() }, nil
	}
	server, node := start(t, service)
	var callers sync.WaitGroup
	defer callers.Wait()
	defer close(release)
	for range maxConversations + 20 {
		callers.Go(func() {
			conn, _, _, err := Attach(node.Addr, Binding{Port: 0}, true, nil)
			if err != nil {
				t.Error(err)
				return
			}
			conn.Close()
		})
	}
	testnet.WaitFor(t, "a caller to be turned away", func() bool { return counter(server, "control_busy") > 0 })
}

func TestSilentCallerTimesOutButAttachedOneDoesNot(t *testing.T) {
	service, served := testService(t), make(chan *net.UnixConn, 1)
	service.Attach = func(Binding, int) (address.Socket, func(*net.UnixConn), error) {
		return address.Socket{Port: 7}, func(conn *net.UnixConn) { served <- conn }, nil
	}
	server, err := listen(service, time.Second, func(credentials) bool { return true })
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	client, node, _, err := Attach(service.Addr, Binding{Port: 7}, true, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	silent, _, err := connect(node)
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	if _, err := io.ReadAll(silent); err != nil || counter(server, "control_malformed") != 1 {
		t.Errorf("the silent caller got %v, or was not counted", err)
	}
	conn := <-served
	defer conn.Close()
	if _, err := conn.Write([]byte{0}); err != nil {
		t.Error(err)
	}
}

func TestForeignTextIsMadePrintable(t *testing.T) {
	line := greeting(syserr.New(syscall.EIO, "é \x1b[2J\n\xff\u202e"), nil)
	_, err := readReply[nothing](bufio.NewReader(strings.NewReader(string(line))), maxRequest)
	if got := err.Error(); got != "é ?[2J???" {
		t.Errorf("got %q", got)
	}
}

func FuzzRequest(f *testing.F) {
	for text := range badRequests {
		f.Add(text)
	}
	f.Add(`{"version":1,"op":"reset","peer":"::1","tos":1}` + "\n")
	f.Add(`{"version":1,"op":"attach","port":7,"layout":1}` + "\n")
	_, node := start(f, testService(f))
	f.Fuzz(func(t *testing.T, text string) {
		var refusal *syserr.Error
		if err := say(t, node, text); err != nil && text != "" && (!errors.As(err, &refusal) || refusal.Errno == syscall.EPROTO) {
			t.Errorf("no proper answer: %v", err)
		}
	})
}

func FuzzForeignText(f *testing.F) {
	f.Add("0000: 00000002 00000000 00010000 0001 01 77 @gords/rdsd/[fe80::1%eth0]:16385\n")
	f.Add(`{"version":1,"error":{"errno":13,"text":"\u001b"}}` + "\n")
	f.Fuzz(func(t *testing.T, text string) {
		for node := range parseListeners(text) {
			if name := node.socketName(); !strings.Contains(text, name) || Printable(name) != name {
				t.Errorf("listed %q", name)
			}
		}
		if _, err := readReply[attached](bufio.NewReader(strings.NewReader(text)), maxRequest); err != nil && Printable(err.Error()) != err.Error() {
			t.Errorf("error %q", err)
		}
	})
}
