//go:build linux && !gords_portable

package emulate

import (
	"time"

	"golang.org/x/sys/unix"
)

func (s *socket) read(c *call) (int, error) {
	c.header.plain(c.Arg(1), c.Arg(2))
	return s.readInto(c)
}

func (s *socket) readv(c *call) (int, error) {
	h := &c.header
	if *h = (header{vector: span{Addr: c.Arg(1), Len: c.Arg(2)}, data: h.data[:0]}); h.vector.Len > maxSegments {
		return 0, unix.EINVAL
	}
	if err := h.readVector(c); err != nil {
		return 0, err
	}
	return s.readInto(c)
}

func (s *socket) readInto(c *call) (int, error) {
	if c.header.size == 0 {
		return 0, nil
	}
	r, err := s.receive(c, 0)
	return r.result, err
}

func (s *socket) recvfrom(c *call) (int, error) {
	c.header.plain(c.Arg(1), c.Arg(2))
	r, err := s.receive(c, c.Int(3))
	if err == nil && c.Arg(4) != 0 {
		err = c.storeName(c.Arg(4), c.Arg(5), r.name)
	}
	return r.result, err
}

func (s *socket) recvmsg(c *call) (int, error) { return s.receiveMessage(c, c.Arg(1), c.Int(2)) }

func (s *socket) receiveMessage(c *call, addr uint64, flags int) (int, error) {
	c.ReadAhead(&s.receivePattern, addr)
	err := c.header.readWithVector(c, addr)
	c.Remember(&s.receivePattern)
	if err != nil {
		return 0, err
	}
	r, err := s.receive(c, flags)
	return r.result, err
}

// recvmmsg looks at its timeout only after each message, as Linux does.
func (s *socket) recvmmsg(c *call) (int, error) {
	timeout := c.Arg(4)
	if timeout != 0 && c.batchEnd.IsZero() {
		b, err := c.peek(timeout, 16)
		if err != nil {
			return 0, err
		}
		seconds, nanoseconds := int64(native.Uint64(b)), native.Uint64(b[8:])
		if seconds < 0 || nanoseconds >= uint64(time.Second) {
			return 0, unix.EINVAL
		}
		c.batchEnd = time.Now().Add(duration(seconds, int64(nanoseconds)))
	}
	for left := time.Duration(1); left > 0 && uint64(c.done) < uint64(uint32(c.Arg(2))); {
		entry, flags := c.Arg(1)+uint64(c.done)*sizeofBatchEntry, c.Int(3)
		if c.done > 0 && flags&unix.MSG_WAITFORONE != 0 {
			flags |= unix.MSG_DONTWAIT
		}
		n, err := s.receiveMessage(c, entry, flags)
		if err == nil {
			err = c.storeInt(entry+batchResultOffset, n)
		}
		if err != nil {
			return 0, err
		}
		c.done, c.since = c.done+1, time.Now()
		if timeout != 0 {
			left = max(time.Until(c.batchEnd), 0)
			if err := c.store(timeout, appendTime(nil, int64(left), time.Nanosecond)); err != nil {
				return 0, err
			}
		}
	}
	return c.done, nil
}

// receipt is what one receive gives the program.
type receipt struct {
	result, flags int
	name          []byte
	control       controlWriter
}

