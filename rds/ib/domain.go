//go:build linux && !gords_portable

package ib

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
)

// domain is the open device. The transport, each link and each registration
// hold it, and the last of them to let go closes it.
type domain struct {
	device     verbs.Device
	attributes verbs.Attributes
	sections   sections
	pool       pool
	holders    atomic.Int64
	turn       atomic.Uint32 // of interrupt vectors

	// What is in use, for the text of errors.
	links, regions, pinned atomic.Int64
}

func newDomain(device verbs.Device) *domain {
	d := &domain{device: device, attributes: device.Attributes()}
	d.sections = sections{domain: d, byPlace: map[place]region{}}
	d.pool.init(d)
	d.holders.Store(1)
	d.turn.Store(rand.Uint32()) //nolint:gosec // so that processes differ
	return d
}

// hold fails if the device is already closed.
func (d *domain) hold() bool {
	for {
		n := d.holders.Load()
		if n == 0 {
			return false
		}
		held := d.holders.CompareAndSwap(n, n+1)
		if held {
			return true
		}
	}
}

func (d *domain) release() error {
	left := d.holders.Add(-1)
	if left > 0 {
		return nil
	}
	d.sections.close()
	d.pool.close()
	return d.device.Close()
}

// region is registered memory that the domain accounts for.
type region struct {
	verbs.Region
	domain *domain
	size   int
}

func (d *domain) register(buf []byte, iova uint64, access verbs.Access) (region, error) {
	registered, err := d.device.Register(buf, iova, access)
	if err != nil {
		return region{}, d.explain(len(buf), err)
	}
	d.regions.Add(1)
	d.pinned.Add(int64(len(buf)))
	return region{registered, d, len(buf)}, nil
}

// explain gives the numbers first, since a refusal has room for little text.
func (d *domain) explain(size int, err error) error {
	err = fmt.Errorf("register %d bytes (%d in use in %d regions of %s): %w",
		size, d.pinned.Load(), d.regions.Load(), d.attributes.Name, err)
	limit := d.device.Attributes().LockedMemory
	if limit == verbs.Unlimited || !errors.Is(err, unix.ENOMEM) && !errors.Is(err, unix.EPERM) {
		return err
	}
	return fmt.Errorf("%w; this process may lock %d bytes: raise \"ulimit -l\", or the limit that its "+
		"service manager or container sets in place of the shell's (LimitMEMLOCK=, --ulimit memlock=)", err, limit)
}

func (r *region) disable(page []byte) error {
	err := r.Disable(page)
	if err != nil {
		return err
	}
	r.domain.pinned.Add(int64(len(page) - r.size))
	r.size = len(page)
	return nil
}

func (r *region) Close() error {
	r.domain.regions.Add(-1)
	r.domain.pinned.Add(-int64(r.size))
	return r.Region.Close()
}

// buffers is memory off the Go heap that work requests can use.
type buffers struct {
	region
	memory []byte
}

func (d *domain) newBuffers(size int) (*buffers, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	registered, err := d.register(memory, verbs.Address(memory), verbs.LocalWrite)
	if err != nil {
		_ = unix.Munmap(memory)
		return nil, err
	}
	return &buffers{registered, memory}, nil
}

func (b *buffers) Close() error { return errors.Join(b.region.Close(), unix.Munmap(b.memory)) }

// newChannel takes the interrupt vectors in turn, so that no CPU serves all links.
func (d *domain) newChannel() (verbs.Channel, error) {
	return d.device.NewChannel(int(d.turn.Add(1) % uint32(d.attributes.Vectors)))
}
