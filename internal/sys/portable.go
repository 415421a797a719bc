//go:build !linux || gords_portable

package sys

import (
	"errors"
	"math"
	"runtime"
)

// Portable means that this build has only what needs no Linux.
const Portable = true

// Yield gives the processor to another goroutine.
func Yield() { runtime.Gosched() }

// MapPages fails.
func MapPages(int) ([]byte, error) { return nil, errors.ErrUnsupported }

// UnmapPages has nothing to free.
func UnmapPages([]byte) {}

// LockedMemoryLimit returns the largest number, since nothing is locked.
func LockedMemoryLimit() uint64 { return math.MaxUint64 }
