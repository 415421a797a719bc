package rds_test

import (
	"bytes"
	"errors"
	"net"
	"syscall"
	"testing"

	"github.com/gords/gords/rds"
)

const readWrite = rds.RemoteRead | rds.RemoteWrite

// memory returns a copy of data in the allocator's memory.
func memory(t *testing.T, data []byte) []byte {
	buf, err := rds.Alloc(len(data))
	must(t, err)
	t.Cleanup(func() { must(t, rds.Free(buf)) })
	copy(buf, data)
	return buf
}

func register(t *testing.T, s *rds.Socket, r rds.Region) rds.Cookie {
	t.Helper()
	cookie, err := s.Register(r)
	must(t, err)
	return cookie
}

// operate carries out one operation and returns its result.
func operate(t *testing.T, s *rds.Socket, owner rds.Addr, op rds.RDMA) error {
	t.Helper()
	must(t, s.SendMsg(patient(t), &rds.Message{Addr: owner, RDMA: &op, Flags: rds.Notify, Token: 42}))
	n, err := s.RecvNotification(patient(t), 0)
	if must(t, err); n.Kind != rds.Completed || n.Token != 42 || n.Addr != owner {
		t.Fatalf("got notification %+v", n)
	}
	return n.Err
}

// rdmaSuite runs a test with the initiator on another node than the owner, and on the same.
func rdmaSuite(t *testing.T, test func(t *testing.T, ownerHost *host, owner, initiator *rds.Socket)) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		for i, name := range []string{"local", "remote"} {
			t.Run(name, func(t *testing.T) {
				owner := h[0].socket()
				defer owner.Close()
				test(t, h[0], owner, h[i].socket())
			})
		}
	})
}

func TestReadAndWriteOnUseOnceKeys(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, h *host, client, server *rds.Socket) {
		onHeap := func(_ *testing.T, data []byte) []byte { return data }
		for i, size := range []int{2, 2, 8192, 8192, 100_001, 100_001, rds.MaxDatagram, rds.MaxDatagram} {
			memory := []func(*testing.T, []byte) []byte{memory, onHeap}[i%2]
			for _, op := range []rds.RDMA{{Op: rds.RemoteWrite}, {Op: rds.RemoteRead}, {Op: rds.RemoteRead, NoFence: true}} {
				region, local := memory(t, pattern(size, 1)), memory(t, pattern(size, 2))
				request := rds.Message{Addr: server.Addr(), Map: &rds.Region{Data: region, Access: op.Op, UseOnce: true}}
				must(t, client.SendMsg(patient(t), &request))
				op.Cookie, op.Local = expect(t, server, client.Addr(), nil).Cookie, [][]byte{local[:1], nil, local[1:]}
				if op.Cookie != request.Cookie {
					t.Fatalf("cookie %#x arrived as %#x", request.Cookie, op.Cookie)
				}

				must(t, server.SendMsg(patient(t), &rds.Message{Addr: client.Addr(), Data: []byte("done"), RDMA: &op}))
				expect(t, client, server.Addr(), []byte("done"))
				if op.Op == rds.RemoteWrite && !bytes.Equal(region, pattern(size, 2)) {
					t.Fatalf("a write of %d bytes was not in place when its datagram came", size)
				}
				clear(region) // it is the owner's again
				must(t, server.Flush(patient(t)))
				if op.Op == rds.RemoteRead && !bytes.Equal(local, pattern(size, 1)) {
					t.Fatalf("a read of %d bytes (no fence: %v) got wrong data", size, op.NoFence)
				}

				if err := operate(t, server, client.Addr(), op); !errors.Is(err, rds.ErrRemoteAccess) {
					t.Fatalf("a spent key gave %v", err)
				}
				wantError(t, client.Unregister(op.Cookie), syscall.EINVAL)
			}
		}
		if n := h.regions(); n != 0 {
			t.Errorf("%d regions are alive", n)
		}
	})
}

func TestSilentOperationsSpendNothing(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		region := memory(t, []byte("........"))
		cookie := register(t, owner, rds.Region{Data: region, Access: readWrite, UseOnce: true})
		local := memory(t, []byte("abc"))
		must(t, operate(t, initiator, owner.Addr(), rds.RDMA{Op: rds.RemoteWrite, Cookie: cookie, Offset: 5, Local: [][]byte{local}, Silent: true}))
		must(t, operate(t, initiator, owner.Addr(), rds.RDMA{Op: rds.RemoteRead, Cookie: cookie, Offset: 4, Local: [][]byte{local}, Silent: true}))
		must(t, owner.Unregister(cookie))
		if string(region) != ".....abc" || string(local) != ".ab" {
			t.Errorf("region is %q and local memory %q", region, local)
		}
		wantError(t, owner.RecvMsg(patient(t), &rds.Message{Flags: rds.DontWait}), syscall.EAGAIN)
	})
}

