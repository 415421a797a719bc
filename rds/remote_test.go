package rds_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/call"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/stream"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func heapCopy(_ *testing.T, data []byte) []byte { return bytes.Clone(data) }

func noise(random *rand.Rand, size int) []byte {
	var seed [32]byte
	for i := range seed {
		seed[i] = byte(random.Uint32())
	}
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(seed).Read(data) // it cannot fail
	return data
}

// cut returns ranges that cover local, and that lie in another order in the regions,
// which each have the given size. Place has where each lies among all of those.
func cut(random *rand.Rand, local []byte, cookies []rds.Cookie, size, largest int) (ranges []rds.Range, place []int) {
	var lengths []int
	for at := 0; at < len(local); at += lengths[len(lengths)-1] {
		place = append(place, at)
		lengths = append(lengths, random.IntN(min(size-at%size, largest>>random.IntN(8))+1))
	}
	random.Shuffle(len(place), func(i, j int) {
		place[i], place[j] = place[j], place[i]
		lengths[i], lengths[j] = lengths[j], lengths[i]
	})
	for i, at := range place {
		ranges = append(ranges, rds.Range{Cookie: cookies[at/size], Offset: uint64(at % size), Local: local[:lengths[i]]})
		local = local[lengths[i]:]
	}
	return ranges, place
}

// moveBothWays writes scattered ranges to two regions and reads others back.
func moveBothWays(ctx context.Context, random *rand.Rand, s, owner *rds.Socket, local, remote []byte, largest int) error {
	size := len(remote) / 2
	for _, move := range []func(context.Context, rds.Addr, ...rds.Range) error{s.WriteRemote, s.ReadRemote} {
		copy(local, noise(random, len(local)))
		first, err1 := owner.Register(rds.Region{Data: remote[:size], Access: readWrite})
		second, err2 := owner.Register(rds.Region{Data: remote[size:], Access: readWrite, UseOnce: true})
		ranges, place := cut(random, local, []rds.Cookie{first, second}, size, largest)
		err := move(ctx, owner.Addr(), ranges...)
		if err := errors.Join(err1, err2, err, owner.Unregister(first), owner.Unregister(second)); err != nil {
			return err
		}
		for i, r := range ranges {
			if !bytes.Equal(r.Local, remote[place[i]:][:len(r.Local)]) {
				return &rds.RangeError{Index: i, Err: errors.New("the two sides differ")}
			}
		}
	}
	return nil
}

// moveThroughResets does so with each kind of memory on each side, while the link breaks
// again and again, and until that has cut a range off.
func moveThroughResets(t *testing.T, near, far *host, size int, pause time.Duration) {
	s, owner, random := near.socket(), far.socket(), testnet.Rand(t)
	send(t, owner, s.Addr(), nil)
	expect(t, s, owner.Addr(), nil)
	var pauses atomic.Int64 // since the present move began
	testnet.Every(t, pause, func(round int) {
		// A range that is cut off starts again, so on a slow host the gaps must grow until it fits in one.
		const steady = 16
		n := pauses.Add(1)
		if n > steady && n&(n-1) != 0 {
			return
		}
		h, peer := []*host{near, far}[round%2], []*rds.Socket{owner, s}[round%2]
		_ = h.node.Reset(peer.Addr().IP, 0) // the link may be down already
	})
	kinds := []func(*testing.T, []byte) []byte{memory, heapCopy}
	for i := 0; i < 4 || near.counter("send_rdma_replayed") == 0; i++ {
		local, remote := kinds[i%2](t, make([]byte, size)), kinds[i/2%2](t, make([]byte, size))
		pauses.Store(0)
		must(t, moveBothWays(patient(t), random, s, owner, local, remote, []int{32 << 10, size}[i%5/3]))
	}
}

func TestRangesAreExactThroughResets(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		moveThroughResets(t, h[0], h[1], 4<<20, 20*time.Millisecond)
	})
}

