//go:build linux && !gords_portable

package tcp

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// plainLink is a link that will never be under TLS, and so may hand pages to its
// socket. They get there through a pipe.
type plainLink struct {
	*link
	// pipe is set while it holds piped bytes, which count as written.
	pipe  *pipe
	piped int
	// copies means that splicing has failed, as it does in some sandboxes.
	copies bool
}

func (l *plainLink) Write(bufs [][]byte) (int, error) {
	if l.pipe != nil {
		if err := l.drain(); err != nil {
			return 0, err
		}
	}
	return l.write(bufs, 0)
}

// Splice implements [transport.Splicer].
func (l *plainLink) Splice(bufs [][]byte) (int, error) {
	if err := l.drain(); err != nil {
		return 0, err
	}
	last := len(bufs) - 1
	written, err := l.write(bufs[:last], unix.MSG_MORE)
	for pages := bufs[last]; err == nil && len(pages) > 0; {
		var n int
		if l.copies {
			n, err = l.link.Write([][]byte{pages})
		} else {
			n, err = l.splice(pages)
			l.copies = n == 0
		}
		written, pages = written+n, pages[n:]
	}
	return written, err
}

// splice takes the start of pages. If it cannot, it returns 0 and no error, and
// leaves it to a plain write to find out whether the socket is at fault.
func (l *plainLink) splice(pages []byte) (int, error) {
	if l.pipe = l.owner.spare.take(); l.pipe == nil {
		return 0, nil
	}
	vector := unix.Iovec{Base: unsafe.SliceData(pages), Len: uint64(len(pages))}
	n, _, errno := unix.RawSyscall6(unix.SYS_VMSPLICE, uintptr(l.pipe.in), uintptr(unsafe.Pointer(&vector)), 1, unix.SPLICE_F_NONBLOCK, 0, 0)
	if errno == 0 {
		l.piped = int(n)
		if err := l.drain(); err == nil || errors.Is(err, transport.ErrFull) {
			l.owner.handler.Count("tcp_spliced_bytes", uint64(n))
			return int(n), err
		}
	}
	l.dropPipe()
	return 0, nil
}

// drain returns nil once the socket has taken all that was in the pipe.
func (l *plainLink) drain() error {
	if l.pipe == nil {
		return nil
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(l.pipe.out), 0, uintptr(l.fd), 0, uintptr(l.piped), unix.SPLICE_F_NONBLOCK)
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
		return transport.ErrFull
	case errno != 0:
		return os.NewSyscallError("splice", errno)
	}
	if l.piped -= int(n); l.piped > 0 {
		return transport.ErrFull
	}
	l.owner.spare.put(l.pipe)
	l.pipe = nil
	return nil
}

func (l *plainLink) dropPipe() {
	l.pipe.close()
	l.pipe = nil
}

func (l *plainLink) Close() error {
	l.dropPipe()
	return l.link.Close()
}

type pipe struct{ out, in int }

// newPipe returns a pipe that holds the largest payload, or nil if the limits on
// descriptors or pipes allow none.
func newPipe() *pipe {
	var fds [2]int
	if unix.Pipe2(fds[:], unix.O_NONBLOCK|unix.O_CLOEXEC) != nil {
		return nil
	}
	p := &pipe{fds[0], fds[1]}
	if _, err := unix.FcntlInt(uintptr(p.in), unix.F_SETPIPE_SZ, wire.MaxPayload); err != nil {
		p.close()
		return nil
	}
	return p
}

func (p *pipe) close() {
	if p != nil {
		_, _ = unix.Close(p.out), unix.Close(p.in)
	}
}

// sparePipe is an empty pipe that a node's links share, because large pipes count
// against a limit for all of the user's processes.
type sparePipe struct{ kept atomic.Pointer[pipe] }

func (s *sparePipe) take() *pipe {
	if p := s.kept.Swap(nil); p != nil {
		return p
	}
	return newPipe()
}

func (s *sparePipe) put(p *pipe) { s.kept.Swap(p).close() }

func (s *sparePipe) close() { s.put(nil) }
