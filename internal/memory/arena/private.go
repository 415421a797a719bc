package arena

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"unsafe"
)

// Another process cannot be made to unmap a file, nor a device to unpin its pages.
// So the program leaves them those pages and gives itself new ones at the same
// addresses: it maps the range privately and has the kernel copy each page. No
// write of another thread is lost on the way. The way back has no such atomic
// step, so pages stay private until their buffer is freed.

// span is a range of offsets in an arena.
type span struct{ start, end int }

func (s span) empty() bool { return s.start >= s.end }

func (s span) intersect(t span) span { return span{max(s.start, t.start), min(s.end, t.end)} }

// pages returns the pages that s touches.
func (s span) pages() span {
	mask := os.Getpagesize() - 1
	return span{s.start &^ mask, (s.end + mask) &^ mask}
}

// without returns the parts of s that none of the ordered spans covers.
func (s span) without(spans []span) (rest []span) {
	for _, t := range spans {
		if s.intersect(t).empty() {
			continue
		}
		if s.start < t.start {
			rest = append(rest, span{s.start, t.start})
		}
		s.start = t.end
	}
	if !s.empty() {
		rest = append(rest, s)
	}
	return rest
}

func (a *Arena) privateSpans() []span {
	if spans := a.private.Load(); spans != nil {
		return *spans
	}
	return nil
}

// shares reports whether all of s shows the file.
func (a *Arena) shares(s span) bool {
	spans := a.privateSpans()
	i, _ := slices.BinarySearchFunc(spans, s.start+1, func(t span, offset int) int { return cmp.Compare(t.end, offset) })
	return i == len(spans) || spans[i].start >= s.end
}

// unshare makes the pages of s private. It needs mu.
func (a *Arena) unshare(s span) (err error) {
	if a.file == nil {
		if a.file, err = Map(a.Descriptor); err != nil {
			return err
		}
	}
	for _, pages := range s.pages().without(a.privateSpans()) {
		a.moveParts(pages)
		if err := a.remap(pages, true); err != nil {
			return fmt.Errorf("take back %d bytes of shared memory: %w", pages.end-pages.start, err)
		}
		for offset := pages.start; offset < pages.end; offset += os.Getpagesize() {
			atomic.AddUint32((*uint32)(unsafe.Pointer(&a.memory[offset])), 0)
		}
		spans := append(slices.Clone(a.privateSpans()), pages)
		slices.SortFunc(spans, func(s, t span) int { return cmp.Compare(s.start, t.start) })
		a.private.Store(&spans)
	}
	return nil
}

// moveParts tells the live loans of pages that those are about to become private. It needs mu.
func (a *Arena) moveParts(pages span) {
	for _, first := range a.parts {
		for p := first; p != nil; p = p.next {
			if s := p.intersect(pages); !p.loan.detached && !s.empty() {
				p.move(s)
			}
		}
	}
}

// reshare has a block that nobody uses show the file again, and reports whether
// all of it does. A held arena may have registered its private pages. It needs mu.
func (a *Arena) reshare(block span) bool {
	if a.shares(block) {
		return true
	}
	if a.held || block != block.pages() || a.remap(block, false) != nil {
		return false
	}
	var spans []span
	for _, s := range a.privateSpans() {
		spans = append(spans, s.without([]span{block})...)
	}
	a.private.Store(&spans)
	return true
}
