//go:build linux && !gords_portable

// Package keyproof finds out whether a device can be trusted with keys.
//
// A cookie has 32 bits for an address, so regions are registered at addresses
// that are not their own. The kernel allows that, but not every driver honours
// it. The proof connects the device to itself and tries it. Memory windows are tried
// in the same way, and are then bound on such a connection.
package keyproof

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/gords/gords/internal/verbs"
)

// ErrUnsafe marks a verdict on the device. Any other failure means that the
// proof could not be run, and may pass later.
var ErrUnsafe = errors.New("its keys are unsafe")

const (
	timeout = 10 * time.Second
	// pages is the size of the memory that is tried: each page alone, and then all
	// together. A driver that picks a page size from a page's physical address
	// gets about every second one right by chance.
	pages = 16
	// margin keeps a region off the ends of its pages.
	margin = 24
	// cookieAddresses is the span of the addresses that cookies name.
	cookieAddresses = 1 << 32
)

// flawedDrivers are not even tried: mlx4 goes wrong only where physical pages
// happen to line up, and so could pass.
var flawedDrivers = map[string]string{
	"mlx4_core":  "chooses a region's page size without regard to the address in its cookie",
	"vmw_pvrdma": "does not tell the device the address in a region's cookie",
}

// Result is what a proof that passed has learned.
type Result struct {
	Regions int // that were read and written
	// ReissuesKeys says that the device gives a freed key to the next region, and
	// that [verbs.Region.Disable] prevents that.
	ReissuesKeys bool
	Route        verbs.Route
}

// Run proves that reads and writes through the keys of the device at an address
// reach exactly their bytes, and that a freed key can be kept dead. It writes
// through a key only after a read has shown where that leads.
func Run(ctx context.Context, device verbs.Device, local netip.Addr) (Result, error) {
	driver := device.Attributes().Driver
	if flaw, ok := flawedDrivers[driver]; ok {
		return Result{}, fmt.Errorf("%w: the driver %s %s", ErrUnsafe, driver, flaw)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	page := os.Getpagesize()
	l, err := newLoop(ctx, device, local, pages*page)
	if err != nil {
		return Result{}, fmt.Errorf("its keys could not be tried: connect it to itself: %w", err)
	}
	defer l.close()
	p := proof{loop: l, page: page, Result: Result{Route: l.dialler.Route()}}
	if err := p.run(ctx); err != nil {
		if !errors.Is(err, ErrUnsafe) {
			err = fmt.Errorf("its keys could not be tried: %w", err)
		}
		return Result{}, err
	}
	return p.Result, nil
}

type proof struct {
	*loop
	Result
	page int
	keys []uint32
}

func (p *proof) run(ctx context.Context) error {
	for i := range pages {
		if err := p.try(ctx, i*p.page+margin, p.page-2*margin); err != nil {
			return err
		}
	}
	if err := p.try(ctx, margin, len(p.target)-2*margin); err != nil {
		return err
	}
	return p.tryFreedKey(ctx)
}

// addressFor returns one that differs from buf's own in every bit above the page.
func (p *proof) addressFor(buf []byte) uint64 {
	address := (verbs.Address(buf) ^ -uint64(p.page)) % cookieAddresses
	return min(address, cookieAddresses-2*uint64(len(p.target))+address%uint64(2*p.page))
}

func (p *proof) open(buf []byte) (verbs.Region, uint64, error) {
	address := p.addressFor(buf)
	region, err := p.device.Register(buf, address, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite)
	if err != nil {
		return nil, 0, fmt.Errorf("register %d bytes: %w", len(buf), err)
	}
	p.ReissuesKeys = p.ReissuesKeys || slices.Contains(p.keys, region.RemoteKey())
	p.keys = append(p.keys, region.RemoteKey())
	return region, address, nil
}

// try reads and then writes a part of the target through a key of its own.
func (p *proof) try(ctx context.Context, start, size int) error {
	region, address, err := p.open(p.target[start:][:size])
	if err != nil {
		return err
	}
	defer region.Close()
	return p.tryKey(ctx, region.RemoteKey(), address, start, size)
}

func (p *proof) tryKey(ctx context.Context, key uint32, address uint64, start, size int) error {
	for _, op := range []verbs.Opcode{verbs.OpRead, verbs.OpWrite} {
		local, what := p.source[:size], "read"
		_, _ = rand.Read(local)
		_, _ = rand.Read(p.target[start:][:size])
		want := slices.Clone(p.target)
		if op == verbs.OpWrite {
			copy(want[start:], local)
			what = "write"
		}
		switch status, err := p.transfer(ctx, op, local, key, address); {
		case err != nil:
			return err
		case status == verbs.RemoteAccess:
			return fmt.Errorf("%w: it refused a %s at the address that the region was given", ErrUnsafe, what)
		case status != verbs.Success:
			return fmt.Errorf("a %s failed: %v", what, status)
		case !bytes.Equal(p.target, want) || !bytes.Equal(local, want[start:][:size]):
			return fmt.Errorf("%w: a %s of %d bytes went to the wrong memory", ErrUnsafe, what, size)
		}
	}
	p.Regions++
	return nil
}

// tryFreedKey frees a key as a node would, and reads through it.
func (p *proof) tryFreedKey(ctx context.Context) error {
	region, address, err := p.open(p.target[:p.page])
	if err != nil {
		return err
	}
	key := region.RemoteKey()
	if p.ReissuesKeys {
		defer region.Close()
		if err := region.Disable(p.target[p.page:][:p.page]); err != nil || region.RemoteKey() != key {
			return fmt.Errorf("%w: it issues a freed key again at once, and cannot be made to hold one back", ErrUnsafe)
		}
	} else if err := region.Close(); err != nil {
		return err
	}
	return p.tryDeadKey(ctx, key, address)
}

// tryDeadKey comes last, because a refusal ends the connection.
func (p *proof) tryDeadKey(ctx context.Context, key uint32, address uint64) error {
	switch status, err := p.transfer(ctx, verbs.OpRead, p.source[:1], key, address); {
	case err != nil:
		return err
	case status == verbs.Success:
		return fmt.Errorf("%w: a freed key still works", ErrUnsafe)
	}
	return nil
}
