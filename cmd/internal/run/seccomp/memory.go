//go:build linux && !gords_portable

package seccomp

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Span is a range of a thread's memory. It has the layout of struct iovec.
type Span struct{ Addr, Len uint64 }

func (s Span) end() uint64 { return s.Addr + s.Len }

// maxSpans is how many the kernel takes in one call.
const maxSpans = 1024

// Read fills buf from the thread's memory, or fails with EFAULT. What it read
// counts only after a [Call.Check].
func (c *Call) Read(buf []byte, from ...Span) error {
	if len(from) == 1 && c.ahead.serve(buf, from[0].Addr) {
		return nil
	}
	return c.copy(unix.SYS_PROCESS_VM_READV, buf, from)
}

// Write stores buf in the thread's memory, if the thread still waits. Like the
// thread itself, it fails with EFAULT where that is not writable.
func (c *Call) Write(buf []byte, to ...Span) error {
	if err := c.Check(); err != nil {
		return err
	}
	return c.copy(unix.SYS_PROCESS_VM_WRITEV, buf, to)
}

func (c *Call) copy(trap uintptr, buf []byte, spans []Span) error {
	for len(buf) > 0 {
		if len(spans) == 0 {
			return unix.EFAULT
		}
		step := spans[:min(len(spans), maxSpans)]
		var size uint64
		for _, s := range step {
			size += s.Len
		}
		local := unix.Iovec{Base: &buf[0], Len: min(size, uint64(len(buf)))}
		// It waits for page faults, so it must leave Go's processor to others.
		n, _, errno := unix.Syscall6(trap, uintptr(c.tid), uintptr(unsafe.Pointer(&local)), 1,
			uintptr(unsafe.Pointer(&step[0])), uintptr(len(step)), 0)
		switch {
		case errno == unix.ESRCH:
			return ErrGone
		case errno == unix.EPERM:
			return unix.EACCES
		case errno != 0 || uint64(n) < local.Len:
			return unix.EFAULT
		}
		buf, spans = buf[n:], spans[len(step):]
	}
	return nil
}

// Pattern remembers where a kind of call had its arguments. A program that makes
// it in a loop has them there again, so that one read can fetch a header and all
// that it points to. The zero value remembers nothing.
type Pattern struct{ spans []Span }

const (
	maxPatternSpans = 6
	maxAheadSpan    = 2048
	// Copying a gap of this size costs less than looking up a page again.
	maxGap = 512
)

// readAhead is the memory that was fetched for a call before it was asked for.
type readAhead struct {
	spans []Span
	data  []byte
	// asked is what the call has read, and missed says that some was not in data.
	asked  []Span
	missed bool
}

func (r *readAhead) reset() {
	r.spans, r.asked, r.missed = nil, r.asked[:0], false
}

func (r *readAhead) serve(buf []byte, addr uint64) bool {
	want := Span{addr, uint64(len(buf))}
	if want.Len == 0 || want.Len > maxAheadSpan || want.end() < addr {
		return false
	}
	if len(r.asked) < maxPatternSpans {
		r.asked = append(r.asked, want)
	}
	data := r.data
	for _, s := range r.spans {
		if s.Addr <= addr && want.end() <= s.end() {
			copy(buf, data[addr-s.Addr:])
			return true
		}
		data = data[s.Len:]
	}
	r.missed = true
	return false
}

// ReadAhead fetches the memory of p, if that holds the given address. Until
// [Call.Remember], reads may be served from that copy.
func (c *Call) ReadAhead(p *Pattern, addr uint64) {
	r := &c.ahead
	r.reset()
	size, known := 0, false
	for _, s := range p.spans {
		size, known = size+int(s.Len), known || s.Addr <= addr && addr < s.end()
	}
	r.data = slices.Grow(r.data[:0], size)[:size]
	if known && c.copy(unix.SYS_PROCESS_VM_READV, r.data, p.spans) == nil {
		r.spans = p.spans
	}
}

// Remember updates p with what the call has read since [Call.ReadAhead].
func (c *Call) Remember(p *Pattern) {
	r := &c.ahead
	if r.missed {
		p.spans = p.spans[:0]
		slices.SortFunc(r.asked, func(a, b Span) int { return int(int64(a.Addr - b.Addr)) })
		for _, s := range r.asked {
			if last := len(p.spans) - 1; last >= 0 && s.Addr-p.spans[last].Addr <= p.spans[last].Len+maxGap {
				p.spans[last].Len = max(p.spans[last].end(), s.end()) - p.spans[last].Addr
			} else {
				p.spans = append(p.spans, s)
			}
		}
	}
	r.reset()
}