// receive gives the program its next input, at the places in c.header.
func (s *socket) receive(c *call, flags int) (r receipt, err error) {
	r.control.room = c.header.control.Len
	if c.header.control.Addr == 0 {
		r.control.room = 0
	}
	if flags&unix.MSG_OOB != 0 {
		return r, c.deliver(&r, nil)
	}
	if flags&unix.MSG_ERRQUEUE != 0 {
		return r, unix.EAGAIN
	}
	if s.reader == unknownReader {
		s.noteSlowness()
	}
	s.receives = s.receives || flags&unix.MSG_PEEK == 0
	s.recallInput()
	if s.queues != nil && s.queues.HasRemovers() {
		_ = s.repairTokens(c) // else the next call does it
	}
	if s.exposed {
		if err := s.withdrawTokens(c); err != nil {
			return r, err
		}
	}
	s.reader, s.hinted = trappedReader, false
	s.refreshHead()
	kind, count := s.next(), 0
	switch kind {
	case completions:
		count = s.putCompletions(&r.control)
	case congestionUpdate:
		r.control.put(unix.SOL_RDS, cmsgCongestionUpdate, native.AppendUint64(nil, s.cleared))
	case failure:
		err = s.headError
		s.consume(failure, 1)
		return r, err
	case datagram:
		return r, s.receiveDatagram(c, flags, &r)
	default: // cookies alone do not end a wait
		if err = s.block(c, flags, noInput); err != unix.EAGAIN { //nolint:errorlint // it is bare
			return r, err
		}
		if count = s.putCookies(&r.control); count == 0 {
			return r, err
		}
	}
	if err = c.deliver(&r, nil); err == nil {
		s.consume(kind, count)
	}
	return r, err
}

func (s *socket) receiveDatagram(c *call, flags int, r *receipt) error {
	size := s.first().Size
	payload := c.scratch(int(min(uint64(size), c.header.size)))
	if err := s.peekDatagram(payload); err != nil {
		return err
	}
	if r.result = len(payload); len(payload) < size {
		r.flags = unix.MSG_TRUNC
		if flags&unix.MSG_TRUNC != 0 {
			r.result = size
		}
	}
	r.name = appendAddress(c.source[:0], s.first().Addr)
	s.putAncillary(&r.control)
	reported := s.putCookies(&r.control)

	err := c.deliver(r, payload)
	// Linux keeps the datagram only if the fault is in the payload's buffer.
	if err != nil && (c.Check() != nil || c.Write(payload, c.header.appendFirst(nil, len(payload))...) != nil) {
		return err
	}
	s.consume(cookies, reported)
	if flags&unix.MSG_PEEK == 0 {
		s.consume(datagram, 1)
	}
	return err
}

// deliver stores a payload, which is in c's scratch buffer, and all that a msghdr
// takes of a receipt, in one write.
func (c *call) deliver(r *receipt, payload []byte) error {
	h := &c.header
	out, places := c.buffer[:len(payload)], h.appendFirst(c.places[:0], len(payload))
	place := func(addr uint64, value []byte) {
		if len(value) > 0 {
			out, places = append(out, value...), append(places, spanOf(addr, len(value)))
		}
	}
	if h.addr != 0 {
		var words [12]byte
		place(h.name.Addr, r.name[:min(h.name.Len, uint64(len(r.name)))])
		if h.name.Addr != 0 && h.name.Len != uint64(len(r.name)) {
			place(h.addr+nameLengthOffset, native.AppendUint32(words[:0], uint32(len(r.name))))
		}
		place(h.control.Addr, r.control.data)
		if r.control.truncated {
			r.flags |= unix.MSG_CTRUNC
		}
		place(h.addr+controlLengthOffset, native.AppendUint32(native.AppendUint64(words[:0], uint64(len(r.control.data))), uint32(r.flags)))
	}
	c.buffer, c.places = out, places
	return c.Write(out, places...)
}

// duration is for a valid timespec. Over a century counts as one.
func duration(seconds, nanoseconds int64) time.Duration {
	const century = 100 * 365 * 24 * 3600
	return time.Duration(min(seconds, century))*time.Second + time.Duration(nanoseconds)
}

// appendTime appends a timespec or a timeval, by the unit of its fraction.
func appendTime(b []byte, nanoseconds int64, unit time.Duration) []byte {
	t := time.Duration(nanoseconds)
	return native.AppendUint64(native.AppendUint64(b, uint64(t/time.Second)), uint64(t%time.Second/unit))
}
