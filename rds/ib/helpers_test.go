//go:build linux && !gords_portable

package ib

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patiently(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

func receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(testnet.Patience):
		t.Fatalf("no %T came", value)
	}
	return value
}

// host is a transport and a stand-in for its engine.
type host struct {
	*service
	accepted       chan *link
	failures, lost chan error

	mu       sync.Mutex
	refusal  error
	admitted transport.Route
	counts   map[string]uint64
}

func newHost() *host {
	return &host{
		accepted: make(chan *link, 256), failures: make(chan error, 256), lost: make(chan error, 1),
		counts: map[string]uint64{},
	}
}

func (h *host) Accept(l transport.Link)        { h.accepted <- l.(*link) }
func (h *host) Failed(_ netip.Addr, err error) { h.failures <- err }
func (h *host) Lost(err error)                 { h.lost <- err }

func (h *host) Admit(route transport.Route, _ uint8) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.admitted = route
	return h.refusal
}

func (h *host) lastAdmitted() transport.Route {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.admitted
}

func (h *host) Count(name string, delta uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.counts[name] += delta
}

// count returns a counter as it is now.
func (h *host) count(name string) uint64 {
	h.counters.report(false)
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.counts[name]
}

func startHost(t testing.TB, config Config) *host {
	t.Helper()
	h := newHost()
	var err error
	h.service, err = listen(config, h)
	must(t, err)
	<-h.keys.judged
	h.keys.SetTrust(func(netip.Addr) bool { return true })
	t.Cleanup(func() {
		must(t, h.Close())
		for len(h.accepted) > 0 {
			must(t, (<-h.accepted).Close())
		}
	})
	return h
}

// startHosts gives both queue pairs that many slots each way, or the default.
func startHosts(t testing.TB, rig verbstest.Rig, slots int) (a, b *host) {
	t.Helper()
	return startHost(t, Config{Addr: rig.A, Provider: rig.Provider, SendSlots: slots, RecvSlots: slots}),
		startHost(t, Config{Addr: rig.B, Provider: rig.Provider, SendSlots: slots, RecvSlots: slots})
}

// unmarked hides the mark of each request, so that both ends frame as Linux does.
type unmarked struct{ verbs.Provider }

type unmarkedDevice struct{ verbs.Device }

type unmarkedListener struct{ verbs.Listener }

func (u unmarked) Open(local netip.Addr) (verbs.Device, error) {
	device, err := u.Provider.Open(local)
	return unmarkedDevice{device}, err
}

func (u unmarkedDevice) Listen(port uint16) (verbs.Listener, error) {
	listener, err := u.Device.Listen(port)
	if port == 0 { // the device's connection to itself
		return listener, err
	}
	return unmarkedListener{listener}, err
}

func (u unmarkedListener) Next(ctx context.Context) (verbs.Endpoint, []byte, error) {
	endpoint, data, err := u.Listener.Next(ctx)
	return endpoint, bytes.ReplaceAll(data, []byte(mark), []byte{0, 0}), err
}

func withLinuxFraming(rig verbstest.Rig) verbstest.Rig {
	rig.Provider = unmarked{rig.Provider}
	return rig
}

// eachFraming is [verbstest.Each] with chunks, and with Linux's fragments.
func eachFraming(t *testing.T, test func(*testing.T, verbstest.Rig)) {
	t.Helper()
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		t.Run("chunks", func(t *testing.T) { test(t, rig) })
		t.Run("fragments", func(t *testing.T) { test(t, withLinuxFraming(rig)) })
	})
}

func softRig(t testing.TB) (rig verbstest.Rig, a, b *softdev.Adapter) {
	fabric := verbstest.NewFabric(t)
	rig = verbstest.Rig{Provider: fabric, A: netip.MustParseAddr("192.0.2.1"), B: netip.MustParseAddr("192.0.2.2")}
	return rig, fabric.Attach(rig.A), fabric.Attach(rig.B)
}