func TestBadOperationFailsAlone(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, h *host, owner, initiator *rds.Socket) {
		region, local := memory(t, pattern(100, 1)), memory(t, pattern(10, 2))
		both := register(t, owner, rds.Region{Data: region, Access: readWrite})
		freed := register(t, owner, rds.Region{Data: region, Access: readWrite})
		must(t, owner.Unregister(freed))
		foreign := register(t, h.socket(), rds.Region{Data: region, Access: readWrite})

		for _, kind := range []rds.Access{rds.RemoteRead, rds.RemoteWrite} {
			for name, op := range map[string]rds.RDMA{
				"unknown":      {Cookie: both ^ 1},
				"freed":        {Cookie: freed},
				"foreign":      {Cookie: foreign},
				"past the end": {Cookie: both, Offset: 91},
				"far away":     {Cookie: both, Offset: 1<<64 - 5},
				"wrapping":     {Cookie: both, Offset: 1 << 24},
				"no right":     {Cookie: register(t, owner, rds.Region{Data: region, Access: readWrite &^ kind})},
				"unfenced":     {Cookie: freed, NoFence: true},
				"silent":       {Cookie: freed, Silent: true},
			} {
				op.Op, op.Local = kind, [][]byte{local}
				if err := operate(t, initiator, owner.Addr(), op); !errors.Is(err, rds.ErrRemoteAccess) {
					t.Fatalf("%s key, operation %d: got %v", name, kind, err)
				}
				send(t, initiator, owner.Addr(), []byte(name))
				expect(t, owner, initiator.Addr(), []byte(name))
			}
		}
		if !bytes.Equal(region, pattern(100, 1)) || !bytes.Equal(local, pattern(10, 2)) {
			t.Error("a refused operation touched memory")
		}
	})
}

func TestManyOperationsEachCompleteOnce(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		cookie := register(t, owner, rds.Region{Data: memory(t, pattern(4096, 1)), Access: readWrite})
		for _, count := range []int{1, 15, 17, 100} {
			for i := range count {
				op := rds.RDMA{Op: rds.RemoteRead, Cookie: cookie, Local: [][]byte{memory(t, make([]byte, 4096))}, Silent: true}
				must(t, initiator.SendMsg(patient(t), &rds.Message{Addr: owner.Addr(), RDMA: &op, Flags: rds.Notify, Token: uint64(i)}))
			}
			seen := map[uint64]bool{}
			for range count {
				n, err := initiator.RecvNotification(patient(t), 0)
				if must(t, errors.Join(err, n.Err)); seen[n.Token] {
					t.Fatalf("operation %d completed twice", n.Token)
				}
				seen[n.Token] = true
			}
		}
	})
}

func TestRegionCallsHaveDefinedErrors(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(1)[0]
		s, buf := h.socket(), memory(t, make([]byte, 8))
		for _, bad := range []rds.Region{{Access: readWrite}, {Data: buf}} {
			_, err := s.Register(bad)
			wantError(t, err, syscall.EINVAL)
		}
		for _, bad := range []rds.Message{
			{RDMA: &rds.RDMA{Op: readWrite, Local: [][]byte{buf}}},
			{RDMA: &rds.RDMA{Op: rds.RemoteRead}},
			{RDMA: &rds.RDMA{Op: rds.RemoteRead, Local: [][]byte{buf}, Silent: true}, Data: buf},
			{RDMA: &rds.RDMA{Op: rds.RemoteRead, Local: [][]byte{buf}}, Map: &rds.Region{Data: buf, Access: readWrite}},
		} {
			bad.Addr = s.Addr()
			wantError(t, s.SendMsg(patient(t), &bad), syscall.EINVAL)
		}
		if n := h.regions(); n != 0 {
			t.Errorf("a failed send left %d regions", n)
		}

		cookie := register(t, s, rds.Region{Data: buf, Access: readWrite})
		must(t, s.FlushRegions())
		must(t, s.Close())
		if n := h.regions(); n != 0 {
			t.Errorf("Close left %d regions", n)
		}
		_, err := s.Register(rds.Region{Data: buf, Access: readWrite})
		wantError(t, err, net.ErrClosed)
		wantError(t, s.Unregister(cookie), net.ErrClosed)
		wantError(t, s.FlushRegions(), net.ErrClosed)
	})
}