func TestGuestRangesAreExactThroughResets(t *testing.T) {
	rig, config := verbstest.Guest(t), rds.Config{Transport: rds.TransportRDMA, Port: 17100}
	for name, newHost := range map[string]func(*testing.T, netip.Addr, *rds.Config) *host{"embedded": embeddedHost, "attached": daemonHost} {
		t.Run(name, func(t *testing.T) {
			config.Port++ // or this process, having been attached, could start no node
			near, far := newHost(t, rig.A, new(config)), newHost(t, rig.B, new(config))
			s, owner, region := near.socket(), far.socket(), memory(t, make([]byte, 8192))
			cookie := register(t, owner, rds.Region{Data: region, Access: readWrite})
			must(t, owner.SendMsg(patient(t), &rds.Message{Addr: s.Addr(), Cookie: cookie})) // which opens the device to it
			expect(t, s, owner.Addr(), nil)
			must(t, s.WriteRemote(patient(t), owner.Addr(), rds.Range{Cookie: cookie, Local: region}))
			if byOwner := far.counter("recv_rdma_bytes"); byOwner > 0 {
				t.Errorf("%d bytes went past the device", byOwner)
			}
			testBadRange(t, s, owner, cookie, len(region), 100)
			moveThroughResets(t, near, far, 1<<20, 700*time.Millisecond)
		})
	}
}

func TestManyGoroutinesMoveRanges(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, s *rds.Socket) {
		var moving sync.WaitGroup
		seed, ctx := testnet.Seed(t), patient(t)
		for i := range 40 {
			local, remote := memory(t, make([]byte, 20_000)), make([]byte, 20_000)
			if i%2 == 0 {
				local, remote = remote, local
			}
			moving.Go(func() {
				if err := moveBothWays(ctx, rand.New(rand.NewPCG(seed, uint64(i))), s, owner, local, remote, 4096); err != nil {
					t.Error(err)
				}
			})
		}
		moving.Wait()
		wantError(t, owner.RecvMsg(ctx, &rds.Message{Flags: rds.DontWait}), syscall.EAGAIN)
	})
}

func testBadRange(t *testing.T, s, owner *rds.Socket, cookie rds.Cookie, size, count int) {
	t.Helper()
	local := make([]byte, count)
	for _, move := range []func(context.Context, rds.Addr, ...rds.Range) error{s.WriteRemote, s.ReadRemote} {
		for at, bad := range map[int]rds.Range{
			0:         {Cookie: cookie ^ 1<<10, Local: make([]byte, 1)},
			count / 2: {Cookie: cookie, Offset: uint64(size) - 1, Local: make([]byte, 2)},
			count - 1: {Cookie: cookie, Offset: math.MaxUint64, Local: make([]byte, 2)},
		} {
			ranges := make([]rds.Range, count)
			for i := range ranges {
				ranges[i] = rds.Range{Cookie: cookie, Offset: uint64(i), Local: local[i:][:min(i%7, 1)]}
			}
			ranges[at] = bad
			err := move(patient(t), owner.Addr(), ranges...)
			wantError(t, err, rds.ErrRemoteAccess)
			if failed, ok := errors.AsType[*rds.RangeError](err); !ok || failed.Index != at {
				t.Errorf("range %d is bad, but the error is %v", at, err)
			}
		}
	}
	tooFar := rds.Range{Cookie: cookie, Offset: uint64(size), Local: make([]byte, 1)}
	further := rds.Range{Cookie: cookie, Offset: uint64(size) + 1, Local: make([]byte, 1)}
	err := s.WriteRemote(patient(t), owner.Addr(), rds.Range{Cookie: cookie, Local: local}, tooFar, further)
	if failed, ok := errors.AsType[*rds.RangeError](err); !ok || failed.Index != 1 {
		t.Errorf("range 1 is the first that is bad, but the error is %v", err)
	}
	must(t, s.ReadRemote(patient(t), owner.Addr(), rds.Range{Cookie: cookie, Local: local}))
	must(t, s.Flush(patient(t)))
}

func TestBadRangeIsNamed(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, s *rds.Socket) {
		region := memory(t, make([]byte, 5<<20))
		cookie := register(t, owner, rds.Region{Data: region, Access: readWrite})
		testBadRange(t, s, owner, cookie, len(region), 6000)
		testBadRange(t, s, owner, register(t, owner, rds.Region{Data: make([]byte, 100), Access: readWrite}), 100, 50)

		tooLong := rds.Range{Cookie: cookie, Offset: 1, Local: bytes.Repeat([]byte{1}, len(region))}
		err := s.WriteRemote(patient(t), owner.Addr(), rds.Range{}, tooLong)
		if failed, ok := errors.AsType[*rds.RangeError](err); !ok || failed.Index != 1 {
			t.Errorf("got %v for a long range", err)
		}
		must(t, owner.Unregister(cookie))
		if slices.Max(region) != 0 {
			t.Error("a range that was refused has been written in part")
		}
	})
}

