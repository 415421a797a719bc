//go:build linux && !gords_portable

package emulate

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/rds"
)

// Control messages of linux/rds.h.
const (
	cmsgRDMAArgs           = 1
	cmsgRDMADest           = 2
	cmsgRDMAMap            = 3
	cmsgRDMAStatus         = 4
	cmsgCongestionUpdate   = 5
	cmsgFetchAdd           = 6
	cmsgCompareSwap        = 7
	cmsgMaskedFetchAdd     = 8
	cmsgMaskedCompareSwap  = 9
	cmsgLatency            = 11
	cmsgZeroCopyCookie     = 12
	cmsgZeroCopyCompletion = 13
)

// maxMessage is Linux's limit for a datagram and for an RDMA operation.
const maxMessage = 1 << 20

func (s *socket) sendto(c *call) (int, error) {
	c.header.plain(c.Arg(1), c.Arg(2))
	if c.Arg(4) != 0 {
		if size := c.Int(5); size < 0 || size > maxName {
			return 0, unix.EINVAL
		}
		c.header.name = spanOf(c.Arg(4), c.Int(5))
	}
	c.ReadAhead(&s.sendPattern, c.Arg(1))
	defer c.Remember(&s.sendPattern)
	return s.send(c, c.Int(3))
}

func (s *socket) sendmsg(c *call) (int, error) { return s.sendMessage(c, c.Int(2)) }

func (s *socket) sendMessage(c *call, flags int) (int, error) {
	c.ReadAhead(&s.sendPattern, c.Arg(1))
	defer c.Remember(&s.sendPattern)
	if err := c.header.readWithVector(c, c.Arg(1)); err != nil {
		return 0, err
	}
	return s.send(c, flags)
}

// sendmmsg takes one message. Linux marks all but the last with MSG_BATCH, which
// its RDS refuses.
func (s *socket) sendmmsg(c *call) (int, error) {
	switch count := batchLength(c); {
	case count == 0:
		return 0, nil
	case count > 1:
		return 0, s.emulator.unsupported(unix.EOPNOTSUPP, "sendmmsg with several messages")
	}
	n, err := s.sendMessage(c, c.Int(3))
	if err != nil {
		return 0, err
	}
	return 1, c.storeInt(c.Arg(1)+batchResultOffset, n)
}

// send sends what c.header describes.
func (s *socket) send(c *call, flags int) (int, error) {
	h := &c.header
	s.lastSender.thread, s.lastSender.fd = c.Thread(), c.fd
	s.hinted = false
	if other := flags &^ (unix.MSG_DONTWAIT | unix.MSG_ZEROCOPY); other != 0 {
		return 0, s.emulator.unsupported(unix.EOPNOTSUPP, fmt.Sprintf("a send with the flags %#x", other))
	}
	to, err := s.destination(c)
	if err != nil {
		return 0, err
	}
	if h.size > uint64(min(maxMessage, s.sendBuffer)) {
		return 0, unix.EMSGSIZE
	}
	asked, err := s.readRequests(c, flags)
	if err != nil {
		return 0, err
	}
	m := outgoing{Message: rds.Message{Addr: to, Data: c.scratch(int(h.size))}}
	if err := c.Read(m.Data, h.data...); err != nil {
		return 0, err
	}
	if err := c.Check(); err != nil {
		return 0, err
	}

	if err = s.admits(to); err == nil {
		if err = s.prepareRDMA(c, &asked, &m); err == nil {
			err = s.submit(&m)
		}
		if err != nil {
			s.undoRDMA(&m)
		}
	}
	if err != nil && !errors.Is(err, errFull) {
		s.revokeApprovals()
	}
	switch {
	case errors.Is(err, errFull):
		return 0, s.block(c, flags, noRoom)
	case errors.Is(err, unix.ENOBUFS):
		s.startNotifications()
		if err = s.block(c, flags, congestion); !errors.Is(err, errWait) {
			s.refused |= congestionBit(to.Port)
		}
		return 0, err
	case errors.Is(err, unix.EOPNOTSUPP):
		s.emulator.remark(s.emulator.log.Warn, err.Error()) // Linux would have sent it
		return 0, err
	case err != nil:
		return 0, err
	}
	if s.accepted == 0 {
		s.noteSlowness()
	}
	s.accepted += headerSize + len(m.Data)
	if asked.zeroCopy != nil { // the payload is copied, so its memory is free at once
		s.released = append(s.released, native.Uint32(asked.zeroCopy))
		s.news = true
	}
	return int(h.size), nil
}

func (s *socket) destination(c *call) (rds.Addr, error) {
	to := s.peer
	if name := c.header.name; name.Len > 0 {
		b, err := c.peek(name.Addr, int(min(name.Len, maxName)))
		if err == nil {
			to, err = parseAddress(b, usualErrors)
		}
		if err != nil {
			return to, err
		}
	}
	switch {
	case s.port == nil || !to.IP.IsValid():
		return to, unix.ENOTCONN
	case to.IP.Is4() != s.port.Addr().IP.Is4():
		return to, unix.EOPNOTSUPP
	}
	return to, nil
}

// requests holds the bodies of a send's control messages, or nil for those that it lacks.
type requests struct {
	operation, atomic, cookie, mapping, zeroCopy []byte
	atomicKind                                   int32
}

func (s *socket) readRequests(c *call, flags int) (r requests, err error) {
	messages, err := c.header.readControl(c)
	if err != nil {
		return r, err
	}
	for _, m := range messages {
		if m.Header.Level != unix.SOL_RDS {
			continue
		}
		var body *[]byte
		var size int
		switch m.Header.Type {
		case cmsgRDMAArgs:
			body, size = &r.operation, sizeofRDMAArgs
		case cmsgFetchAdd, cmsgCompareSwap, cmsgMaskedFetchAdd, cmsgMaskedCompareSwap:
			body, size, r.atomicKind = &r.atomic, sizeofAtomicArgs, m.Header.Type
		case cmsgRDMADest:
			body, size = &r.cookie, 8
		case cmsgRDMAMap:
			body, size = &r.mapping, sizeofRegionArgs
		case cmsgZeroCopyCookie:
			body, size = &r.zeroCopy, 4
		default:
			return r, s.emulator.unsupported(unix.EINVAL, fmt.Sprintf("control message %d", m.Header.Type))
		}
		if *body != nil || len(m.Data) < size {
			return r, unix.EINVAL
		}
		*body = m.Data
	}
	switch {
	case (r.operation != nil || r.atomic != nil) && (r.cookie != nil || r.mapping != nil || r.zeroCopy != nil),
		r.cookie != nil && r.mapping != nil,
		(r.zeroCopy != nil) != (s.zeroCopy && flags&unix.MSG_ZEROCOPY != 0):
		return r, unix.EINVAL
	}
	return r, nil
}

// submit gives a message to the port, or else to a backlog.
func (s *socket) submit(m *outgoing) error {
	switch {
	case m.atomic != nil:
		s.postponeAtomic(m)
		return nil
	case m.read != nil:
		s.postponeRead(m)
		return nil
	case s.backlogs[m.Addr] != nil:
		s.postpone(m, false)
		return nil
	}
	m.Flags |= rds.DontWait
	err := s.port.SendMsg(context.Background(), &m.Message)
	if errors.Is(err, unix.EAGAIN) {
		s.postpone(m, true)
		return nil
	}
	return err
}
