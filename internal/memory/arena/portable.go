//go:build !linux || gords_portable

package arena

import (
	"errors"
	"os"
)

// Create returns zeroed memory that starts on a page. It is on the heap, and no other process can map it.
func Create(_ string, size int) (memory []byte, fd int, _ error) {
	memory = make([]byte, size+os.Getpagesize())
	return memory[-address(memory)%uintptr(os.Getpagesize()):][:size:size], -1, nil
}

// Map fails.
func Map(int) ([]byte, error) { return nil, errors.ErrUnsupported }

func (*Arena) discard(int, int) bool  { return false }
func (*Arena) remap(span, bool) error { return errors.ErrUnsupported }