func TestLimitOfRanges(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	s, owner := embeddedHost(t, ips[0], nil).socket(), embeddedHost(t, ips[1], nil).socket()
	ranges, region, local := make([]rds.Range, rds.MaxRanges+1), pattern(rds.MaxRanges/64, 1), make([]byte, rds.MaxRanges/64)
	cookie := register(t, owner, rds.Region{Data: region, Access: rds.RemoteRead})
	for i := range local {
		ranges[len(ranges)-len(local)+i] = rds.Range{Cookie: cookie, Offset: uint64(i), Local: local[i : i+1]}
	}
	wantError(t, s.ReadRemote(patient(t), owner.Addr(), ranges...), syscall.EMSGSIZE)
	must(t, s.ReadRemote(patient(t), owner.Addr(), ranges[1:]...))
	must(t, s.ReadRemote(patient(t), owner.Addr()))
	if !bytes.Equal(local, region) {
		t.Error("wrong bytes")
	}
}

func TestRangesTakeEveryPath(t *testing.T) {
	t.Parallel()
	const paths = 4
	ips := testnet.Addrs(t, 2)
	near := embeddedHost(t, ips[0], &rds.Config{Paths: paths})
	s, owner, local := near.socket(), embeddedHost(t, ips[1], nil).socket(), make([]byte, 16<<20)
	cookie := register(t, owner, rds.Region{Data: make([]byte, len(local)), Access: rds.RemoteWrite})
	send(t, s, owner.Addr(), nil)
	must(t, s.Flush(patient(t)))
	testnet.WaitFor(t, "each path to carry a part of one range", func() bool {
		must(t, s.WriteRemote(patient(t), owner.Addr(), rds.Range{Cookie: cookie, Local: local}))
		busy := slices.DeleteFunc(near.node.State(rds.StateQuery{}).Connections, func(c rds.ConnectionState) bool { return c.Link.Written < 4<<20 })
		return len(busy) == paths
	})
}

func TestRangesPassACongestedPort(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, s *rds.Socket) {
		must(t, owner.SetReadBuffer(4096))
		congest(t, s, owner.Addr(), 1024)
		must(t, moveBothWays(patient(t), testnet.Rand(t), s, owner, make([]byte, 1<<16), make([]byte, 1<<16), 4096))
	})
}

func TestRangesBesideCalls(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		s, owner := pair(start)
		ctx, random, request := patient(t), testnet.Rand(t), pattern(2<<20, 1)
		echo := func(_ context.Context, _ string, request []byte) ([]byte, error) { return request, nil }
		client, server := call.New(s, call.Config{}), call.New(owner, call.Config{Handler: echo})
		defer server.Close()
		defer client.Close()
		var calling sync.WaitGroup
		defer calling.Wait()
		for range 5 {
			calling.Go(func() {
				if reply, err := client.Call(ctx, owner.Addr(), "echo", request); err != nil || !bytes.Equal(reply, request) {
					t.Errorf("a call brought %d bytes and %v", len(reply), err)
				}
			})
			must(t, moveBothWays(ctx, random, s, owner, make([]byte, 1<<18), make([]byte, 1<<18), 32<<10))
			wantError(t, s.WriteRemote(ctx, owner.Addr(), rds.Range{Cookie: 1, Local: request}), rds.ErrRemoteAccess)
		}
	})
}

