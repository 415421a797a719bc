package tcp_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// inbox is a handler that only collects links.
type inbox struct {
	transport.Handler
	links chan transport.Link
}

func (b inbox) Accept(l transport.Link) { b.links <- l }

func (inbox) Count(string, uint64) {}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T, addr netip.Addr) (transport.Transport, inbox) {
	accepted := inbox{links: make(chan transport.Link, 1)}
	listener, err := tcp.Listen(tcp.Config{Addr: addr}, accepted)
	must(t, err)
	t.Cleanup(func() { must(t, listener.Close()) })
	return listener, accepted
}

func connect(t *testing.T) (ctx context.Context, near, far transport.Link) {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	addrs := testnet.Addrs(t, 2)
	dialer, _ := listen(t, addrs[0])
	_, accepted := listen(t, addrs[1])
	near, err := dialer.Dial(ctx, routeTo(addrs[1]), 0)
	must(t, err)
	far = <-accepted.links
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	if near.Peer() != addrs[1] || far.Peer() != addrs[0] || near.State().RemotePort != 16385 {
		t.Fatalf("the ends know each other as %v and %v, want %v", far.Peer(), near.Peer(), addrs)
	}
	return ctx, near, far
}

func TestALinkCarriesLongVectorsThroughPartialWrites(t *testing.T) {
	ctx, near, far := connect(t)
	want := make([]byte, 16<<20) // more than the sockets hold
	for i := 0; i < len(want); i += 997 {
		want[i] = byte(i)
	}
	got, written, read, full := make([]byte, len(want)), 0, 0, false
	for read < len(want) {
		n, err := near.Write(slices.Collect(slices.Chunk(want[written:], 1000)))
		if written += n; errors.Is(err, transport.ErrFull) {
			full = true
		} else if err != nil || written < len(want) {
			t.Fatalf("wrote %d of %d bytes, with error %v", written, len(want), err)
		}
		must(t, far.Wait(ctx, false))
		n, err = far.Read([][]byte{got[read : read+1], nil, got[read+1:]})
		must(t, err)
		read += n
	}
	if !full || !bytes.Equal(got, want) {
		t.Errorf("the link was full: %v; the bytes are the same: %v", full, bytes.Equal(got, want))
	}
}

func TestSplicedAndCopiedBytesKeepTheirOrderThroughPartialWrites(t *testing.T) {
	testnet.NeedLinux(t, "splicing")
	ctx, near, far := connect(t)
	random := testnet.Rand(t)
	want := make([]byte, 32<<20)
	for i := 0; i < len(want); i += 997 {
		want[i] = byte(i)
	}
	got, written, read, full := make([]byte, len(want)), 0, 0, false
	for read < len(want) {
		var n int
		var err error
		for more := true; more; more = err == nil && written < len(want) {
			next := want[written:min(written+random.IntN(3<<20), len(want))]
			head := min(len(next), 48)
			write := []func([][]byte) (int, error){near.Write, near.(transport.Splicer).Splice}[random.IntN(2)]
			n, err = write([][]byte{next[:head], next[head:]})
			written += n
		}
		if errors.Is(err, transport.ErrFull) {
			full = true
		} else {
			must(t, err)
		}
		must(t, far.Wait(ctx, false))
		n, err = far.Read([][]byte{got[read:]})
		must(t, err)
		read += n
	}
	if !full || !bytes.Equal(got, want) {
		t.Errorf("the link was full: %v; the bytes are the same: %v", full, bytes.Equal(got, want))
	}
	near.Shutdown()
	if _, err := near.(transport.Splicer).Splice([][]byte{want}); !errors.Is(err, syscall.EPIPE) {
		t.Errorf("a splice after the end gave %v", err)
	}
}

func TestShutdownEndsOneDirectionAfterItsData(t *testing.T) {
	ctx, near, far := connect(t)
	buf := [][]byte{make([]byte, 8)}
	if n, err := far.Read(buf); n != 0 || err != nil {
		t.Fatalf("an idle link read %d bytes and error %v", n, err)
	}
	for _, ends := range [][2]transport.Link{{near, far}, {far, near}} {
		_, err := ends[0].Write([][]byte{[]byte("bye")})
		must(t, err)
		ends[0].Shutdown()
		for _, want := range []error{nil, io.EOF} {
			must(t, ends[1].Wait(ctx, false))
			if n, err := ends[1].Read(buf); !errors.Is(err, want) || want == nil && n != 3 {
				t.Fatalf("read %d bytes and error %v, want error %v", n, err, want)
			}
		}
	}
	if _, err := near.Write(buf); !errors.Is(err, syscall.EPIPE) {
		t.Errorf("a write after the end gave %v", err)
	}
}

func TestWaitEndsWithItsContext(t *testing.T) {
	ctx, near, _ := connect(t)
	ctx, cancel := context.WithCancel(ctx)
	go cancel()
	if err := near.Wait(ctx, false); !errors.Is(err, context.Canceled) {
		t.Errorf("Wait gave %v", err)
	}
}

func TestErrorsNameCauseAndRemedy(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	dialer, accepted := listen(t, addrs[0])
	_, inUse := tcp.Listen(tcp.Config{Addr: addrs[0]}, accepted)
	_, foreign := tcp.Listen(tcp.Config{Addr: netip.MustParseAddr("203.0.113.77")}, accepted)
	_, refused := dialer.Dial(t.Context(), routeTo(addrs[1]), 0)
	for _, c := range []struct {
		got, want error
		text      string
	}{{inUse, syscall.EADDRINUSE, "rdsd"}, {foreign, syscall.EADDRNOTAVAIL, "ip address"}, {refused, syscall.ECONNREFUSED, "speaks RDS"}} {
		if !errors.Is(c.got, c.want) || !strings.Contains(c.got.Error(), c.text) {
			t.Errorf("got %v, want %v with %q", c.got, c.want, c.text)
		}
	}
}
