//go:build linux && !gords_portable

package sys

import "golang.org/x/sys/unix"

// Portable is false on Linux, unless the build tag says otherwise.
const Portable = false

// Yield gives the processor to another thread.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// MapPages returns fresh pages that are off the Go heap.
func MapPages(size int) ([]byte, error) {
	return unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

// UnmapPages frees all that one call of [MapPages] returned.
func UnmapPages(pages []byte) { _ = unix.Munmap(pages) } // it is a whole mapping

// LockedMemoryLimit returns that of this process, or the largest number if it has none.
func LockedMemoryLimit() uint64 {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur
}
