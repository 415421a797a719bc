//go:build linux && !gords_portable

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

// heapSize is enough for a write to go in pieces.
const heapSize = 3<<20 + 8

// keepHeap sends the cookie of a heap region to an address, and answers each datagram
// with the checksum of all but the region's first word.
func keepHeap(args []string) error {
	s, err := rds.Listen(args[0])
	if err != nil {
		return err
	}
	to, err := rds.ResolveAddr(args[1])
	ctx, heap := context.Background(), make([]byte, heapSize)
	if err == nil {
		err = s.SendMsg(ctx, &rds.Message{Addr: to, Map: &rds.Region{Data: heap, Access: rds.RemoteRead | rds.RemoteWrite | rds.RemoteAtomic}})
	}
	for m := new(rds.Message); err == nil; {
		if err = s.RecvMsg(ctx, m); err == nil {
			err = s.SendMsg(ctx, &rds.Message{Addr: m.Addr, Data: binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(heap[8:]))})
		}
	}
	return err
}

// heapSuite runs a test whose peers are on another node, and one where they share the owner's.
func heapSuite(t *testing.T, test func(t *testing.T, program *process, owner rds.Addr, cookie rds.Cookie, peer func() *rds.Socket)) {
	for i, name := range []string{"same node", "other node"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ips := testnet.Addrs(t, 2)
			startDaemon(t, ips[0], "--spin=-1s")
			first := listen(t, ips[i], 0)
			program := spawn(t, "keep-heap", nil, rds.Addr{IP: ips[0]}.String(), first.Addr().String())
			var m rds.Message
			check(t, first.RecvMsg(patient(t), &m))
			test(t, program, m.Addr, m.Cookie, func() *rds.Socket { return listen(t, ips[i], 0) })
		})
	}
}

func start(t *testing.T, s *rds.Socket, to rds.Addr, op rds.RDMA) {
	t.Helper()
	check(t, s.SendMsg(patient(t), &rds.Message{Addr: to, RDMA: &op, Flags: rds.Notify}))
}

func finish(t *testing.T, s *rds.Socket) {
	t.Helper()
	n, err := s.RecvNotification(patient(t), 0)
	check(t, errors.Join(err, n.Err))
}

func wantChecksum(t *testing.T, s *rds.Socket, data []byte) {
	t.Helper()
	m := rds.Message{Data: make([]byte, 4)}
	check(t, s.RecvMsg(patient(t), &m))
	if binary.BigEndian.Uint32(m.Data) != crc32.ChecksumIEEE(data) {
		t.Error("the datagram of a write came before its data")
	}
}

func TestStoppedProgramDelaysOnlyOperationsOnItsRegions(t *testing.T) {
	heapSuite(t, func(t *testing.T, program *process, owner rds.Addr, cookie rds.Cookie, peer func() *rds.Socket) {
		program.freeze(t)
		data, back := bytes.Repeat([]byte("written"), heapSize)[:heapSize-8], make([]byte, heapSize-8)
		writer, readers := peer(), make([]*rds.Socket, 20) // more than a link has reads
		start(t, writer, owner, rds.RDMA{Op: rds.RemoteWrite, Cookie: cookie, Offset: 8, Local: [][]byte{data}})
		start(t, writer, owner, rds.RDMA{Op: rds.RemoteRead, Cookie: cookie, Offset: 8, Local: [][]byte{back}, Silent: true})
		for i := range readers {
			readers[i] = peer()
			start(t, readers[i], owner, rds.RDMA{Op: rds.RemoteRead, Cookie: cookie, Local: [][]byte{{0}}, Silent: true})
		}

		neighbour, own := listen(t, owner.IP, 0), []byte{0}
		other, err := neighbour.Register(rds.Region{Data: own, Access: rds.RemoteRead})
		check(t, err)
		for range 20 {
			got := []byte{0}
			own[0]++
			start(t, readers[0], neighbour.Addr(), rds.RDMA{Op: rds.RemoteRead, Cookie: other, Local: [][]byte{got}})
			finish(t, readers[0])
			check(t, neighbour.RecvMsg(patient(t), &rds.Message{}))
			if got[0] != own[0] {
				t.Fatalf("read %d of a region that holds %d", got[0], own[0])
			}
		}
		if _, err := writer.RecvNotification(patient(t), rds.DontWait); !errors.Is(err, syscall.EAGAIN) {
			t.Fatalf("a write to a stopped program has ended: %v", err)
		}

		program.signal(t, syscall.SIGCONT)
		for _, s := range append(readers, writer, writer) {
			finish(t, s)
		}
		if wantChecksum(t, writer, data); !bytes.Equal(back, data) {
			t.Error("a read has overtaken the write before it")
		}
	})
}

