package rds_test

import (
	"bytes"
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func alloc(t *testing.T, size int) []byte {
	buf, err := rds.Alloc(size)
	must(t, err)
	return buf
}

func TestFreeEndsTheRegionsInABuffer(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, h *host, owner, initiator *rds.Socket) {
		buf := alloc(t, 8192)
		cookies := []rds.Cookie{
			register(t, owner, rds.Region{Data: buf[:10], Access: readWrite}),
			register(t, owner, rds.Region{Data: buf[5000:], Access: readWrite, UseOnce: true}),
		}
		must(t, rds.Free(buf))
		for _, cookie := range cookies {
			err := operate(t, initiator, owner.Addr(), rds.RDMA{Op: rds.RemoteWrite, Cookie: cookie, Local: [][]byte{{1}}})
			if !errors.Is(err, rds.ErrRemoteAccess) || h.regions() != 0 {
				t.Errorf("a write after Free gave %v, with %d regions alive", err, h.regions())
			}
		}
	})
}

func TestFreeFailsWhileAnOperationHasTheBuffer(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		dead, unbound := nowhere(t), rds.Addr{IP: b.Addr().IP, Port: 9}
		send(t, a, unbound, nil)
		for _, flags := range []rds.Flags{rds.Notify, 0} {
			buf := alloc(t, 100)
			op := rds.RDMA{Op: rds.RemoteRead, Cookie: 1, Local: [][]byte{make([]byte, 1), buf[50:]}}
			must(t, a.SendMsg(patient(t), &rds.Message{Addr: dead, RDMA: &op, Flags: flags, Token: 7}))
			wantError(t, rds.Free(buf), syscall.EBUSY)
			must(t, a.CancelSentTo(dead))
			if flags != 0 {
				if n, err := a.RecvNotification(patient(t), 0); err != nil || n.Token != 7 || !errors.Is(n.Err, rds.ErrCanceled) {
					t.Fatalf("got %+v, %v", n, err)
				}
			}
			// With no notification and no Flush, Free finds out by itself.
			testnet.WaitFor(t, "Free to succeed", func() bool { return rds.Free(buf) == nil })
		}
		err := a.Flush(patient(t))
		wantError(t, err, rds.ErrRefused)
		wantError(t, err, rds.ErrCanceled)
	})
}

func TestHeapRegionFollowsSendsAndReceives(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		for _, once := range []bool{false, true} {
			region, local := make([]byte, 10_001)[1:], make([]byte, 5000)
			op := rds.RDMA{Cookie: register(t, owner, rds.Region{Data: region, Access: readWrite, UseOnce: once}), Local: [][]byte{local}, Silent: true}
			for round := range 3 {
				copy(region, pattern(len(region), round))
				send(t, owner, initiator.Addr(), nil)
				expect(t, initiator, owner.Addr(), nil)
				op.Op, op.Offset = rds.RemoteRead, 0
				if must(t, operate(t, initiator, owner.Addr(), op)); !bytes.Equal(local, pattern(len(local), round)) {
					t.Fatal("a read missed what the owner wrote before it sent")
				}

				op.Op, op.Offset = rds.RemoteWrite, uint64(len(local))
				must(t, operate(t, initiator, owner.Addr(), op))
				region[0]++ // which no copy may undo
				if round < 2 {
					send(t, initiator, owner.Addr(), nil)
					expect(t, owner, initiator.Addr(), nil)
				} else {
					must(t, owner.Unregister(op.Cookie))
				}
				if region[0]--; !bytes.Equal(region, bytes.Repeat(local, 2)) {
					t.Fatalf("round %d: the owner does not see the write, or has lost its own", round)
				}
			}
		}
	})
}

func TestManyOperationsWithoutNotifications(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		const count = 300
		cookie := register(t, owner, rds.Region{Data: memory(t, pattern(count, 1)), Access: rds.RemoteRead})
		for _, local := range [][]byte{make([]byte, count), memory(t, make([]byte, count))} {
			batch := make([]rds.Message, count+1)
			for i := range batch {
				op := rds.RDMA{Op: rds.RemoteRead, Cookie: cookie, Offset: uint64(i), Local: [][]byte{local[i%count:][:1]}, Silent: true}
				batch[i] = rds.Message{Addr: owner.Addr(), RDMA: &op}
			}
			_, err := initiator.SendBatch(patient(t), batch)
			must(t, err)
			wantFailure(t, initiator.Flush(patient(t)), rds.DeliveryError{Addr: owner.Addr(), Count: 1, Err: rds.ErrRemoteAccess})
			if !bytes.Equal(local, pattern(count, 1)) {
				t.Error("the reads were not in place after Flush")
			}
			_, err = initiator.RecvNotification(patient(t), rds.DontWait)
			wantError(t, err, syscall.EAGAIN)
		}
	})
}

func TestFlushThatTimesOutReportsFailures(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		send(t, a, nowhere(t), nil)
		send(t, a, rds.Addr{IP: b.Addr().IP, Port: 9}, nil)
		testnet.WaitFor(t, "the refusal to be reported", func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
			defer cancel()
			err := a.Flush(ctx)
			wantError(t, err, context.DeadlineExceeded)
			return errors.Is(err, rds.ErrRefused)
		})
	})
}
