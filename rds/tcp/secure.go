package tcp

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

const (
	// chunkSize is how much is encrypted for one system call.
	chunkSize = 64 << 10
	// maxUnsent stops a peer that asks for key updates and never reads.
	maxUnsent = 4 * chunkSize
	// maxHandshake is what a stranger can make us read and keep.
	maxHandshake = 64 << 10
	// keyLife is how many bytes a key may protect: 2^24 full records, where RFC 8446
	// allows AES-GCM 2^24.5. Package tls never asks for a new key, so the link ends
	// there, and the engine carries on over a new one.
	keyLife = 1 << 38
)

var errKeyWornOut = errors.New("its TLS key has protected 256 GiB, and a new link brings a new one")

// chunk has room for the framing of its records too.
type chunk [chunkSize + 512]byte

// chunks lends buffers for the length of a write, so that idle links hold none.
var chunks = sync.Pool{New: func() any { return new(chunk) }}

// secureLink is a link under TLS, after its handshake.
type secureLink struct {
	*link
	conn        *tls.Conn
	records     *records
	certificate *x509.Certificate // the peer's
}

// Read goes on until bufs are full or no whole record is left, so that no data
// waits in crypto/tls while the descriptor shows none.
func (l *secureLink) Read(bufs [][]byte) (int, error) {
	l.records.drained = false
	got := 0
	for _, buf := range bufs {
		for len(buf) > 0 {
			n, err := l.conn.Read(buf)
			got, buf = got+n, buf[n:]
			switch {
			case err == nil:
			case errors.Is(err, errWouldBlock):
				return got, nil
			case isAlert(err): // the side that dialled learns only now that it was refused
				return got, explainAlert(err)
			default:
				return got, err
			}
		}
	}
	return got, nil
}

// Write encrypts one chunk at a time, and no more while the socket has not
// taken all of the last.
func (l *secureLink) Write(bufs [][]byte) (int, error) {
	staging := chunks.Get().(*chunk)
	defer chunks.Put(staging)
	var rest []byte // of the buffer before bufs
	for taken := 0; ; {
		if err := l.records.flush(); err != nil {
			return taken, err
		}
		plain := staging[:0]
		if len(rest) >= chunkSize {
			plain, rest = rest[:chunkSize], rest[chunkSize:]
		}
		for len(plain) < chunkSize && len(rest)+len(bufs) > 0 {
			if len(rest) == 0 {
				rest, bufs = bufs[0], bufs[1:]
			}
			n := min(len(rest), chunkSize-len(plain))
			plain, rest = append(plain, rest[:n]...), rest[n:]
		}
		if len(plain) == 0 {
			return taken, nil
		}
		if _, err := l.conn.Write(plain); err != nil {
			return taken, err
		}
		taken += len(plain)
	}
}

func (l *secureLink) State() transport.LinkState {
	state := l.link.State()
	state.TLS, state.Certificate = true, l.certificate
	return state
}

// wouldBlock is a temporary net.Error, the one kind after which crypto/tls keeps
// a partial record and can read on.
type wouldBlock struct{}

func (wouldBlock) Error() string   { return "no data yet" }
func (wouldBlock) Timeout() bool   { return true }
func (wouldBlock) Temporary() bool { return true }

var errWouldBlock net.Error = wouldBlock{}

// records is a link as crypto/tls sees it. That cannot repeat a write, so writes
// go to a buffer, and never fail for lack of room in the socket.
type records struct {
	link *link
	// handshake is set while calls may block. Meanwhile opening keeps the first of
	// the peer's bytes.
	handshake context.Context
	opening   []byte
	received  int64
	// drained means that this round of reading has emptied the socket.
	drained bool

	// mu guards the rest, because reading a record can cause a write.
	mu     sync.Mutex
	buffer *chunk
	unsent [1][]byte
	queued int64 // ever
}

func (r *records) Read(buf []byte) (int, error) {
	if r.handshake != nil {
		return r.readHandshake(buf)
	}
	if r.drained {
		return 0, errWouldBlock
	}
	if r.received > keyLife {
		return 0, errKeyWornOut
	}
	n, err := r.link.Read([][]byte{buf})
	r.received += int64(n)
	r.drained = n < len(buf)
	if n == 0 && err == nil {
		return 0, errWouldBlock
	}
	return n, err
}

func (r *records) readHandshake(buf []byte) (int, error) {
	if r.received > maxHandshake {
		return 0, fmt.Errorf("its handshake is over the limit of %d bytes", maxHandshake)
	}
	for {
		n, err := r.link.Read([][]byte{buf})
		if n == 0 && err == nil {
			err = r.link.Wait(r.handshake, false)
		}
		if n > 0 || err != nil {
			r.received += int64(n)
			r.opening = append(r.opening, buf[:min(n, wire.HeaderLen-len(r.opening))]...)
			return n, err
		}
	}
}

func (r *records) Write(record []byte) (int, error) {
	if err := r.queue(record); err != nil {
		return 0, err
	}
	for r.handshake != nil {
		// Any other error is left for the next read, which may find a reason first.
		err := r.flush()
		if !errors.Is(err, transport.ErrFull) {
			break
		}
		if err := r.link.Wait(r.handshake, true); err != nil {
			return 0, err
		}
	}
	return len(record), nil
}

func (r *records) queue(record []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.unsent[0]) > maxUnsent {
		return errors.New("the peer asks for TLS messages and does not read them")
	}
	if r.queued > keyLife {
		return errKeyWornOut
	}
	r.queued += int64(len(record))
	if r.buffer == nil {
		r.buffer = chunks.Get().(*chunk)
		r.unsent[0] = r.buffer[:0]
	}
	r.unsent[0] = append(r.unsent[0], record...)
	return nil
}

// flush returns nil once the socket has taken all records.
func (r *records) flush() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.buffer == nil {
		return nil
	}
	n, err := r.link.Write(r.unsent[:])
	r.unsent[0] = r.unsent[0][n:]
	if err == nil {
		chunks.Put(r.buffer)
		r.buffer, r.unsent[0] = nil, nil
	}
	return err
}

// The rest of net.Conn has no use: the link is closed directly, and has no deadlines.

func (*records) Close() error                     { return nil }
func (r *records) LocalAddr() net.Addr            { return net.TCPAddrFromAddrPort(r.link.local) }
func (r *records) RemoteAddr() net.Addr           { return net.TCPAddrFromAddrPort(r.link.remote) }
func (*records) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (*records) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (*records) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }
