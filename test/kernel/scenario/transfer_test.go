//go:build linux && !gords_portable

package scenario

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/rds"
)

// Memory is where the buffers of transfers come from.
type Memory int

const (
	// Heap memory starts at odd offsets in its page.
	Heap Memory = iota
	// Allocated memory comes from rds.Alloc.
	Allocated
	// Remapped memory is new pages at one and the same address each round.
	Remapped
	// Collected memory is Heap memory under a garbage collector that never rests.
	Collected
)

// Transfers is a run of RDMA operations on use-once keys: writes in the even
// rounds and reads in the odd ones, both of each size.
type Transfers struct {
	Server netip.AddrPort
	Rounds int
	Sizes  Sizes
	Memory Memory
}

func (p *Party) transferSize(t Transfers, round int) int {
	return max(1, p.content.size(t.Sizes, round/2))
}

// eachRound calls do with a zeroed buffer for each round.
func (p *Party) eachRound(t Transfers, do func(round int, buffer []byte) error) error {
	source := buffers{memory: t.Memory}
	if t.Memory == Collected {
		done := make(chan None)
		defer close(done)
		p.working.Go(func() { collectGarbage(done) })
	}
	for round := range t.Rounds {
		size := p.transferSize(t, round)
		buffer, release, err := source.next(size, round)
		if err == nil {
			clear(buffer)
			err = do(round, buffer)
		}
		if err == nil {
			err = release()
		}
		if err != nil {
			return fmt.Errorf("round %d, of %d bytes: %w", round, size, err)
		}
	}
	return nil
}

func collectGarbage(done <-chan None) {
	for {
		select {
		case <-done:
			return
		default:
			runtime.GC()
		}
	}
}

type buffers struct {
	memory Memory
	place  unsafe.Pointer // of Remapped memory
}

func (b *buffers) next(size, round int) (buffer []byte, release func() error, err error) {
	switch b.memory {
	case Allocated:
		buffer, err = rds.Alloc(size)
		return buffer, func() error { return rds.Free(buffer) }, err
	case Remapped:
		// MAP_FIXED unmaps the last round's pages in the same step, so that
		// nothing else can take their address.
		flags := unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
		if b.place != nil {
			flags |= unix.MAP_FIXED
		}
		if b.place, err = unix.MmapPtr(-1, 0, b.place, rds.MaxDatagram, unix.PROT_READ|unix.PROT_WRITE, flags); err != nil {
			return nil, nil, err
		}
		buffer = unsafe.Slice((*byte)(b.place), size)
	default:
		offset := round * 331 % 4096
		buffer = make([]byte, offset+size)[offset:]
	}
	return buffer, func() error { return nil }, nil
}

// Offer is the side of the transfers that owns the regions.
func (p *Party) Offer(t Transfers, _ *None) error {
	s := p.sockets[mainPort]
	return p.eachRound(t, func(round int, region []byte) error {
		ctx, cancel := p.patient()
		defer cancel()
		want, request := p.content.pattern(round, len(region)), fmt.Append(nil, round)
		if round%2 == 1 {
			copy(region, want)
		}
		cookie, err := s.offer(ctx, t.Server, request, region)
		if err != nil {
			return err
		}
		reply, err := s.receive(ctx)
		switch {
		case err != nil:
			return fmt.Errorf("wait for the reply: %w", err)
		case !bytes.Equal(reply.data, request):
			return fmt.Errorf("the reply is %q", reply.data)
		case !bytes.Equal(region, want):
			return errors.New("the region holds the wrong bytes when the reply arrives")
		}
		if err := s.unregister(cookie); !errors.Is(err, syscall.EINVAL) {
			return errors.Join(errors.New("the reply did not spend the key"), err)
		}
		return nil
	})
}

// Serve is the side that reads and writes them, from two segments.
func (p *Party) Serve(t Transfers, _ *None) error {
	s := p.sockets[mainPort]
	return p.eachRound(t, func(round int, local []byte) error {
		ctx, cancel := p.patient()
		defer cancel()
		request, err := s.receive(ctx)
		if err != nil {
			return fmt.Errorf("wait for the request: %w", err)
		}
		want, write := p.content.pattern(round, len(local)), round%2 == 0
		if write {
			copy(local, want)
		}
		segments := [][]byte{local}
		if cut := len(local) / 3; cut > 0 {
			segments = [][]byte{local[:cut], local[cut:]}
		}
		if err := s.transfer(ctx, request, write, segments); err != nil {
			return err
		}
		if !bytes.Equal(local, want) {
			return errors.New("the local buffer holds the wrong bytes at completion")
		}
		return nil
	})
}

// Fork starts subprocesses, and fails if one inherits a descriptor.
func (*Party) Fork(count int, _ *None) error {
	for range count {
		listing, err := exec.Command("busybox", "ls", "/proc/self/fd").Output()
		if err != nil {
			return err
		}
		// The fourth is the folder that ls reads.
		if descriptors := strings.Fields(string(listing)); len(descriptors) > 4 {
			listing, _ = exec.Command("ls", "-l", "/proc/self/fd").Output()
			return fmt.Errorf("a subprocess has descriptors %v:\n%s", descriptors, listing)
		}
	}
	return nil
}

// Churn registers and frees regions of many sizes, and returns how many memory
// mappings the process has afterwards.
func (p *Party) Churn(count int, mappings *int) error {
	s, memory := p.sockets[mainPort].(*gordsSocket), newBuffer()
	for i := range count {
		cookie, err := s.Register(rds.Region{Data: memory[i*4099%(1<<19):][:p.content.size(Small, i)], Access: rds.RemoteWrite})
		if err == nil {
			err = s.Unregister(cookie)
		}
		if err != nil {
			return err
		}
	}
	list, err := os.ReadFile("/proc/self/maps")
	*mappings = bytes.Count(list, []byte("\n"))
	return err
}
