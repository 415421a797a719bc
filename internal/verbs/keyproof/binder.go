//go:build linux && !gords_portable

package keyproof

import (
	"context"
	"fmt"
	"net/netip"
	"os"

	"github.com/gords/gords/internal/verbs"
)

// Binder binds memory windows. It has a connection of its own, so that a bind never
// waits behind the traffic of a peer. It serves one goroutine at a time.
type Binder struct{ loop *loop }

// NewBinder first proves that the device's windows reach exactly their bytes, and
// that their keys come in order and die when they should.
func NewBinder(ctx context.Context, device verbs.Device, local netip.Addr) (*Binder, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := proveWindows(ctx, device, local)
	if err != nil {
		return nil, err
	}
	l, err := newLoop(ctx, device, local, os.Getpagesize())
	if err != nil {
		return nil, fmt.Errorf("connect it to itself: %w", err)
	}
	return &Binder{l}, nil
}

// Bind returns when the window's earlier keys are dead. After an error, close the
// binder and then the window.
func (b *Binder) Bind(ctx context.Context, w verbs.Window, to verbs.Binding) error {
	return b.loop.bind(ctx, w, to)
}

// Close leaves the windows as they are.
func (b *Binder) Close() { b.loop.close() }

func proveWindows(ctx context.Context, device verbs.Device, local netip.Addr) error {
	page := os.Getpagesize()
	l, err := newLoop(ctx, device, local, pages*page)
	if err != nil {
		return fmt.Errorf("connect it to itself: %w", err)
	}
	defer l.close()
	p := proof{loop: l, page: page}
	buf := l.target[margin : len(l.target)-margin]
	address := p.addressFor(buf)
	region, err := device.Register(buf, address, verbs.LocalWrite|verbs.Bindable)
	if err != nil {
		return fmt.Errorf("register %d bytes: %w", len(buf), err)
	}
	l.keep(region)
	window, err := device.NewWindow()
	if err != nil {
		return err
	}
	l.keep(window)

	var key uint32
	for range 2 {
		key = verbs.NextKey(window.Key())
		err = l.bind(ctx, window, verbs.Binding{Region: region, Address: address, Size: len(buf), Access: verbs.RemoteRead | verbs.RemoteWrite})
		if err != nil {
			return err
		}
		if window.Key() != key {
			return fmt.Errorf("%w: those of a window do not come in order", ErrUnsafe)
		}
		err = p.tryKey(ctx, key, address, margin, len(buf))
		if err != nil {
			return err
		}
		err = l.bind(ctx, window, verbs.Binding{Region: region})
		if err != nil {
			return err
		}
	}
	return p.tryDeadKey(ctx, key, address)
}
