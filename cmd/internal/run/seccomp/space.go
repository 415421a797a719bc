//go:build linux && !gords_portable

package seccomp

import (
	"bufio"
	"bytes"
	"cmp"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// Memory is some spans of a process, end to end, for use after the call that named them.
//
// It goes through /proc and not by pid, which would lead to another program after
// an exec, or once the pid is reused. Here those fail with [ErrGone].
type Memory struct {
	fd    int
	spans []Span
}

// OpenMemory fails with EFAULT unless the thread may write to all the spans, of
// which none is empty. It touches none of them.
func (c *Call) OpenMemory(spans ...Span) (Memory, error) {
	if err := c.checkWritable(spans); err != nil {
		return Memory{}, err
	}
	fd, err := unix.Open(c.proc("mem"), unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return Memory{}, err
	}
	if err := c.Check(); err != nil {
		unix.Close(fd)
		return Memory{}, err
	}
	return Memory{fd, spans}, nil
}

// checkWritable asks the list of mappings, since /proc ignores the protection of pages.
func (c *Call) checkWritable(spans []Span) error {
	maps, err := os.Open(c.proc("maps"))
	if err != nil {
		return err
	}
	defer maps.Close()
	lines := bufio.NewScanner(maps)
	var mapped Span
	for _, s := range slices.SortedFunc(slices.Values(spans), func(a, b Span) int { return cmp.Compare(a.Addr, b.Addr) }) {
		if s.end() < s.Addr {
			return unix.EFAULT
		}
		for mapped.end() < s.end() && lines.Scan() {
			next, writable := parseMapping(lines.Bytes())
			switch {
			case !writable:
			case next.Addr == mapped.end():
				mapped.Len += next.Len
			default:
				mapped = next
			}
		}
		if s.Addr < mapped.Addr || mapped.end() < s.end() {
			return unix.EFAULT
		}
	}
	return nil
}

// parseMapping reads a line such as "7f00-7f80 rw-p ...".
func parseMapping(line []byte) (s Span, writable bool) {
	first, rest, _ := bytes.Cut(line, []byte("-"))
	last, rights, _ := bytes.Cut(rest, []byte(" "))
	start, _ := strconv.ParseUint(string(first), 16, 64) // the kernel wrote both
	end, _ := strconv.ParseUint(string(last), 16, 64)
	return Span{start, end - start}, len(rights) > 1 && rights[1] == 'w'
}

// ReadAt implements [io.ReaderAt].
func (m Memory) ReadAt(buf []byte, offset int64) (int, error) {
	return m.copy(unix.Pread, buf, uint64(offset))
}

// WriteAt implements [io.WriterAt].
func (m Memory) WriteAt(buf []byte, offset int64) (int, error) {
	return m.copy(unix.Pwrite, buf, uint64(offset))
}

func (m Memory) copy(transfer func(int, []byte, int64) (int, error), buf []byte, offset uint64) (done int, err error) {
	for _, s := range m.spans {
		if offset >= s.Len {
			offset -= s.Len
			continue
		}
		part := buf[done:min(uint64(len(buf)), uint64(done)+s.Len-offset)]
		switch n, err := transfer(m.fd, part, int64(s.Addr+offset)); {
		case n == len(part):
		case n == 0 && err == nil:
			return done, ErrGone
		default:
			return done, unix.EFAULT
		}
		done, offset = done+len(part), 0
		if done == len(buf) {
			return done, nil
		}
	}
	return done, unix.EFAULT
}

// Close releases the memory.
func (m Memory) Close() error { return unix.Close(m.fd) }
