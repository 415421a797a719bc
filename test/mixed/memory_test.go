//go:build linux && !gords_portable

package mixed

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"unsafe"

	"github.com/gords/gords/rds"
)

// What an owner asks a peer to do with a region.
const (
	writeRegion = iota
	readRegion
	addToRegion
	scatterRegion // write it in ranges, and read those back
)

const (
	maxRegion = 512 << 10
	guardSize = 64 // on each side of a region
	additions = 5
)

// lendFor returns work that lends heap or Alloc memory to the peer for one request.
// Whatever becomes of that, the memory must stay untouched once it has been taken back.
func lendFor(operation uint64) func(*member, seat) attempt {
	return func(m *member, peer seat) attempt {
		s := m.listen(0)
		allocated, err := rds.Alloc(maxRegion + 2*guardSize)
		must(err)
		clear(allocated)
		memories := [][]byte{allocated, make([]byte, len(allocated))}
		zeros := make([]byte, len(allocated))
		return func(ctx context.Context, random *rand.Rand) error {
			memory := memories[random.IntN(len(memories))]
			h := header{ID: random.Uint64(), Value: operation, Size: uint64(7 + size(random, maxRegion-7))}
			data := memory[guardSize : guardSize+h.Size]
			err := lend(ctx, s, peer.addr(memoryPort), h, data)
			clear(data)
			for _, memory := range memories {
				if !bytes.Equal(memory, zeros) {
					violation("memory was touched outside a region, or after its end")
				}
			}
			return err
		}
	}
}

func lend(ctx context.Context, s *rds.Socket, to rds.Addr, h header, data []byte) error {
	region := rds.Region{Data: data, Access: rds.RemoteWrite, UseOnce: true}
	switch h.Value {
	case readRegion:
		region.Access = rds.RemoteRead
		copy(data, pattern(h.ID, len(data)))
	case addToRegion:
		region.Access, region.UseOnce = rds.RemoteAtomic, false
	case scatterRegion:
		region.Access, region.UseOnce = rds.RemoteRead|rds.RemoteWrite, false
	}
	request := rds.Message{Addr: to, Data: h.encode(), Map: &region}
	if err := s.SendMsg(ctx, &request); err != nil {
		return err
	}
	defer s.Unregister(request.Cookie) //nolint:errcheck // it may be spent or lost, and the memory is ours either way
	word := (*atomic.Uint64)(unsafe.Pointer(&data[0]))
	if h.Value == addToRegion {
		word.Add(1 << 32)
	}
	if err := s.Flush(ctx); err != nil {
		return err
	}
	if err := awaitReply(ctx, s, h.ID); err != nil {
		return err
	}
	if h.Value == addToRegion && word.Load() != 1<<32+additions {
		violation("the word is %#x after one addition by its owner and %d by %v", word.Load(), additions, to)
	}
	if (h.Value == writeRegion || h.Value == scatterRegion) && !bytes.Equal(data, pattern(h.ID, len(data))) {
		violation("the write of %d bytes by %v was not in place before its datagram", len(data), to)
	}
	return nil
}

// awaitReply skips those to requests that were given up.
func awaitReply(ctx context.Context, s *rds.Socket, id uint64) error {
	reply := rds.Message{Data: make([]byte, headerSize)}
	for {
		if err := s.RecvMsg(ctx, &reply); err != nil {
			return err
		}
		if h, _ := decode(reply.Data); h.ID == id {
			return nil
		}
	}
}

// serveMemory gives each request a socket of its own, whose Close returns the buffers.
func (m *member) serveMemory(s *rds.Socket) {
	for {
		request := rds.Message{Data: make([]byte, headerSize)}
		err := s.RecvMsg(context.Background(), &request)
		if errors.Is(err, rds.ErrNodeRestarted) {
			continue
		}
		must(err)
		go func() {
			worker := m.listen(0)
			defer worker.Close()
			ctx, cancel := context.WithTimeout(context.Background(), attemptTime)
			defer cancel()
			_ = operate(ctx, worker, request) // the owner reports that no reply came
		}()
	}
}

// rangesOf cuts local into about so many ranges, last first.
func rangesOf(cookie rds.Cookie, local []byte, count int) (ranges []rds.Range) {
	for step := len(local)/count + 1; len(local) > 0; {
		at := max(len(local)-step, 0)
		ranges, local = append(ranges, rds.Range{Cookie: cookie, Offset: uint64(at), Local: local[at:]}), local[:at]
	}
	return ranges
}

func operate(ctx context.Context, s *rds.Socket, request rds.Message) error {
	h, _ := decode(request.Data)
	want := pattern(h.ID, int(h.Size))
	reply := rds.Message{Addr: request.Addr, Data: request.Data}
	local := make([]byte, h.Size)
	switch h.Value {
	case writeRegion:
		reply.RDMA = &rds.RDMA{Op: rds.RemoteWrite, Cookie: request.Cookie, Local: [][]byte{want}}
	case readRegion:
		reply.RDMA = &rds.RDMA{Op: rds.RemoteRead, Cookie: request.Cookie, Local: [][]byte{local}}
	case scatterRegion:
		if err := s.WriteRemote(ctx, request.Addr, rangesOf(request.Cookie, want, 7)...); err != nil {
			return err
		}
		if err := s.ReadRemote(ctx, request.Addr, rangesOf(request.Cookie, local, 11)...); err != nil {
			return err
		}
	case addToRegion:
		for i := range uint32(additions) {
			old, err := s.FetchAdd(ctx, request.Addr, request.Cookie, 0, 1)
			if err != nil {
				return err
			}
			if uint32(old) != i {
				violation("addition %d at %v found %#x", i, request.Addr, old)
			}
		}
	}
	if err := s.SendMsg(ctx, &reply); err != nil {
		return err
	}
	if err := s.Flush(ctx); err != nil {
		return err
	}
	if (h.Value == readRegion || h.Value == scatterRegion) && !bytes.Equal(local, want) {
		violation("a read of %d bytes from %v succeeded with wrong ones", h.Size, request.Addr)
	}
	return nil
}
