package rds_test

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"unsafe"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// called is a [rds.Memory] whose last byte cannot be reached.
type called struct {
	sync.Mutex
	data     []byte
	released atomic.Int32
}

func (c *called) ReadAt(buf []byte, offset int64) (int, error) {
	c.Lock()
	defer c.Unlock()
	return bytes.NewReader(c.data).ReadAt(buf, offset)
}

func (c *called) WriteAt(buf []byte, offset int64) (int, error) {
	c.Lock()
	defer c.Unlock()
	if int(offset)+len(buf) > len(c.data) {
		return 0, io.ErrShortWrite
	}
	return copy(c.data[offset:], buf), nil
}

func (c *called) Release() { c.released.Add(1) }

func TestMemoryThatIsReachedByCalls(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		refused := func(err error) {
			if t.Helper(); !errors.Is(err, rds.ErrRemoteAccess) {
				t.Fatalf("got %v, want a refusal", err)
			}
		}
		for _, ending := range []string{"spent", "unregistered", "closed"} {
			m, back := &called{data: []byte("abcd")}, make([]byte, 4)
			cookie, err := owner.RegisterMemory(m, 5, readWrite, true)
			must(t, err)
			do := func(op rds.Access, offset uint64, local []byte, silent bool) error {
				return operate(t, initiator, owner.Addr(), rds.RDMA{Op: op, Cookie: cookie, Offset: offset, Local: [][]byte{local}, Silent: silent})
			}
			must(t, do(rds.RemoteWrite, 1, []byte("XY"), true))
			must(t, do(rds.RemoteRead, 0, back, true))
			refused(do(rds.RemoteWrite, 4, []byte("Z"), false))
			if string(back) != "aXYd" || m.released.Load() != 0 {
				t.Fatalf("read %q, and the memory was released %d times", back, m.released.Load())
			}
			switch ending {
			case "spent":
				must(t, do(rds.RemoteRead, 0, back, false))
				expect(t, owner, initiator.Addr(), nil)
			case "unregistered":
				must(t, owner.Unregister(cookie))
			default:
				must(t, owner.Close())
			}
			if m.released.Load() != 1 {
				t.Errorf("%s: the memory was released %d times", ending, m.released.Load())
			}
			refused(do(rds.RemoteRead, 0, back, true))
		}
	})
}

func TestAtomicsOnMemoryThatIsReachedByCalls(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		cookie, err := owner.RegisterMemory(&called{data: make([]byte, 23)}, 24, rds.RemoteAtomic, false)
		must(t, err)
		for want := range uint64(3) {
			if old, err := initiator.FetchAdd(patient(t), owner.Addr(), cookie, 8, 1); err != nil || old != want {
				t.Fatalf("addition %d found %d, %v", want, old, err)
			}
		}
		_, err = initiator.FetchAdd(patient(t), owner.Addr(), cookie, 16, 1)
		wantError(t, err, rds.ErrRemoteAccess)
	})
}

func TestCompletedWriteIsInItsRegionAtOnce(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		// This is not from Alloc, nor watched by the race detector, which cannot see an acknowledgement.
		m := testnet.Mapped(t, 6, true)
		defer func() { must(t, owner.Close()) }()
		op := rds.RDMA{Op: rds.RemoteWrite, Offset: 1, Local: [][]byte{[]byte("same")}, Silent: true}
		op.Cookie = register(t, owner, rds.Region{Data: m, Access: readWrite})
		for range 3 {
			copy(m, "......")
			must(t, operate(t, initiator, owner.Addr(), op))
			if string(m) != ".same." {
				t.Fatalf("the region holds %q", m)
			}
		}
	})
}

func TestMemoryOverALimitIsRefusedUntouched(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		huge := testnet.Mapped(t, 3<<30, false)
		write := func(m rds.Message, local []byte) error {
			m.RDMA = &rds.RDMA{Op: rds.RemoteWrite, Cookie: 1, Local: [][]byte{local}, Silent: true}
			return a.SendMsg(patient(t), &m)
		}
		wantError(t, write(rds.Message{Addr: b.Addr()}, huge[:1<<30+1]), syscall.EMSGSIZE)
		wantError(t, write(rds.Message{Addr: b.Addr(), Data: []byte{1}}, huge[:8<<20]), syscall.EINVAL)
		wantError(t, write(rds.Message{}, huge[:8<<20]), syscall.ENOTCONN)
		wantError(t, a.SendMsg(patient(t), &rds.Message{Addr: b.Addr(), Data: huge[:rds.MaxDatagram+1]}), syscall.EMSGSIZE)
		wantError(t, a.SendMsg(patient(t), &rds.Message{Addr: b.Addr(), Map: &rds.Region{Data: huge, Access: readWrite, UseOnce: true}}), syscall.ENOMEM)
		_, err := a.Register(rds.Region{Data: huge, Access: readWrite})
		wantError(t, err, syscall.ENOMEM)

		// Nor does a send look at an idle region.
		register(t, a, rds.Region{Data: huge[:1<<30], Access: rds.RemoteAtomic})
		send(t, a, b.Addr(), nil)
		expect(t, b, a.Addr(), nil)
	})
}

func TestAtomicsOnAHeapRegionAreAtomicWithTheOwners(t *testing.T) {
	rdmaSuite(t, func(t *testing.T, _ *host, owner, initiator *rds.Socket) {
		var lock atomic.Uint64
		cookie := register(t, owner, rds.Region{Data: unsafe.Slice((*byte)(unsafe.Pointer(&lock)), 8), Access: rds.RemoteAtomic})
		for range 3 {
			lock.Store(1)
			held, err := initiator.CompareSwap(patient(t), owner.Addr(), cookie, 0, 0, 2)
			lock.Store(0)
			free, again := initiator.CompareSwap(patient(t), owner.Addr(), cookie, 0, 0, 2)
			must(t, errors.Join(err, again))
			if held != 1 || free != 0 || lock.CompareAndSwap(0, 1) {
				t.Fatalf("the peer found %d and %d, or the owner took its lock", held, free)
			}
		}
	})
}
