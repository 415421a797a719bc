//go:build linux && !gords_portable

package keyproof

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
)

const (
	slots = 4
	// spinTime is far more than an adapter needs for a bind, and less than a sleep takes.
	spinTime = 100 * time.Microsecond
	// longestPause is between two looks for a completion.
	longestPause = 5 * time.Millisecond
)

// loop is a connection from a device to itself, and memory for each end.
type loop struct {
	device         verbs.Device
	source, target []byte
	sourceKey      uint32
	cq             verbs.CQ
	dialler        verbs.Endpoint
	qp             verbs.QP
	memory         []byte
	parts, kept    []io.Closer
}

func newLoop(ctx context.Context, device verbs.Device, local netip.Addr, size int) (*loop, error) {
	memory, err := unix.Mmap(-1, 0, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	l := &loop{device: device, memory: memory, source: memory[:size], target: memory[size:]}
	if err = l.allocate(); err == nil {
		err = l.connect(ctx, local)
	}
	if err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

func (l *loop) allocate() error {
	region, err := l.device.Register(l.source, verbs.Address(l.source), verbs.LocalWrite)
	if err != nil {
		return err
	}
	l.parts, l.sourceKey = append(l.parts, region), region.LocalKey()
	channel, err := l.device.NewChannel(0)
	if err != nil {
		return err
	}
	l.parts = append(l.parts, channel)
	if l.cq, err = channel.NewCQ(4 * slots); err != nil {
		return err
	}
	l.parts = append(l.parts, l.cq)
	return nil
}

// keep has a part closed after the queue pairs, which may have work for it.
func (l *loop) keep(part io.Closer) { l.kept = append(l.kept, part) }

func (l *loop) createQP(e verbs.Endpoint) (verbs.QP, error) {
	l.parts = append(l.parts, e)
	return e.CreateQP(verbs.QPConfig{SendCQ: l.cq, RecvCQ: l.cq, SendSlots: slots, RecvSlots: slots})
}

func (l *loop) connect(ctx context.Context, local netip.Addr) error {
	listener, err := l.device.Listen(0)
	if err != nil {
		return err
	}
	defer listener.Close()
	if l.dialler, err = l.device.Resolve(ctx, netip.AddrPortFrom(local, listener.Port()), 0); err != nil {
		return err
	}
	if l.qp, err = l.createQP(l.dialler); err != nil {
		return err
	}

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	password, connected := rand.Text(), make(chan error, 1)
	go func() {
		_, err := l.dialler.Connect(ctx, []byte(password))
		if err != nil {
			cancel(err)
		}
		connected <- err
	}()
	if err = l.accept(ctx, listener, password); err != nil {
		cancel(err)
	}
	return cmp.Or(err, <-connected)
}

// accept admits only our own request: a queue pair reaches every key of the
// device, and this one is outside the node's rules on who may be a peer.
func (l *loop) accept(ctx context.Context, listener verbs.Listener, password string) error {
	for {
		e, data, err := listener.Next(ctx)
		if err != nil {
			return err
		}
		if len(data) < len(password) || string(data[:len(password)]) != password {
			_ = e.Close()
			continue
		}
		if _, err := l.createQP(e); err != nil {
			return err
		}
		if err := e.AllowRemoteAccess(); err != nil {
			return err
		}
		return e.Accept(ctx, []byte{0})
	}
}

// transfer carries out one operation. After an error it may still be in progress.
func (l *loop) transfer(ctx context.Context, op verbs.Opcode, local []byte, key uint32, address uint64) (verbs.Status, error) {
	work := verbs.Work{Op: op, Flags: verbs.Signaled, Buf: local, LocalKey: l.sourceKey, RemoteKey: key, RemoteAddr: address}
	err := l.qp.PostSend([]verbs.Work{work})
	if err != nil {
		return 0, err
	}
	return l.await(ctx)
}

// bind gives a window its next key. After an error that may still be in progress.
func (l *loop) bind(ctx context.Context, w verbs.Window, b verbs.Binding) error {
	err := l.qp.PostBind(w, b)
	if err != nil {
		return err
	}
	status, err := l.await(ctx)
	if err == nil && status != verbs.Success {
		err = fmt.Errorf("a bind failed: %v", status)
	}
	return err
}

// await returns how the one request on the send queue has ended.
func (l *loop) await(ctx context.Context) (verbs.Status, error) {
	var done [1]verbs.Completion
	for start := time.Now(); ctx.Err() == nil; {
		n, err := l.cq.Poll(done[:])
		if n > 0 || err != nil {
			return done[0].Status, err
		}
		switch waited := time.Since(start); {
		case waited < spinTime:
			runtime.Gosched()
		case waited < timeout:
			time.Sleep(min(waited, longestPause))
		default:
			return 0, os.ErrDeadlineExceeded
		}
	}
	return 0, context.Cause(ctx)
}

func (l *loop) close() {
	for _, part := range slices.Backward(slices.Concat(l.kept, l.parts)) {
		_ = part.Close() // only a device that is gone fails
	}
	_ = unix.Munmap(l.memory)
}
