package call

import (
	"math/bits"
	"sync"
)

// buffers has those of requests, by the power of two that is their length.
var buffers [32]sync.Pool

func sizeClass(size int) int { return bits.Len(uint(max(size, 1) - 1)) }

// getBuffer returns one of at least size bytes, which may hold an earlier request.
func getBuffer(size int) *[]byte {
	if b, ok := buffers[sizeClass(size)].Get().(*[]byte); ok {
		return b
	}
	return new(make([]byte, 1<<sizeClass(size)))
}

func putBuffer(b *[]byte) {
	if b != nil {
		buffers[sizeClass(len(*b))].Put(b)
	}
}