func TestOperationsAreExactThroughStopsOfTheProgram(t *testing.T) {
	heapSuite(t, func(t *testing.T, program *process, owner rds.Addr, cookie rds.Cookie, peer func() *rds.Socket) {
		adder, writer := peer(), peer()
		var stop atomic.Bool
		var added atomic.Uint64
		var running sync.WaitGroup
		defer running.Wait()
		defer stop.Store(true)
		running.Go(func() {
			for ; !stop.Load(); added.Add(1) {
				if old, err := adder.FetchAdd(patient(t), owner, cookie, 0, 1); err != nil || old != added.Load() {
					t.Errorf("addition %d found %d, %v", added.Load(), old, err)
					return
				}
			}
		})
		for round := range 6 {
			data, before := bytes.Repeat([]byte{byte(round)}, heapSize-8), added.Load()
			start(t, writer, owner, rds.RDMA{Op: rds.RemoteWrite, Cookie: cookie, Offset: 8, Local: [][]byte{data}})
			program.freeze(t)
			time.Sleep(50 * time.Millisecond) // longer than the node waits
			program.signal(t, syscall.SIGCONT)
			finish(t, writer)
			wantChecksum(t, writer, data)
			testnet.WaitFor(t, "more additions", func() bool { return added.Load() > before+20 || t.Failed() })
		}
	})
}

func TestOperationOnAStoppedProgramFailsWhenThatDies(t *testing.T) {
	heapSuite(t, func(t *testing.T, program *process, owner rds.Addr, cookie rds.Cookie, peer func() *rds.Socket) {
		program.freeze(t)
		s := peer()
		start(t, s, owner, rds.RDMA{Op: rds.RemoteWrite, Cookie: cookie, Local: [][]byte{{1}}, Silent: true})
		time.Sleep(50 * time.Millisecond) // so that it is postponed first
		program.kill()
		if n, err := s.RecvNotification(patient(t), 0); err != nil || !errors.Is(n.Err, rds.ErrRemoteAccess) {
			t.Errorf("got %+v, %v", n, err)
		}
	})
}

// Until the peer has been heard it may be a kernel, which needs a key of the device.
func TestHeapRegionsOnADevice(t *testing.T) {
	rig := verbstest.Real(t)
	config := rds.Config{Transport: rds.TransportRDMA, Port: 17100}
	spawn(t, "rdsd", nil, "--transport", "rdma", "--node-port", fmt.Sprint(config.Port), rig.A.String())
	testnet.WaitFor(t, "rdsd to start", func() bool { _, err := control.Find(netip.AddrPortFrom(rig.A, config.Port)); return err == nil })
	x := loanTest{config: config}
	owner, peer := x.listen(t, rig.A), x.listen(t, rig.B)
	testnet.WaitFor(t, "the device to hold keys", func() bool { return owner.NeedsDeviceKey(peer.Addr()) })
	for i, useOnce := range []bool{true, true, false} {
		heap, back, m := []byte("......"), make([]byte, 6), rds.Message{}
		check(t, owner.SendMsg(patient(t), &rds.Message{
			Addr: peer.Addr(), Map: &rds.Region{Data: heap, Access: rds.RemoteRead | rds.RemoteWrite, UseOnce: useOnce},
		}))
		check(t, peer.RecvMsg(patient(t), &m))
		start(t, peer, m.Addr, rds.RDMA{Op: rds.RemoteRead, Cookie: m.Cookie, Local: [][]byte{back}, Silent: true})
		start(t, peer, m.Addr, rds.RDMA{Op: rds.RemoteWrite, Cookie: m.Cookie, Offset: 1, Local: [][]byte{[]byte("data")}})
		finish(t, peer)
		finish(t, peer)
		check(t, owner.RecvMsg(patient(t), &rds.Message{}))
		if onDevice := m.Cookie.Domain() != 0; string(back) != "......" || string(heap) != ".data." || onDevice != (i == 0) {
			t.Errorf("region %d was read as %q, holds %q, and has the cookie %#x", i, back, heap, m.Cookie)
		}
	}
}
