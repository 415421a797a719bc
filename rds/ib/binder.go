//go:build linux && !gords_portable

package ib

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/internal/verbs/keyproof"
)

var errNoBinder = errors.New("the connection that binds windows has failed")

// binder keeps the connection on which windows are bound. That is made in the
// background when it is first wanted, and again after it has failed.
type binder struct {
	service *service
	opener  sync.WaitGroup
	up      atomic.Bool

	bindMu sync.Mutex // guards loop, and is held while the device works
	loop   *keyproof.Binder

	mu      sync.Mutex // guards the rest
	opening bool
	stopped bool
	pause   time.Duration
	resume  time.Time
}

// ready reports whether binds should work. It never waits for the device.
func (b *binder) ready() bool {
	if b.up.Load() {
		return true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.opening && !b.stopped && !time.Now().Before(b.resume) {
		b.opening = true
		b.opener.Go(b.open)
	}
	return false
}

func (b *binder) open() {
	s := b.service
	loop, err := keyproof.NewBinder(s.ctx, s.domain.device, s.local)
	if err == nil {
		b.replace(loop)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.opening = false
	if err == nil {
		b.pause = 0
		return
	}
	if b.pause == 0 && !errors.Is(context.Cause(s.ctx), net.ErrClosed) {
		s.logger.Info("memory windows do not work on the RDMA device, so each use-once region is registered", zap.Error(err))
	}
	b.pause = min(max(2*b.pause, firstProofPause), lastProofPause)
	b.resume = time.Now().Add(b.pause)
	b.stopped = b.stopped || errors.Is(err, keyproof.ErrUnsafe)
}

func (b *binder) replace(loop *keyproof.Binder) {
	b.bindMu.Lock()
	defer b.bindMu.Unlock()
	b.replaceLocked(loop)
}

func (b *binder) replaceLocked(loop *keyproof.Binder) {
	if b.loop != nil {
		b.loop.Close()
	}
	b.loop = loop
	b.up.Store(loop != nil)
}

// bind leaves no request behind. After an error, the window may open anything that it
// was ever asked to, until it is closed.
func (b *binder) bind(w verbs.Window, to verbs.Binding) error {
	b.bindMu.Lock()
	defer b.bindMu.Unlock()
	if b.loop == nil {
		return errNoBinder
	}
	err := b.loop.Bind(b.service.ctx, w, to)
	if err != nil {
		b.replaceLocked(nil)
	}
	return err
}

func (b *binder) stop() {
	b.mu.Lock()
	b.stopped = true
	b.mu.Unlock()
	b.opener.Wait()
	b.replace(nil)
}
