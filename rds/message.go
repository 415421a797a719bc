package rds

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/arena"
)

// MaxDatagram is the size in bytes of the largest datagram, and of the largest
// RDMA operation with a kernel.
const MaxDatagram = wire.MaxPayload

// Flags modify one send or receive.
type Flags uint32

const (
	// DontWait makes a call fail where it would block: with ENOBUFS if the
	// destination port is congested, and otherwise with EAGAIN.
	DontWait = Flags(endpoint.DontWait)
	// Peek makes a receive leave the datagram in the queue.
	Peek = Flags(endpoint.Peek)
	// Notify makes a send end in exactly one [Notification].
	Notify = Flags(endpoint.Notify)
	// Borrow lets a send keep Data, in place of a copy for retransmission, as
	// with [RDMA.Local]. Leave it unchanged until the message's notification, or
	// until a later Flush has completed or Close has returned. As with Linux's
	// MSG_ZEROCOPY, a copy may be made anyway. Datagrams of up to 16 KiB or with More,
	// memory from [Alloc], and sends through rdsd are still copied.
	Borrow = Flags(endpoint.Borrow)
	// Standby is for a goroutine that waits in a receive beside busier ones. It sleeps
	// and never polls, and a datagram goes first to any other receive that waits.
	Standby = Flags(endpoint.Standby)
	// Hold lets a datagram wait for [Socket.Push], Flush or Close, so that it shares a
	// write with those that follow. Like Linux's MSG_MORE it is a permission.
	Hold = Flags(endpoint.Hold)
)

// Message is one datagram to send, or the place for one to receive.
type Message struct {
	// Addr is the destination of a send; the zero value means the connected
	// peer. A receive sets it to the source.
	Addr Addr
	// Data is the payload of a send, or the buffer of a receive. A receive may
	// use all of its buffers as scratch space, and does not reslice them.
	Data []byte
	// More holds further segments that follow Data, to gather or scatter.
	More  [][]byte
	Flags Flags

	// N is the number of bytes that a receive stored.
	N int
	// Size is the length of the received datagram. If it is greater than N,
	// the rest was cut off and, unless the receive was a Peek, is lost.
	Size int
	// Time is when the received datagram arrived, if [Socket.SetTimestamps]
	// is on.
	Time time.Time

	// Cookie, if not zero, travels with the datagram. A send takes only the
	// socket's own live cookies; to pass on another's, put it in the payload.
	Cookie Cookie
	// Map makes a send register a region, store its cookie in Cookie and send
	// that. If the send fails, the region is freed again.
	Map *Region
	// RDMA is an operation that a send carries out before its datagram.
	RDMA *RDMA
	// Token comes back in the notification of a send with [Notify].
	Token uint64
	// Expiry, if not zero, makes a send fail with [ErrExpired] unless it has left by
	// then. Once it has, it is delivered like any other, however late.
	Expiry time.Time
}

func (m *Message) payload() endpoint.Payload { return endpoint.Payload{Data: m.Data, More: m.More} }

func (s *Socket) outgoing(m *Message, out *endpoint.Outgoing) {
	out.Data, out.More = m.Data, m.More
	out.To = m.Addr.socket()
	out.Flags = endpoint.Flags(m.Flags &^ Hold)
	if m.Flags&Borrow != 0 && (s.embedded == nil || arena.Holds(m.Data)) { // Free would not wait for it
		out.Flags &^= endpoint.Borrow
	}
	out.Token, out.Cookie, out.Expiry = m.Token, m.Cookie, m.Expiry
	out.Transfer = (*endpoint.Transfer)(m.RDMA)
}

func (m *Message) received(r *endpoint.Receipt) {
	m.receivedPlain(r.From.AddrPort(), r.From.ID, r.N, r.Size)
	m.Cookie = r.Cookie
	if r.Arrived != 0 {
		m.Time = time.Unix(0, r.Arrived)
	}
}

func (m *Message) receivedPlain(from netip.AddrPort, node NodeID, n, size int) {
	m.Addr.IP, m.Addr.Port, m.Addr.Node = from.Addr(), from.Port(), node
	m.N, m.Size = n, size
	m.Cookie, m.Time = 0, time.Time{}
}

// SendMsg queues one datagram. It waits while the destination port is
// congested or the send buffer is full, until ctx or the write deadline ends.
// Without [Borrow] it keeps no reference to the payload. An error means that
// nothing was queued. A datagram to port 0 is a ping: the peer's node answers it with an
// empty datagram from port 0.
func (s *Socket) SendMsg(ctx context.Context, m *Message) error {
	if m.sendsPlain() && ctx.Err() == nil {
		var sent bool
		if m.Flags&Hold != 0 && s.embedded != nil {
			sent = s.embedded.SendHeld(m.Addr.socket(), m.Data)
		} else {
			sent = s.port.SendPlain(netip.AddrPortFrom(m.Addr.IP, m.Addr.Port), m.Addr.Node, m.Data)
		}
		if sent {
			return nil
		}
	}
	if m.Map != nil {
		return s.sendMapped(ctx, m)
	}
	var out endpoint.Outgoing
	s.outgoing(m, &out)
	if err := s.port.Send(ctx, out); err != nil {
		return s.fail("write", m.Addr, err)
	}
	return nil
}

