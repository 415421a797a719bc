//go:build linux && !gords_portable

package emulate

import (
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
)

// native is the byte order of the program's structures.
var native = binary.NativeEndian

type span = seccomp.Span

func spanOf(addr uint64, size int) span { return span{Addr: addr, Len: uint64(size)} }

// call is a trapped system call on its way through the emulator.
type call struct {
	seccomp.Call
	progress
	// These are reused from call to call.
	header header
	small  [maxName]byte
	source [unix.SizeofSockaddrInet6]byte
	buffer []byte
	places []span
}

// progress is what a call keeps between attempts.
type progress struct {
	handle handler
	fd     int
	// borrowed is our copy of fd, or -1.
	borrowed seccomp.Borrowed
	// done counts the messages of a batch, which ends at batchEnd if that is set.
	done     int
	batchEnd time.Time
	wait
}

func (c *call) begin() { c.progress = progress{fd: c.Int(0), borrowed: -1} }

func (c *call) finish(result int, err error) {
	c.giveBack() // first, or it could outlast the program's close
	switch {
	case err == nil:
		c.Return(result)
	case c.done > 0:
		c.Return(c.done)
	case errors.Is(err, errPass):
		c.Pass()
	default:
		c.Fail(errnoOf(err))
	}
}

// borrow returns the program's end of a descriptor. The emulator cannot keep
// that between calls, or it would never see the last close.
func (c *call) borrow(d *descriptor) (fd int, err error) {
	if c.borrowed < 0 {
		c.borrowed, err = seccomp.Borrow(c.Thread(), c.fd, d.inode)
	}
	return int(c.borrowed), err
}

func (c *call) giveBack() {
	if c.borrowed >= 0 {
		c.borrowed.Close()
		c.borrowed = -1
	}
}

// scratch returns a buffer that lasts until it is asked for again.
func (c *call) scratch(size int) []byte {
	c.buffer = slices.Grow(c.buffer[:0], size)[:size]
	return c.buffer
}

// peek reads up to maxName bytes, which last until the next peek.
func (c *call) peek(addr uint64, size int) ([]byte, error) {
	return c.small[:size], c.Read(c.small[:size], spanOf(addr, size))
}

// argument is peek for a value that the emulator acts on at once.
func (c *call) argument(addr uint64, size int) ([]byte, error) {
	value, err := c.peek(addr, size)
	if err != nil {
		return value, err
	}
	return value, c.Check()
}

// length reads a socklen_t that says how much room the program has.
func (c *call) length(addr uint64) (int, error) {
	value, err := c.peek(addr, 4)
	n := int(int32(native.Uint32(value)))
	if err == nil && n < 0 {
		err = unix.EINVAL
	}
	return n, err
}

func (c *call) store(addr uint64, value []byte) error {
	return c.Write(value, spanOf(addr, len(value)))
}

func (c *call) storeInt(addr uint64, value int) error {
	return c.store(addr, native.AppendUint32(nil, uint32(value)))
}

// nonblocking reports whether the descriptor has O_NONBLOCK. If it can, it leaves
// that borrowed: as on Linux, a call keeps the socket open while it waits.
func (c *call) nonblocking(d *descriptor) (bool, error) {
	if _, err := c.borrow(d); err != nil {
		return c.Nonblocking(c.fd)
	}
	return c.borrowed.Nonblocking(), nil
}
