package engine_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

const (
	tcpPort  = 16385
	mebibyte = 1 << 20
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// host is a node under test.
type host struct {
	*engine.Node
	t    *testing.T
	addr netip.Addr
	stop func()
}

// startHost starts a node, on plain TCP unless config has an opener. Like a
// program that calls Listen, it has bound the given ports before peers reach it.
func startHost(t *testing.T, config enginetest.Config, ports ...uint16) (*host, []*socket) {
	t.Helper()
	if config.TCP == nil {
		config.TCP = func(h transport.Handler) (transport.Transport, error) {
			return tcp.Listen(tcp.Config{Addr: config.Addr}, h)
		}
	}
	node, err := enginetest.New(config)
	must(t, err)
	h := &host{node, t, config.Addr, sync.OnceFunc(node.Close)}
	t.Cleanup(h.stop)
	var sockets []*socket
	for _, port := range ports {
		sockets = append(sockets, h.bind(port))
	}
	must(t, node.Start())
	return h, sockets
}

// startSocket starts a node with one socket, on port 4000.
func startSocket(t *testing.T, config enginetest.Config) *socket {
	t.Helper()
	_, sockets := startHost(t, config, 4000)
	return sockets[0]
}

func (h *host) bind(number uint16) *socket {
	h.t.Helper()
	port, err := h.Bind(number)
	must(h.t, err)
	return &socket{port, h}
}

func (h *host) counter(name string) uint64 {
	value, known := h.State(false).Counters[name]
	if !known {
		h.t.Errorf("there is no counter %s", name)
	}
	return value
}

func (h *host) awaitCounter(name string, least uint64) {
	h.t.Helper()
	testnet.WaitFor(h.t, fmt.Sprintf("%s to reach %d", name, least), func() bool { return h.counter(name) >= least })
}

func (h *host) wantCounter(name string, want uint64) {
	h.t.Helper()
	if got := h.counter(name); got != want {
		h.t.Errorf("%s is %d on %v, want %d", name, got, h.addr, want)
	}
}

func (h *host) connection(peer netip.Addr) snapshot.ConnectionState {
	for _, c := range h.State(false).Connections {
		if c.Peer == peer {
			return c
		}
	}
	return snapshot.ConnectionState{}
}

type socket struct {
	*engine.Port
	host *host
}

func (s *socket) set(option endpoint.Option, value int64) {
	s.host.t.Helper()
	must(s.host.t, s.Set(option, value))
}

func datagram(to address.Socket, data []byte) endpoint.Outgoing {
	return endpoint.Outgoing{Payload: endpoint.Payload{Data: data}, To: to}
}

func (s *socket) send(to address.Socket, data []byte) {
	s.host.t.Helper()
	must(s.host.t, s.Send(patient(s.host.t), datagram(to, data)))
}

func (s *socket) check(ctx context.Context, from address.Socket, want, buf []byte) error {
	r, err := s.Recv(ctx, endpoint.Payload{Data: buf}, 0)
	if err == nil && (r.From != from || r.Size != len(want) || !bytes.Equal(buf[:r.N], want)) {
		return fmt.Errorf("got %d bytes %.8x from %v, want %d bytes %.8x from %v", r.Size, buf[:r.N], r.From, len(want), want, from)
	}
	return err
}

func (s *socket) expect(from address.Socket, want []byte) {
	s.host.t.Helper()
	must(s.host.t, s.check(patient(s.host.t), from, want, make([]byte, len(want))))
}

func (s *socket) expectNothing() {
	s.host.t.Helper()
	if r, err := s.Recv(s.host.t.Context(), endpoint.Payload{}, endpoint.DontWait); !errors.Is(err, endpoint.ErrEmpty) {
		s.host.t.Fatalf("got %+v and error %v, want an empty queue", r, err)
	}
}

func (s *socket) expectNotification(want endpoint.Status) {
	t := s.host.t
	t.Helper()
	if n, err := s.RecvNotification(patient(t), 0); err != nil || n.Status != want {
		t.Fatalf("got %+v and error %v, want status %d", n, err, want)
	}
}

// flush wants exactly the given failures.
func (s *socket) flush(want ...endpoint.Failure) {
	t := s.host.t
	t.Helper()
	got, err := s.Flush(patient(t))
	if err != nil || !slices.Equal(got, want) {
		t.Fatalf("Flush gave %+v and error %v, want %+v; the node's state is %+v", got, err, want, s.host.State(false))
	}
}

// greet has a datagram go each way, after which the link is up and idle.
func greet(a, b *socket) {
	a.host.t.Helper()
	for _, pair := range [][2]*socket{{a, b}, {b, a}} {
		// A Flush that had to ask might return with its request still on the way.
		t, hello := a.host.t, datagram(pair[1].Addr(), []byte("hello"))
		hello.Flags = endpoint.Notify
		must(t, pair[0].Send(patient(t), hello))
		pair[1].expect(pair[0].Addr(), hello.Data)
		pair[0].expectNotification(endpoint.Delivered)
		pair[0].flush()
	}
}

var noise = sync.OnceValue(func() []byte {
	data := make([]byte, 2*wire.MaxPayload)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// payload returns bytes, not to be written to, that differ for each number.
func payload(number, size int) []byte { return noise()[number%wire.MaxPayload:][:size] }

// stream is a run of numbered datagrams between two sockets.
type stream struct {
	from, to *socket
	count    int
	sizes    []int // in rotation
}

func (s stream) datagram(i int) []byte { return payload(i, s.sizes[i%len(s.sizes)]) }

func (s stream) send(ctx context.Context) error {
	for i := range s.count {
		if err := s.from.Send(ctx, datagram(s.to.Addr(), s.datagram(i))); err != nil {
			return fmt.Errorf("send datagram %d: %w", i, err)
		}
	}
	return nil
}

func (s stream) receive(ctx context.Context) error {
	buf := make([]byte, slices.Max(s.sizes))
	for i := range s.count {
		if err := s.to.check(ctx, s.from.Addr(), s.datagram(i), buf); err != nil {
			return fmt.Errorf("receive datagram %d: %w", i, err)
		}
	}
	return nil
}

// startStreams returns a function that waits until all have arrived exactly.
func startStreams(t *testing.T, streams ...stream) (finish func()) {
	var tasks []func(context.Context) error
	for _, s := range streams {
		tasks = append(tasks, s.send, s.receive)
	}
	wait := background(t, tasks...)
	return func() {
		t.Helper()
		must(t, wait())
		for _, s := range streams {
			s.from.flush()
			s.to.expectNothing()
		}
	}
}

// background runs tasks side by side. The first error cancels the others.
func background(t *testing.T, tasks ...func(context.Context) error) (wait func() error) {
	ctx, fail := context.WithCancelCause(patient(t))
	var group sync.WaitGroup
	for _, task := range tasks {
		group.Go(func() {
			if err := task(ctx); err != nil {
				fail(err)
			}
		})
	}
	t.Cleanup(func() { fail(nil); group.Wait() })
	return func() error { group.Wait(); return context.Cause(ctx) }
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
