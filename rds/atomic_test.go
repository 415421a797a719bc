package rds_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func word(memory []byte, offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&memory[offset]))
}

func TestAtomicsAreAtomicWithTheOwners(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		const callers, each, ownersStep = 4, 25, 1 << 32
		region, ctx := memory(t, make([]byte, 16)), patient(t)
		cookie := register(t, owner, rds.Region{Data: region, Access: rds.RemoteAtomic})
		seen := make([]uint32, callers*each)
		var adding sync.WaitGroup
		for caller := range callers {
			adding.Go(func() {
				for i := range each {
					old, err := initiator.FetchAdd(ctx, owner.Addr(), cookie, 8, 1)
					if seen[caller*each+i] = uint32(old); err != nil {
						t.Error(err)
					}
					word(region, 8).Add(ownersStep)
				}
			})
		}
		adding.Wait()
		const sum = callers * each * (ownersStep + 1)
		if slices.Sort(seen); len(slices.Compact(seen)) != callers*each || word(region, 8).Load() != sum {
			t.Errorf("the word holds %#x, and the callers saw %v", word(region, 8).Load(), seen)
		}
		for _, step := range []struct{ compare, swap, old uint64 }{{1, 2, sum}, {sum, 0, sum}, {0, 7, 0}, {0, 8, 7}} {
			if old, err := initiator.CompareSwap(ctx, owner.Addr(), cookie, 8, step.compare, step.swap); old != step.old || err != nil {
				t.Errorf("CompareSwap %+v = %d, %v", step, old, err)
			}
		}
	})
}

func TestAdditionsToAHeapRegionAddUp(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		region := make([]byte, 64)
		cookie := register(t, owner, rds.Region{Data: region, Access: rds.RemoteAtomic})
		word(region, 0).Add(200)
		_, err := initiator.FetchAdd(patient(t), owner.Addr(), cookie, 0, 100)
		if must(t, errors.Join(err, owner.Unregister(cookie))); word(region, 0).Load() != 300 {
			t.Errorf("the word holds %d", word(region, 0).Load())
		}
	})
}

func TestBadAtomicFailsAlone(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		region, ctx := memory(t, make([]byte, 16)), patient(t)
		good := register(t, owner, rds.Region{Data: region[:8], Access: rds.RemoteAtomic})
		for _, bad := range []struct {
			cookie rds.Cookie
			offset uint64
			want   error
		}{
			{good, 4, syscall.EINVAL}, {good, 8, rds.ErrRemoteAccess},
			{register(t, owner, rds.Region{Data: region, Access: readWrite}), 0, rds.ErrRemoteAccess},
		} {
			_, err := initiator.FetchAdd(ctx, owner.Addr(), bad.cookie, bad.offset, 1)
			wantError(t, err, bad.want)
		}
		_, err := owner.Register(rds.Region{Data: make([]byte, 64)[1:], Access: rds.RemoteAtomic})
		wantError(t, err, syscall.EINVAL)
		if must(t, initiator.Flush(ctx)); slices.Max(region) != 0 {
			t.Errorf("the region holds %v", region)
		}
	})
}

func TestAtomicThatTimesOutIsWithdrawn(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		s := start(1)[0].socket()
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		_, err := s.FetchAdd(ctx, nowhere(t), 1, 0, 1)
		wantError(t, err, context.DeadlineExceeded)
		must(t, errors.Join(s.Flush(patient(t)), s.Close()))
	})
}

func TestAtomicIsNotRepeatedOnTheNextRdsd(t *testing.T) {
	t.Parallel()
	daemon, dead, failed := lastingHost(t, testnet.Addr(t), &rds.Config{}), nowhere(t), make(chan error)
	s := daemon.socket()
	must(t, s.SetLinger(0))
	go func() { _, err := s.FetchAdd(patient(t), dead, 1, 0, 1); failed <- err }()
	testnet.WaitFor(t, "the node to take it", func() bool { return daemon.node.State(rds.StateQuery{}).Sockets[0].Unacknowledged > 0 })
	_ = daemon.node.Close() // it has the same to report
	wantError(t, <-failed, rds.ErrNodeRestarted)
}
