//go:build linux && !gords_portable

package arena

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Create returns zeroed memory that another process can map through the
// descriptor. Its size is sealed, so that neither can make the other fault.
// The caller closes the descriptor, and gives the memory to unix.Munmap.
func Create(name string, size int) (memory []byte, fd int, err error) {
	fd, err = unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, -1, fmt.Errorf("create %d bytes of shared memory: %w", size, err)
	}
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err == nil {
		memory, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, -1, fmt.Errorf("create %d bytes of shared memory: %w", size, err)
	}
	return memory, fd, nil
}

// Map maps what another process made with [Create]. It refuses any file whose
// owner could make an access fault or wait: one that can shrink, or that is not
// in ordinary memory.
func Map(fd int) ([]byte, error) {
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return nil, fmt.Errorf("map shared memory that is not sealed against shrinking: %w", unix.EINVAL)
	}
	var system unix.Statfs_t
	var file unix.Stat_t
	if err := errors.Join(unix.Fstatfs(fd, &system), unix.Fstat(fd, &file)); err != nil {
		return nil, fmt.Errorf("map shared memory: %w", err)
	}
	if system.Type != unix.TMPFS_MAGIC || file.Size <= 0 || file.Size > maxSize {
		return nil, fmt.Errorf("map shared memory of %d bytes: %w (want 1 to %d, in ordinary pages)", file.Size, unix.EINVAL, maxSize)
	}
	memory, err := unix.Mmap(fd, 0, int(file.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of shared memory: %w", file.Size, err)
	}
	return memory, nil
}

// discard zeroes a range by giving its pages back, and reports whether it could.
func (a *Arena) discard(offset, size int) bool {
	const punch = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	return !a.held && unix.Fallocate(a.Descriptor, punch, int64(offset), int64(size)) == nil
}

// remap has s show the file, or a private copy of it.
func (a *Arena) remap(s span, private bool) error {
	flags := unix.MAP_SHARED
	if private {
		flags = unix.MAP_PRIVATE
	}
	_, err := unix.MmapPtr(a.Descriptor, int64(s.start), unsafe.Pointer(&a.memory[s.start]), uintptr(s.end-s.start),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_FIXED|flags)
	return err
}