func TestRangesBesideAStream(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		s, owner := pair(start)
		ctx, random, sent := patient(t), testnet.Rand(t), pattern(1<<20, 1)
		client, server := stream.New(s, stream.Config{}), stream.New(owner, stream.Config{})
		defer server.Close()
		defer client.Close()
		listener, err := server.Listen()
		must(t, err)
		near, err := client.Dial(ctx, owner.Addr().String())
		must(t, err)
		far, err := listener.Accept()
		must(t, err)
		for range 3 {
			written, got := make(chan error, 1), make([]byte, len(sent))
			go func() { _, err := near.Write(sent); written <- err }()
			must(t, moveBothWays(ctx, random, s, owner, make([]byte, 1<<18), make([]byte, 1<<18), 32<<10))
			wantError(t, s.WriteRemote(ctx, owner.Addr(), rds.Range{Cookie: 1, Local: sent}), rds.ErrRemoteAccess)
			_, err := io.ReadFull(far, got)
			must(t, errors.Join(err, <-written))
			if !bytes.Equal(got, sent) {
				t.Fatal("the stream has brought the wrong bytes")
			}
		}
	})
}

// mute returns an address that takes links and never answers.
func mute(t *testing.T) rds.Addr {
	addr := nowhere(t)
	listener, err := net.Listen("tcp", netip.AddrPortFrom(addr.IP, rds.DefaultPort).String())
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return addr
}

func TestRangesEndAlone(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h, owner, failed := start(1)[0], mute(t), make(chan error)
		s := h.socket()
		begin := func(ctx context.Context) []byte {
			local, err := rds.Alloc(4096)
			must(t, err)
			before := h.counter("send_rdma")
			go func() { failed <- s.ReadRemote(ctx, owner, rds.Range{Cookie: 1, Local: local}) }()
			testnet.WaitFor(t, "the node to take it", func() bool { return h.counter("send_rdma") > before })
			return local
		}
		ctx, cancel := context.WithCancel(patient(t))
		canceled, closed := begin(ctx), begin(patient(t))
		wantError(t, rds.Free(canceled), syscall.EBUSY)
		must(t, errors.Join(s.CancelSentTo(owner), s.Flush(patient(t))))

		must(t, s.SendMsg(patient(t), &rds.Message{Addr: owner, Flags: rds.Notify}))
		cancel()
		wantError(t, <-failed, context.Canceled)
		must(t, rds.Free(canceled))
		_, err := s.RecvNotification(patient(t), rds.DontWait)
		wantError(t, err, syscall.EAGAIN)
		must(t, s.CancelSentTo(owner))
		_, err = s.RecvNotification(patient(t), 0)
		must(t, err)

		must(t, s.Close())
		wantError(t, <-failed, net.ErrClosed)
		must(t, rds.Free(closed))
		wantError(t, s.ReadRemote(patient(t), owner), net.ErrClosed)
	})
}

func TestRangesEndWithTheirOwner(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h, failed := append(start(1), embeddedHost(t, testnet.Addr(t), nil)), make(chan error)
		s, owner, local := h[0].socket(), h[1].socket(), make([]byte, 1<<20)
		whole := rds.Range{Cookie: register(t, owner, rds.Region{Data: memory(t, local), Access: readWrite}), Local: local}
		go func() { failed <- s.WriteRemote(patient(t), owner.Addr(), slices.Repeat([]rds.Range{whole}, 1<<20)...) }()
		testnet.WaitFor(t, "bytes to move", func() bool { return h[1].counter("recv_rdma_bytes") > 0 })
		_ = h[1].node.Close()                                      // it has sent nothing
		if err := <-failed; !errors.Is(err, rds.ErrRemoteAccess) { // its regions end before its links
			wantError(t, err, syscall.EHOSTUNREACH)
		}
		for range 2 {
			wantError(t, s.ReadRemote(patient(t), owner.Addr(), whole), syscall.EHOSTUNREACH)
		}

		next := embeddedHost(t, owner.Addr().IP, nil).socket()
		must(t, moveBothWays(patient(t), testnet.Rand(t), s, next, local, make([]byte, len(local)), 4096))
	})
}

func TestRangesEndWithASilentOwner(t *testing.T) {
	t.Parallel()
	s, owner := embeddedHost(t, testnet.Addr(t), &rds.Config{PeerTimeout: time.Second}).socket(), mute(t)
	for range 2 { // before it is known to be down, and after
		wantError(t, s.ReadRemote(patient(t), owner, rds.Range{Cookie: 1, Local: make([]byte, 1)}), syscall.EHOSTUNREACH)
	}
}
