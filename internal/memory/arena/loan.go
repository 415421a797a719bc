package arena

import (
	"bytes"
	"fmt"
	"sync"
	"syscall"

	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// Place is where a node finds lent memory. Its Arena is nil if that is in no file.
type Place struct {
	Arena        *Arena
	Offset, Size int
	// Copied means that this is the place of a copy.
	Copied bool
}

// Loan is a region, or the local memory of an operation. Its lender's lock guards it,
// unless it is from LendLocal and so has one user at a time.
type Loan struct {
	lender   *Lender
	id       uint64 // of a remote node's operation
	writable bool   // by the node
	parts    []*part

	isRegion bool
	region   Region
	serial   uint64
	// lease is held by [Lender.Execute], which makes it.
	lease *lease.Lease

	// These are written with the allocator's lock too.
	cookie mr.Cookie
	// detached means that its memory is the program's again, and revoked that the
	// node may still be using the pages that it had.
	detached, revoked bool
	// moved means that some of its pages have become private with those of a revoked
	// loan. The allocator's lock alone guards it, until the loan is detached.
	moved bool
}

// part is one buffer of a loan.
type part struct {
	loan *Loan
	buf  []byte
	// copy, unless it is nil, is what the node has in its place, and filled says that it has had buf's content.
	copy   []byte
	filled bool

	// The allocator's lock guards the rest. arena is nil unless buf is from Alloc, and
	// the span is what the node sees of that. The links are those of its block's list.
	arena *Arena
	span
	block      int
	prev, next *part
	left       []leftPages
}

// leftPages is what a part had of pages that have become private, and their content then.
type leftPages struct {
	span
	content []byte
}

var (
	spareLoans = sync.Pool{New: func() any { return new(Loan) }}
	spareParts = sync.Pool{New: func() any { return new(part) }}
)

func newLoan(r *Lender, writable bool) *Loan {
	l := spareLoans.Get().(*Loan)
	l.lender, l.writable = r, writable
	return l
}

// add gives a buffer that is in no file a copy, if mayCopy is set.
func (l *Loan) add(buf []byte, mayCopy bool) (Place, error) {
	a, offset, ours := locate(buf)
	if len(buf) == 0 || !ours && !mayCopy {
		return Place{}, nil
	}
	p := spareParts.Get().(*part)
	p.loan, p.buf = l, buf
	l.parts = append(l.parts, p)
	if ours {
		if err := p.enter(a, span{offset, offset + len(buf)}); err != nil {
			return Place{}, err
		}
		if !p.empty() {
			return Place{a, offset, len(buf), false}, nil
		}
	}
	if !mayCopy {
		return Place{}, nil
	}
	var err error
	p.copy, err = alloc(len(buf), true)
	if err != nil {
		return Place{}, err
	}
	a, offset, _ = locate(p.copy)
	return Place{a, offset, len(buf), true}, nil
}

// enter keeps the block that holds s from being reused.
func (p *part) enter(a *Arena, s span) error {
	mu.Lock()
	defer mu.Unlock()
	block, allocated := a.blockAt(s.start)
	if !allocated {
		return fmt.Errorf("lend a buffer that has been freed: %w (keep it until its last use)", syscall.EFAULT)
	}
	p.arena, p.block, p.next = a, block, a.parts[block]
	if p.next != nil {
		p.next.prev = p
	}
	a.parts[block] = p
	if a.shares(s) || !p.loan.lender.Remote {
		p.span = s
	}
	return nil
}

// leave needs mu.
func (p *part) leave() {
	if a, offset, ok := locate(p.copy); ok {
		a.give(offset)
	}
	a := p.arena
	if a == nil {
		return
	}
	if p.next != nil {
		p.next.prev = p.prev
	}
	switch {
	case p.prev != nil:
		p.prev.next = p.next
	case p.next != nil:
		a.parts[p.block] = p.next
	default:
		delete(a.parts, p.block)
		if a.freed[p.block] {
			delete(a.freed, p.block)
			a.give(p.block)
		}
	}
}

func (l *Loan) fill() {
	for _, p := range l.parts {
		if p.copy != nil {
			copy(p.copy, p.buf)
			p.filled = true
		}
	}
}

func (l *Loan) setCookie(cookie mr.Cookie) {
	if len(l.parts) == 0 { // the allocator does not know it
		l.cookie = cookie
		return
	}
	mu.Lock()
	defer mu.Unlock()
	l.cookie = cookie
	if l.moved {
		l.reportIfLost()
	}
}

// allows checks again what the node has, since that may be in another process.
func (l *Loan) allows(op *lease.Operation) bool {
	size := uint64(l.region.Size)
	aligned := op.Kind != mr.RemoteAtomic || (uint64(address(l.region.Data))+op.Offset)%lease.WordSize == 0
	return aligned && op.Kind&^l.region.Access == 0 && op.Offset <= size && uint64(op.Size()) <= size-op.Offset
}

// close returns when Execute has let go of a region for good.
func (l *Loan) close() {
	if l.lease != nil {
		l.lease.Revoke()
	}
	if memory := l.region.Memory; memory != nil {
		l.region.Memory = nil
		memory.Release()
	}
}

func (l *Loan) copiesBack() bool { return l.writable && !l.revoked }

// detach has unshare pass the loan over from now on.
func (l *Loan) detach() {
	mu.Lock()
	defer mu.Unlock()
	l.markDetached()
}

// markDetached needs mu.
func (l *Loan) markDetached() {
	if l.moved && l.isRegion && !l.detached {
		l.lender.countMoved(-1)
	}
	l.detached = true
}

// copyBack gives the program what the node has had in place of its memory. That is never
// so for a long-lived region, whose owner may have written to it meanwhile.
func (l *Loan) copyBack() {
	for _, p := range l.parts {
		if p.filled {
			copy(p.buf, p.copy)
		}
		for _, left := range p.left {
			if file := p.arena.file[left.start:left.end]; !bytes.Equal(file, left.content) && (!l.isRegion || l.deviceOnce()) {
				copy(p.arena.memory[left.start:left.end], file)
			}
		}
	}
}

func (l *Loan) deviceOnce() bool { return l.cookie.Domain() != 0 && l.region.UseOnce }

// release ends a loan that is no longer on record.
func (l *Loan) release(copyBack bool) {
	if len(l.parts) > 0 {
		mu.Lock()
		l.markDetached()
		if copyBack && (l.moved || l.lender.Remote) {
			mu.Unlock()
			l.copyBack()
			mu.Lock()
		}
		for _, p := range l.parts {
			p.leave()
			*p = part{}
			spareParts.Put(p)
		}
		mu.Unlock()
	}
	clear(l.parts)
	*l = Loan{parts: l.parts[:0]}
	spareLoans.Put(l)
}

// move is for a part some of whose pages, s, are about to become private. It needs mu.
//
// A remote node passes operations on such a region to Execute from then on. But it goes on
// using the old pages for an operation of the program, as any device does. What those write
// there is copied at the end or, where that could undo the program's writes, the region is lost.
func (p *part) move(s span) {
	l := p.loan
	if l.writable && (l.lender.Remote || p.arena.held || l.isRegion) {
		p.left = append(p.left, leftPages{s, bytes.Clone(p.arena.file[s.start:s.end])})
	}
	if l.moved {
		return
	}
	l.moved = true
	if l.isRegion {
		l.lender.countMoved(1)
		l.reportIfLost()
	}
}

// reportIfLost needs mu.
func (l *Loan) reportIfLost() {
	if l.cookie.Domain() != 0 && !l.region.UseOnce {
		go l.lender.Lost(l.cookie)
	}
}

// countMoved needs mu.
func (r *Lender) countMoved(change int) {
	r.movedRegions += change
	if r.Moved != nil {
		r.Moved(r.movedRegions > 0)
	}
}

// recall names a region, or a lender's operations, to Free, which holds no lock when it acts.
type recall struct {
	lender *Lender
	region bool
	cookie mr.Cookie
}

func (c recall) do() {
	if c.region {
		c.lender.RecallRegion(c.cookie)
	} else {
		c.lender.RecallOperations()
	}
}

// Address returns that of a region's memory, as far as its alignment goes.
func (r *Region) Address() uintptr { return address(r.Data) }