// end drives a link as the engine does: it reads only when the descriptor is
// readable, so a lost wake-up shows as a test that runs out of patience.
type end struct {
	*link
	ctx     context.Context
	inbox   bytes.Buffer
	scratch []byte
	results []transport.Completion
}

func newEnd(t testing.TB, l *link) *end {
	t.Cleanup(func() { must(t, l.Close()) })
	return &end{link: l, ctx: patiently(t), scratch: make([]byte, 20_000)}
}

func connect(t testing.TB, from, to *host) (near, far *end) {
	t.Helper()
	l, err := from.Dial(patiently(t), routeTo(to.local), 0)
	must(t, err)
	return newEnd(t, l.(*link)), newEnd(t, receive(t, to.accepted))
}

// poll reads what there is.
func (e *end) poll() error {
	for {
		n, err := e.Read([][]byte{e.scratch[:7], nil, e.scratch[7:]})
		e.inbox.Write(e.scratch[:n])
		e.results = e.Completions(e.results)
		if err != nil || n < len(e.scratch) {
			return err
		}
	}
}

// until waits and reads until done.
func (e *end) until(done func() bool) error {
	for !done() {
		if err := e.Wait(e.ctx, false); err != nil {
			return fmt.Errorf("wait: %w", err)
		}
		if err := e.poll(); err != nil && !done() {
			return err
		}
	}
	return nil
}

// failure waits for the end of the stream.
func (e *end) failure() error { return e.until(func() bool { return false }) }

func (e *end) send(stream []byte) (err error) {
	waitErr := e.until(func() bool {
		var n int
		n, err = e.Write([][]byte{stream[:len(stream)/3], stream[len(stream)/3:]})
		stream, e.results = stream[n:], e.Completions(e.results)
		return !errors.Is(err, transport.ErrFull)
	})
	if waitErr != nil {
		return waitErr
	}
	return err
}

func (e *end) post(t *transport.Transfer) (err error) {
	if waitErr := e.until(func() bool { err = e.Post(t); return !errors.Is(err, transport.ErrFull) }); waitErr != nil {
		return waitErr
	}
	return err
}

// expect takes the next bytes of the stream, and compares them.
func (e *end) expect(want []byte) error {
	if err := e.until(func() bool { return e.inbox.Len() >= len(want) }); err != nil {
		return fmt.Errorf("after %d of %d bytes: %w", e.inbox.Len(), len(want), err)
	}
	if !bytes.Equal(e.inbox.Next(len(want)), want) {
		return errors.New("the stream arrived changed")
	}
	return nil
}

// finish sends a stream in pieces of any size, and waits until the peer has it.
func (e *end) finish(stream []byte, random *rand.Rand) error {
	if err := e.sendInPieces(stream, random); err != nil {
		return err
	}
	e.Shutdown()
	if err := e.failure(); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

func (e *end) sendInPieces(stream []byte, random *rand.Rand) error {
	for len(stream) > 0 {
		n := min(len(stream), 1+random.IntN(1<<random.IntN(18)))
		if err := e.send(stream[:n]); err != nil {
			return err
		}
		stream = stream[n:]
	}
	return nil
}

// together runs the tasks at once.
func together(t testing.TB, tasks ...func() error) {
	t.Helper()
	errs := make([]error, len(tasks))
	var group sync.WaitGroup
	for i, task := range tasks {
		group.Go(func() { errs[i] = task() })
	}
	group.Wait()
	must(t, errors.Join(errs...))
}

func pattern(seed uint64, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

func frame(seq uint64, size int) []byte {
	h := wire.Header{Seq: seq, Len: uint32(size), SrcPort: 2, DstPort: 3}
	return append(h.Append(nil), pattern(seq, size)...)
}

// frames returns a stream of frames of mixed sizes.
func frames(random *rand.Rand, count int) (stream []byte) {
	for seq := range uint64(count) {
		stream = append(stream, frame(seq+1, random.IntN(1<<random.IntN(15)))...)
	}
	return stream
}
