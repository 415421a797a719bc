//go:build linux && !gords_portable

package keyproof

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
)

const (
	slots = 4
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
	parts          []io.Closer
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
	if err := l.qp.PostSend([]verbs.Work{work}); err != nil {
		return 0, err
	}
	var done [1]verbs.Completion
	for pause := 10 * time.Microsecond; ctx.Err() == nil; pause = min(2*pause, longestPause) {
		if n, err := l.cq.Poll(done[:]); n > 0 || err != nil {
			return done[0].Status, err
		}
		time.Sleep(pause)
	}
	return 0, context.Cause(ctx)
}

func (l *loop) close() {
	for _, part := range slices.Backward(l.parts) {
		_ = part.Close() // only a device that is gone fails
	}
	_ = unix.Munmap(l.memory)
}
