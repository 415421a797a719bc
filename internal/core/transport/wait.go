//go:build linux && !gords_portable

package transport

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// WaitDescriptor parks the goroutine until the non-blocking descriptor fd is
// readable, or writable if write is set, or ctx ends. Go's poller watches a
// duplicate, so that it forgets the file afterwards and no idle thread is woken
// by traffic that the engine is already polling for.
func WaitDescriptor(ctx context.Context, fd int, write bool) error {
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("watch a link: %w", err)
	}
	file := os.NewFile(uintptr(duplicate), "link")
	defer file.Close()
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = file.SetDeadline(time.Unix(1, 0)) })()

	wait, events := raw.Read, int16(unix.POLLIN)
	if write {
		wait, events = raw.Write, unix.POLLOUT
	}
	err = wait(func(fd uintptr) bool {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: events}}, 0)
		return ready != 0 || err != nil
	})
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return context.Cause(ctx)
	}
	return err
}
