//go:build linux && !gords_portable

package ib

import (
	"cmp"
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/verbs"
)

const (
	// Blocks double in size from minBlock, and each has blockSlack more for a header.
	minBlock, blockSlack = 64 << 10, 64
	blockClasses         = 5
	maxBlock             = minBlock<<(blockClasses-1) + blockSlack
	maxPooled            = 256 << 20
	// maxWanted bounds the blocks of one class that are asked for and not yet made.
	maxWanted = chunkSlots
)

// block is registered memory of the pool. The zero value is none.
type block struct {
	*buffer.Block
	key uint32
}

// pooled is a block, which is free while the pool has the only reference.
type pooled struct {
	block
	region region
	idle   bool // it has been free since the last trim
}

// pool is the registered memory that the busy links of a node share. Nobody waits for
// it: a block that was missed is made in the background, for the next time.
//
// A block may outlive the device, as ordinary memory in a queue of the engine.
type pool struct {
	domain *domain
	tender sync.WaitGroup
	wake   chan struct{}

	mu        sync.Mutex // never held while the device works
	classes   [blockClasses][]*pooled
	byAddress []*pooled
	wanted    [blockClasses]int
	bytes     int // with those that are wanted
	limit     int
	tended    bool
	stopped   bool
	resume    time.Time // after a failure
}

// init lets the pool have a quarter of the locked memory and of the regions.
func (p *pool) init(d *domain) {
	p.domain, p.wake = d, make(chan struct{}, 1)
	p.limit = int(min(maxPooled, d.attributes.LockedMemory/4, uint64(d.attributes.MaxRegions/4)*minBlock))
}

func classSize(class int) int { return minBlock<<class + blockSlack }

// take returns a block of at least size bytes, with a reference, if one is free.
func (p *pool) take(size int) block {
	class := bits.Len(uint(max(size-blockSlack-1, 0) / minBlock))
	if class >= blockClasses {
		return block{}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range p.classes[class] {
		if !b.Shared() {
			b.Hold()
			b.idle = false
			return b.block
		}
	}
	p.want(class)
	return block{}
}

// want needs the lock. It asks for no more blocks than the class has, and one, since
// the same taker may miss again and again.
func (p *pool) want(class int) {
	if p.stopped || p.wanted[class] >= min(len(p.classes[class])+1, maxWanted) ||
		p.bytes+classSize(class) > p.limit || time.Now().Before(p.resume) {
		return
	}
	p.wanted[class]++
	p.bytes += classSize(class)
	if !p.tended {
		p.tended = true
		p.tender.Go(p.tend)
	}
	p.kick()
}

func (p *pool) kick() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// search returns the place in byAddress of the first block that ends after buf starts.
// It needs the lock.
func (p *pool) search(buf []byte) int {
	i, _ := slices.BinarySearchFunc(p.byAddress, verbs.Address(buf), func(b *pooled, address uint64) int {
		return cmp.Compare(verbs.Address(b.Data)+uint64(len(b.Data))-1, address)
	})
	return i
}

// find returns the block in which buf lies, if any. The caller must have a reference to that.
func (p *pool) find(buf []byte) block {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := p.search(buf)
	if i == len(p.byAddress) || verbs.Address(p.byAddress[i].Data) > verbs.Address(buf) {
		return block{}
	}
	return p.byAddress[i].block
}

// tend makes and frees blocks, until the pool is empty or stopped.
func (p *pool) tend() {
	ticker := time.NewTicker(shrinkPeriod)
	defer ticker.Stop()
	for tended := true; tended; {
		select {
		case <-p.wake:
			p.grow()
		case <-ticker.C:
			p.trim()
		}
		p.mu.Lock()
		p.tended = !p.stopped && p.bytes > 0
		tended = p.tended
		p.mu.Unlock()
	}
}

// grow makes one block of each class that wants any.
func (p *pool) grow() {
	for class := range blockClasses {
		p.mu.Lock()
		wanted := p.wanted[class] > 0 && !p.stopped
		p.mu.Unlock()
		if wanted {
			p.add(class, p.newBlock(classSize(class)))
			p.kick()
		}
	}
}

func (p *pool) newBlock(size int) *pooled {
	b := buffer.Map(size)
	if b == nil {
		return nil
	}
	registered, err := p.domain.register(b.Data, verbs.Address(b.Data), verbs.LocalWrite)
	if err != nil {
		b.Release()
		return nil
	}
	return &pooled{block: block{b, registered.LocalKey()}, region: registered}
}

// add is given nil if the block could not be made.
func (p *pool) add(class int, b *pooled) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wanted[class]--
	if b == nil {
		p.bytes -= classSize(class)
		p.resume = time.Now().Add(sectionPause)
		return
	}
	p.classes[class] = append(p.classes[class], b)
	p.byAddress = slices.Insert(p.byAddress, p.search(b.Data), b)
}

// trim frees the blocks that nobody has had since its last call.
func (p *pool) trim() {
	p.drop(func(b *pooled) bool {
		wasIdle := b.idle
		b.idle = !b.Shared()
		return wasIdle && b.idle
	})
}

// drop calls unwanted once for each block, with the lock.
func (p *pool) drop(unwanted func(*pooled) bool) {
	dropped := map[*pooled]bool{}
	p.mu.Lock()
	for _, b := range p.byAddress {
		goes := unwanted(b)
		if goes {
			dropped[b] = true
			p.bytes -= len(b.Data)
		}
	}
	isDropped := func(b *pooled) bool { return dropped[b] }
	p.byAddress = slices.DeleteFunc(p.byAddress, isDropped)
	for class := range p.classes {
		p.classes[class] = slices.DeleteFunc(p.classes[class], isDropped)
	}
	p.mu.Unlock()
	for b := range dropped {
		_ = b.region.Close() // only a device that is gone fails
		b.Release()
	}
}

// stop returns when no block is being made, or will be.
func (p *pool) stop() {
	p.mu.Lock()
	p.stopped = true
	p.mu.Unlock()
	p.kick()
	p.tender.Wait()
}

// close is for the domain's last holder.
func (p *pool) close() { p.drop(func(*pooled) bool { return true }) }
