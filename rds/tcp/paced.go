package tcp

import (
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// pacedRead is how much one system call reads. The socket acknowledges nothing during
	// the copy, which BBR takes for a slow path.
	pacedRead = 64 << 10
	// bulkWindow is the least receive window of a link that carries bulk. On a short
	// path Linux's own tuning stays below what the sender writes at once.
	bulkWindow = 4 << 20
)

// pacedReader reads in the way that suits a sender which uses BBR. Other senders do
// better with few, large reads.
type pacedReader struct {
	parts   [][]byte
	widened bool
}

// newPacedReader returns nil unless the socket uses BBR, as its peer then likely does too.
func newPacedReader(fd int) *pacedReader {
	if name, _ := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION); !strings.HasPrefix(name, "bbr") {
		return nil
	}
	return &pacedReader{}
}

func (r *pacedReader) read(l *link, bufs [][]byte) (total int, err error) {
	for {
		if r.parts = appendRange(r.parts[:0], bufs, total, pacedRead); len(r.parts) == 0 {
			return total, nil
		}
		n, err := l.readOnce(r.parts)
		clear(r.parts)
		if total += n; n < pacedRead {
			return total, err
		}
		r.widen(l.fd)
	}
}

// widen raises the receive window, once. A low-water mark does so within tcp_rmem and
// leaves the tuning on, where SO_RCVBUF would end it and stop at rmem_max.
func (r *pacedReader) widen(fd int) {
	if !r.widened {
		r.widened = true
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, bulkWindow)
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, 1)
	}
}

// appendRange appends the parts of bufs that hold size bytes from an offset on.
func appendRange(parts, bufs [][]byte, offset, size int) [][]byte {
	for _, buf := range bufs {
		skipped := min(offset, len(buf))
		offset -= skipped
		if n := min(len(buf)-skipped, size); n > 0 {
			parts, size = append(parts, buf[skipped:][:n]), size-n
		}
	}
	return parts
}
