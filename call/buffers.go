package call

import (
	"math/bits"
	"runtime"
	"sync"

	"github.com/gords/gords/rds"
)

// buffers has those of requests, by the power of two that is their length.
var buffers [32]sync.Pool

func sizeClass(size int) int { return bits.Len(uint(max(size, 1) - 1)) }

// getBuffer returns one of at least size bytes, which may hold an earlier request.
func getBuffer(size int) *[]byte {
	if b, ok := buffers[sizeClass(size)].Get().(*[]byte); ok {
		return b
	}
	return newBuffer(1 << sizeClass(size))
}

// newBuffer takes one for RDMA from [rds.Alloc], which a device fills with no copy.
func newBuffer(size int) *[]byte {
	if size < minRDMA {
		return new(make([]byte, size))
	}
	memory, err := rds.Alloc(size)
	if err != nil {
		return new(make([]byte, size))
	}
	b := new(memory)
	runtime.AddCleanup(b, func(memory []byte) { _ = rds.Free(memory) }, memory) // no operation has it by then
	return b
}

func putBuffer(b *[]byte) {
	if b != nil {
		buffers[sizeClass(len(*b))].Put(b)
	}
}
