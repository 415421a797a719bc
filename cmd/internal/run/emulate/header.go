//go:build linux && !gords_portable

package emulate

import (
	"math"

	"golang.org/x/sys/unix"
)

// Offsets in struct msghdr, and in the struct mmsghdr that starts with one.
const (
	nameLengthOffset    = 8
	vectorOffset        = 16
	controlOffset       = 32
	controlLengthOffset = 40
	batchResultOffset   = unix.SizeofMsghdr
	sizeofBatchEntry    = 64
)

const (
	// maxSegments is UIO_MAXIOV.
	maxSegments = 1024
	// maxControl is the default of net.core.optmem_max.
	maxControl = 128 << 10
)

// header is where one send or receive has its parts in the program's memory.
type header struct {
	// addr is that of the msghdr, or 0 if the call has none.
	addr          uint64
	name, control span
	// vector is the array of iovecs, with their count as its length.
	vector span
	data   []span
	size   uint64 // of data
}

// plain describes a call that has only a buffer.
func (h *header) plain(addr, size uint64) {
	size = min(size, math.MaxInt32)
	*h = header{data: append(h.data[:0], span{Addr: addr, Len: size}), size: size}
}

// read reads a msghdr, but nothing that it points to.
func (h *header) read(c *call, addr uint64) error {
	b, err := c.peek(addr, unix.SizeofMsghdr)
	if err != nil {
		return err
	}
	*h = header{addr: addr, vector: parseSpan(b[vectorOffset:]), control: parseSpan(b[controlOffset:]), data: h.data[:0]}
	if h.name.Addr = native.Uint64(b); h.name.Addr != 0 {
		size := int32(native.Uint32(b[nameLengthOffset:]))
		if size < 0 {
			return unix.EINVAL
		}
		h.name.Len = uint64(size)
	}
	if h.vector.Len > maxSegments {
		return unix.EMSGSIZE
	}
	return nil
}

// readWithVector reads a msghdr and its iovecs.
func (h *header) readWithVector(c *call, addr uint64) error {
	if err := h.read(c, addr); err != nil {
		return err
	}
	return h.readVector(c)
}

func (h *header) readVector(c *call) error {
	b := c.scratch(int(h.vector.Len) * unix.SizeofIovec)
	if err := c.Read(b, spanOf(h.vector.Addr, len(b))); err != nil {
		return err
	}
	for ; len(b) > 0; b = b[unix.SizeofIovec:] {
		segment := parseSpan(b)
		if segment.Len > math.MaxInt64 {
			return unix.EINVAL
		}
		segment.Len = min(segment.Len, math.MaxInt32)
		h.data, h.size = append(h.data, segment), h.size+segment.Len
	}
	return nil
}

func parseSpan(b []byte) span { return span{Addr: native.Uint64(b), Len: native.Uint64(b[8:])} }

// readControl returns the control messages of a send.
func (h *header) readControl(c *call) ([]unix.SocketControlMessage, error) {
	if h.control.Len > maxControl {
		return nil, unix.ENOBUFS
	}
	control := make([]byte, h.control.Len)
	if err := c.Read(control, h.control); err != nil {
		return nil, err
	}
	return unix.ParseSocketControlMessage(control)
}

// appendFirst appends the places of the first n bytes of data.
func (h *header) appendFirst(places []span, n int) []span {
	for left, i := uint64(n), 0; left > 0; i++ {
		place := span{Addr: h.data[i].Addr, Len: min(h.data[i].Len, left)}
		places, left = append(places, place), left-place.Len
	}
	return places
}

func batchLength(c *call) uint64 { return min(uint64(uint32(c.Arg(2))), maxSegments) }

// controlWriter builds the control messages of a receive, and cuts them as Linux does.
type controlWriter struct {
	room      uint64
	data      []byte
	truncated bool
}

func (w *controlWriter) left() int { return int(min(w.room, maxControl)) - len(w.data) }

func (w *controlWriter) put(level, kind uint32, body []byte) {
	size, left := unix.CmsgLen(len(body)), w.left()
	w.truncated = w.truncated || size > left
	if left < unix.SizeofCmsghdr {
		return
	}
	end := len(w.data) + min(unix.CmsgSpace(len(body)), left)
	b := native.AppendUint64(w.data, uint64(min(size, left)))
	b = native.AppendUint32(native.AppendUint32(b, level), kind)
	w.data = append(append(b, body...), make([]byte, 8)...)[:end]
}
