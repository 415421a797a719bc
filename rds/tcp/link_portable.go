//go:build !linux || gords_portable

package tcp

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/syserr"
)

const (
	// idleRead is the size of the buffer that an idle link holds.
	idleRead = 2 << 10
	// closePatience is how long Close waits for the system to take what was written.
	closePatience = 250 * time.Millisecond
)

// link makes a connection of package net, whose calls block, into one whose calls do
// not. One goroutine reads ahead, and another runs while there is something to write.
type link struct {
	owner         *listener
	conn          *net.TCPConn
	reducedMSS    int
	local, remote netip.AddrPort
	running       sync.WaitGroup
	writer        func() // writeBehind, which thus starts with no allocation

	mu      sync.Mutex // a leaf, which guards the rest
	changed sync.Cond
	signal  func()
	// unread lies in the buffer of the reading goroutine, which waits until it is empty.
	unread []byte
	// unsent is nil, or the start of a chunk that the writing goroutine has yet to take.
	unsent                 []byte
	readErr, writeErr      error
	writing, shut, closing bool
}

type plainLink struct{ *link }

func (l *listener) newLink(conn *net.TCPConn) (*link, error) {
	taken := &link{owner: l, conn: conn, local: l.spell(conn.LocalAddr()), remote: l.spell(conn.RemoteAddr()), signal: func() {}}
	if !taken.local.IsValid() || !taken.remote.IsValid() {
		return nil, errors.Join(syscall.ECONNRESET, conn.Close())
	}
	taken.changed.L, taken.writer = &taken.mu, taken.writeBehind
	taken.running.Go(taken.readAhead)
	return taken, nil
}

func (l *link) readAhead() {
	small := make([]byte, idleRead)
	for {
		full, more := l.offer(small)
		if full {
			large := chunks.Get().(*chunk)
			for full {
				full, more = l.offer(large[:])
			}
			chunks.Put(large)
		}
		if !more {
			return
		}
	}
}

// offer reads once, and waits until Read has taken it all.
func (l *link) offer(buf []byte) (full, more bool) {
	n, err := l.conn.Read(buf)
	l.mu.Lock()
	l.unread, l.readErr = buf[:n], syserr.Normalize(err)
	l.unlockAndSignal()

	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.unread) > 0 && !l.closing {
		l.changed.Wait()
	}
	l.unread = nil
	more = err == nil && !l.closing
	return more && n == len(buf), more
}

func (l *link) unlockAndSignal() {
	signal := l.signal
	l.changed.Broadcast()
	l.mu.Unlock()
	signal()
}

func (l *link) Read(bufs [][]byte) (got int, _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.unread) == 0 {
		return 0, l.readErr
	}
	for _, buf := range bufs {
		n := copy(buf, l.unread)
		got, l.unread = got+n, l.unread[n:]
	}
	l.changed.Broadcast()
	return got, nil
}

func (l *link) Write(bufs [][]byte) (taken int, _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.writeErr != nil || l.shut {
		return 0, cmp.Or(l.writeErr, error(syscall.EPIPE))
	}
	if l.unsent == nil {
		l.unsent = chunks.Get().(*chunk)[:0]
	}
	l.startWriting()
	for _, buf := range bufs {
		n := min(len(buf), len(chunk{})-len(l.unsent))
		taken, l.unsent = taken+n, append(l.unsent, buf[:n]...)
		if n < len(buf) {
			return taken, transport.ErrFull
		}
	}
	return taken, nil
}

// startWriting is called with mu.
func (l *link) startWriting() {
	if !l.writing {
		l.writing = true
		l.running.Add(1)
		go l.writer()
	}
}

func (l *link) writeBehind() {
	defer l.running.Done()
	l.mu.Lock()
	for l.unsent != nil && l.writeErr == nil {
		data := l.unsent
		l.unsent = nil
		l.unlockAndSignal()
		_, err := l.conn.Write(data)
		chunks.Put((*chunk)(data[:cap(data)]))
		l.mu.Lock()
		l.writeErr = syserr.Normalize(err)
	}
	if l.shut {
		_ = l.conn.CloseWrite() // if it fails, Read says why
	}
	l.writing = false
	l.unlockAndSignal()
}

func (*link) Descriptor() int { return -1 }

// Ready implements [transport.Signaller].
func (l *link) Ready() transport.Interest {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ready()
}

func (l *link) ready() (events transport.Interest) {
	if len(l.unread) > 0 || l.readErr != nil {
		events |= transport.Readable
	}
	if len(l.unsent) < chunkSize || l.writeErr != nil {
		events |= transport.Writable
	}
	return events
}

// OnReady implements [transport.Signaller].
func (l *link) OnReady(signal func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.signal = signal
}

func (l *link) Wait(ctx context.Context, write bool) error {
	event := transport.Readable
	if write {
		event = transport.Writable
	}
	defer context.AfterFunc(ctx, func() {
		l.mu.Lock()
		l.unlockAndSignal()
	})()
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.ready()&event == 0 {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		l.changed.Wait()
	}
	return nil
}

// beginsWithTLS waits for the first byte of the stream, and leaves it there.
func (l *link) beginsWithTLS(ctx context.Context) (bool, error) {
	if err := l.Wait(ctx, false); err != nil {
		return false, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.unread) == 0 {
		return false, l.readErr
	}
	return l.unread[0] == wire.TLSHandshake, nil
}

func (l *link) Shutdown() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shut = true
	l.startWriting()
}

func (l *link) Close() error {
	l.mu.Lock()
	l.closing = true
	l.unlockAndSignal()
	_ = l.conn.SetReadDeadline(time.Unix(1, 0)) // it fails only on a closed connection
	_ = l.conn.SetWriteDeadline(time.Now().Add(closePatience))
	l.running.Wait()
	return l.conn.Close()
}

func (l *link) State() (state transport.LinkState) {
	state.LocalPort, state.RemotePort = l.local.Port(), l.remote.Port()
	return state
}