// Push sends the datagrams that wait because of [Hold].
func (s *Socket) Push() {
	if s.embedded != nil {
		s.embedded.Push()
	}
}

// Readable reports whether a datagram is in the socket's queue. Unlike a receive with
// [Peek] and [DontWait], it does not look for more on the node's links.
func (s *Socket) Readable() bool { return s.port.Readable() }

// RecvMsg takes the next datagram, and waits for one until ctx or the read
// deadline ends. A datagram larger than the buffers is no error: see
// [Message.Size].
func (s *Socket) RecvMsg(ctx context.Context, m *Message) error {
	if m.receivesPlain() && ctx.Err() == nil {
		from, node, size := s.port.RecvPlain(m.Data)
		if size >= 0 {
			m.receivedPlain(from, node, min(size, len(m.Data)), size)
			return nil
		}
	}
	receipt, err := s.port.Recv(ctx, m.payload(), endpoint.Flags(m.Flags))
	if err != nil {
		return s.fail("read", Addr{}, err)
	}
	m.received(&receipt)
	return nil
}

// batchStep is how many messages go to the port in one call.
const batchStep = 128

var (
	outgoingSteps = sync.Pool{New: func() any { return new([batchStep]endpoint.Outgoing) }}
	incomingSteps = sync.Pool{New: func() any { return new([batchStep]endpoint.Incoming) }}
)

// SendBatch queues the messages in order, each as [Socket.SendMsg] would but at
// a lower cost. It returns how many it queued; if that is not all, the error is
// that of the next one.
func (s *Socket) SendBatch(ctx context.Context, batch []Message) (sent int, err error) {
	// The fast path may write at once, which would split a batch that goes to and fro between ports.
	for len(batch) > sent && batch[sent].Addr == batch[len(batch)-1].Addr {
		n := s.sendPlain(ctx, batch[sent:])
		sent += n
		if n == 0 {
			break
		}
	}
	for sent < len(batch) && err == nil {
		var n int
		n, err = s.sendStep(ctx, batch[sent:])
		sent += n
	}
	return sent, err
}

// sendStep queues some messages from the front of batch, or fails.
func (s *Socket) sendStep(ctx context.Context, batch []Message) (int, error) {
	if batch[0].Map != nil {
		if err := s.sendMapped(ctx, &batch[0]); err != nil {
			return 0, err
		}
		return 1, nil
	}
	step := outgoingSteps.Get().(*[batchStep]endpoint.Outgoing)
	defer outgoingSteps.Put(step)
	n := 0
	for ; n < min(len(batch), batchStep) && batch[n].Map == nil; n++ {
		s.outgoing(&batch[n], &step[n])
	}
	defer clear(step[:n])
	sent, err := s.port.SendBatch(ctx, step[:n])
	if err != nil {
		return sent, s.fail("write", batch[sent].Addr, err)
	}
	return sent, nil
}

// RecvBatch waits for one datagram as [Socket.RecvMsg] does, takes further ones
// that have already arrived, and returns how many messages it filled. The Flags
// of the first message govern the call; with [Peek] it fills only that one.
func (s *Socket) RecvBatch(ctx context.Context, batch []Message) (int, error) {
	if len(batch) == 0 {
		return 0, nil
	}
	if s.embedded == nil {
		return s.recvSteps(ctx, batch, batch[0].Flags)
	}
	if err := s.RecvMsg(ctx, &batch[0]); err != nil {
		return 0, err
	}
	if batch[0].Flags&Peek != 0 {
		return 1, nil
	}
	filled, more := s.recvPlain(batch, 1)
	if more && filled < len(batch) {
		n, _ := s.recvSteps(ctx, batch[filled:], DontWait) // the next call meets the error again
		filled += n
	}
	return filled, nil
}

// recvSteps is RecvBatch for any port.
func (s *Socket) recvSteps(ctx context.Context, batch []Message, flags Flags) (int, error) {
	scratch := incomingSteps.Get().(*[batchStep]endpoint.Incoming)
	defer incomingSteps.Put(scratch)
	defer clear(scratch[:min(len(batch), batchStep)])

	filled := 0
	for filled < len(batch) {
		rest := batch[filled:]
		step := scratch[:min(len(rest), batchStep)]
		for i := range step {
			step[i].Data, step[i].More = rest[i].Data, rest[i].More
		}
		n, err := s.port.RecvBatch(ctx, step, endpoint.Flags(flags))
		if err != nil && filled == 0 {
			return 0, s.fail("read", Addr{}, err)
		}
		for i := range n {
			rest[i].received(&step[i].Receipt)
		}
		filled += n
		if n < len(step) {
			break
		}
		flags |= s.followingFlags()
	}
	return filled, nil
}
