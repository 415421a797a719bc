//go:build linux && !gords_portable

package afrds

import (
	"encoding/binary"
	"net/netip"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Control messages of linux/rds.h.
const (
	cmsgRDMAArgs   = 1
	cmsgRDMADest   = 2
	cmsgRDMAMap    = 3
	cmsgRDMAStatus = 4
	cmsgCongUpdate = 5
)

// Kind tells what a receive returned. Notifications never come with a datagram.
type Kind int

// The kinds of received message.
const (
	KindDatagram    Kind = iota // Addr, N, Truncated and Cookie are set
	KindCompletions             // Completions is set
	KindUncongested             // Uncongested is set
)

// Message is the argument of Send and Recv. It can be reused.
type Message struct {
	// Addr is the destination of a send and the source of a receive.
	Addr netip.AddrPort
	// Data is the payload to send, or the buffer to receive into.
	Data []byte
	// DontWait makes the call return a bare EAGAIN or ENOBUFS instead of waiting.
	DontWait bool

	// Cookie travels with the datagram unless it is 0. The kernel sends only
	// cookies of this socket, and none together with RDMA. A send with Map
	// ignores the old value and stores the new one.
	Cookie Cookie
	// Map is memory for a send to register, with MapFlags. The caller keeps it
	// reachable until the region is freed.
	Map      []byte
	MapFlags Flags
	// RDMA is an operation for a send to start.
	RDMA *RDMA

	// The fields below are results of a receive.
	Kind      Kind
	N         int  // bytes stored in Data
	Truncated bool // the datagram was longer than Data
	// Completions is overwritten in place, so reusing a Message allocates nothing.
	Completions []Completion
	// Uncongested has bit port%64 set for ports that refused a send with
	// ENOBUFS and are worth another try.
	Uncongested uint64
}

// iovec is struct rds_iovec.
type iovec struct{ address, bytes uint64 }

// call is one sendmsg or recvmsg with all the memory that the kernel sees.
// Calls are pooled, and their callbacks bound once, to avoid allocation.
type call struct {
	trap    uintptr
	header  unix.Msghdr
	data    unix.Iovec
	name    sockaddr
	control [1024]byte
	used    int // bytes of control filled for a send

	// The kernel gets the addresses of these as plain numbers. Holding them
	// here keeps them alive and on the heap.
	cookie  Cookie
	vectors []iovec
	mapped  []byte
	local   [][]byte

	n     int
	errno unix.Errno

	tryOnce  func(fd uintptr)
	tryReady func(fd uintptr) bool
}

var calls = sync.Pool{New: func() any {
	c := new(call)
	c.tryOnce, c.tryReady = c.invoke, c.ready
	return c
}}

func newCall(trap uintptr, data []byte) *call {
	c := calls.Get().(*call)
	c.trap, c.used = trap, 0
	c.data.Base = unsafe.SliceData(data)
	c.data.SetLen(len(data))
	c.header = unix.Msghdr{Name: &c.name[0], Iov: &c.data, Iovlen: 1, Control: &c.control[0]}
	return c
}

func (c *call) release() {
	c.data.Base, c.mapped, c.local = nil, nil, nil
	calls.Put(c)
}

func (c *call) prepareSend(m *Message) (err error) {
	if c.header.Namelen, err = c.name.set(m.Addr); err != nil {
		return err
	}
	if m.Map != nil {
		c.mapped = m.Map
		c.addControl(cmsgRDMAMap, addressOf(unsafe.SliceData(c.mapped)), uint64(len(c.mapped)),
			addressOf(&c.cookie), uint64(m.MapFlags))
	} else if m.Cookie != 0 {
		c.addControl(cmsgRDMADest, uint64(m.Cookie))
	}
	if op := m.RDMA; op != nil {
		c.local, c.vectors = op.Local, c.vectors[:0]
		var total uint64
		for _, part := range c.local {
			c.vectors = append(c.vectors, iovec{addressOf(unsafe.SliceData(part)), uint64(len(part))})
			total += uint64(len(part))
		}
		c.addControl(cmsgRDMAArgs, uint64(op.Cookie), op.Offset, total,
			addressOf(unsafe.SliceData(c.vectors)), uint64(len(c.vectors)), uint64(op.Flags), op.Token)
	}
	c.header.SetControllen(c.used)
	return nil
}

// addControl appends a 64-bit cmsghdr and a body of words.
func (c *call) addControl(kind uint32, words ...uint64) {
	b := binary.NativeEndian.AppendUint64(c.control[:c.used], uint64(unix.CmsgLen(8*len(words))))
	b = binary.NativeEndian.AppendUint32(b, unix.SOL_RDS)
	b = binary.NativeEndian.AppendUint32(b, kind)
	for _, word := range words {
		b = binary.NativeEndian.AppendUint64(b, word)
	}
	c.used = len(b)
}

func (c *call) finishRecv(m *Message) {
	m.Kind, m.N, m.Truncated = KindDatagram, c.n, c.header.Flags&unix.MSG_TRUNC != 0
	m.Addr, m.Cookie, m.Completions, m.Uncongested = netip.AddrPort{}, 0, m.Completions[:0], 0
	for rest := c.control[:c.header.Controllen]; len(rest) >= unix.SizeofCmsghdr; {
		size := int(binary.NativeEndian.Uint64(rest))
		if size < unix.SizeofCmsghdr || size > len(rest) {
			break
		}
		if binary.NativeEndian.Uint32(rest[8:]) == unix.SOL_RDS {
			m.applyControl(binary.NativeEndian.Uint32(rest[12:]), rest[unix.SizeofCmsghdr:size])
		}
		rest = rest[min(len(rest), (size+7)&^7):]
	}
	if m.Kind == KindDatagram {
		m.Addr = c.name.get()
	}
}

func (m *Message) applyControl(kind uint32, body []byte) {
	if len(body) < 8 {
		return
	}
	word := binary.NativeEndian.Uint64(body)
	switch {
	case kind == cmsgRDMADest:
		m.Cookie = Cookie(word)
	case kind == cmsgCongUpdate:
		m.Kind, m.Uncongested = KindUncongested, word
	case kind == cmsgRDMAStatus && len(body) >= 12:
		m.Kind = KindCompletions
		m.Completions = append(m.Completions, Completion{word, Status(binary.NativeEndian.Uint32(body[8:]))})
	}
}
