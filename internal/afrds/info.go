//go:build linux && !gords_portable

package afrds

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Counter is one of the kernel's statistics.
type Counter struct {
	Name  string
	Value uint64
}

// Connection is the state of path 0 towards one peer.
type Connection struct {
	NextTX, NextRX                 uint64
	Local, Remote                  netip.Addr
	Transport                      string
	Sending, Connecting, Connected bool
	TOS                            uint8 // not reported for IPv6
}

// QueuedMessage is a datagram in one of the kernel's queues.
type QueuedMessage struct {
	Sequence      uint64
	Bytes         uint32
	Local, Remote netip.AddrPort
	TOS           uint8
}

// SocketInfo describes an AF_RDS socket of any process.
type SocketInfo struct {
	Bound, Connected          netip.AddrPort
	SendBuffer, ReceiveBuffer uint32
	Inode                     uint64
}

// TCPLink is a TCP stream that carries a connection.
type TCPLink struct {
	Local, Remote                  netip.AddrPort
	HeaderRemaining, DataRemaining uint64
	SentNext, ExpectedUna, SeenUna uint32
	TOS                            uint8 // not reported for IPv6
}

// IBLink is a connection on the RDMA transport.
type IBLink struct {
	Local, Remote                    netip.Addr
	LocalGID, RemoteGID              [16]byte
	MaxSendWR, MaxRecvWR, MaxSendSGE uint32
	MaxMRs, MRSize                   uint32
	TOS, SL                          uint8
	CacheAllocs                      uint32
}

// Counters returns the statistics of the core and of the loaded transports.
// Like the other tables, it fails with [ErrNotLoaded] if there is no RDS.
func Counters() ([]Counter, error) {
	return readTable(10000, 4, func(r *record) Counter { return Counter{r.text(32), r.u64()} })
}

// Connections returns the connections of both address families.
func Connections() ([]Connection, error) {
	return readBoth(10001, 10011, parseConnection, func(c Connection) netip.Addr { return c.Local })
}

// SendQueue returns the datagrams that have not left yet.
func SendQueue() ([]QueuedMessage, error) { return readWide(10003, 10012, parseMessage) }

// RetransmitQueue returns the datagrams that have left and are unacknowledged.
func RetransmitQueue() ([]QueuedMessage, error) { return readWide(10004, 10013, parseMessage) }

// ReceiveQueue returns the datagrams that wait to be read.
func ReceiveQueue() ([]QueuedMessage, error) { return readWide(10005, 10014, parseMessage) }

// Sockets returns all sockets, the unbound one that asks among them.
func Sockets() ([]SocketInfo, error) { return readWide(10006, 10015, parseSocket) }

// TCPLinks fails with ENOPROTOOPT unless rds_tcp is loaded.
func TCPLinks() ([]TCPLink, error) {
	return readBoth(10007, 10016, parseTCPLink, func(l TCPLink) netip.Addr { return l.Local.Addr() })
}

// IBLinks fails with ENOPROTOOPT unless rds_rdma is loaded.
func IBLinks() ([]IBLink, error) {
	return readBoth(10008, 10017, parseIBLink, func(l IBLink) netip.Addr { return l.Local })
}

func parseConnection(r *record) Connection {
	c := Connection{NextTX: r.u64(), NextRX: r.u64(), Local: r.addr(), Remote: r.addr(), Transport: r.text(16)}
	flags := r.u8()
	c.Sending, c.Connecting, c.Connected, c.TOS = flags&1 != 0, flags&2 != 0, flags&4 != 0, r.u8()
	return c
}

func parseMessage(r *record) QueuedMessage {
	m := QueuedMessage{Sequence: r.u64(), Bytes: r.u32()}
	m.Local, m.Remote = r.addrPair()
	r.take(1) // flags, always 0
	m.TOS = r.u8()
	return m
}

func parseSocket(r *record) SocketInfo {
	s := SocketInfo{SendBuffer: r.u32()}
	s.Bound, s.Connected = r.addrPair()
	s.ReceiveBuffer, s.Inode = r.u32(), r.u64()
	return s
}

func parseTCPLink(r *record) TCPLink {
	return TCPLink{
		Local: netip.AddrPortFrom(r.addr(), r.port()), Remote: netip.AddrPortFrom(r.addr(), r.port()),
		HeaderRemaining: r.u64(), DataRemaining: r.u64(),
		SentNext: r.u32(), ExpectedUna: r.u32(), SeenUna: r.u32(), TOS: r.u8(),
	}
}

func parseIBLink(r *record) IBLink {
	l := IBLink{
		Local: r.addr(), Remote: r.addr(), LocalGID: [16]byte(r.take(16)), RemoteGID: [16]byte(r.take(16)),
		MaxSendWR: r.u32(), MaxRecvWR: r.u32(), MaxSendSGE: r.u32(), MaxMRs: r.u32(), MRSize: r.u32(),
		TOS: r.u8(), SL: r.u8(),
	}
	r.take(2) // padding
	l.CacheAllocs = r.u32()
	return l
}

// row lists the types that the tables hold.
type row interface {
	Counter | Connection | QueuedMessage | SocketInfo | TCPLink | IBLink
}

// readWide prefers the IPv6 form of a table, which has all rows and columns.
// The IPv4 forms omit unbound sockets, and show outgoing datagrams as 0.0.0.0.
func readWide[T row](option4, option6 uintptr, parse func(*record) T) ([]T, error) {
	rows, err := readTable(option6, 16, parse)
	if errors.Is(err, unix.ENOPROTOOPT) {
		return readTable(option4, 4, parse)
	}
	return rows, err
}

// readBoth merges a table's two forms. The IPv6 form repeats the IPv4 rows
// with fewer columns, and a kernel without IPv6 lacks it.
func readBoth[T row](option4, option6 uintptr, parse func(*record) T, local func(T) netip.Addr) ([]T, error) {
	rows4, err := readTable(option4, 4, parse)
	if err != nil {
		return nil, err
	}
	rows6, err := readTable(option6, 16, parse)
	if err != nil && !errors.Is(err, unix.ENOPROTOOPT) {
		return nil, err
	}
	return append(rows4, slices.DeleteFunc(rows6, func(r T) bool { return local(r).Is4() })...), nil
}

func readTable[T row](option uintptr, addrLen int, parse func(*record) T) ([]T, error) {
	table, size, err := fetch(option)
	if err != nil {
		return nil, fmt.Errorf("read table %d of the kernel's RDS: %w", option, err)
	}
	var rows []T
	for ; size > 0 && len(table) >= size; table = table[size:] {
		rows = append(rows, parse(&record{table[:size], addrLen}))
	}
	return rows, nil
}

// fetch returns a table and the size of its records.
func fetch(option uintptr) (table []byte, size int, err error) {
	fd, err := open()
	if err != nil {
		return nil, 0, err
	}
	defer unix.Close(fd)
	for length := uint32(8192); ; length += length / 2 { // the table may grow between two tries
		table = make([]byte, length)
		each, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_RDS, option,
			uintptr(unsafe.Pointer(&table[0])), uintptr(unsafe.Pointer(&length)), 0)
		switch errno {
		case 0:
			return table[:length], int(each), nil
		case unix.ENOSPC:
		default:
			return nil, 0, errno
		}
	}
}

// record reads the fields of a packed struct in order. Fields past its end,
// which the IPv6 forms and older kernels lack, read as zero.
type record struct {
	rest    []byte
	addrLen int
}

func (r *record) take(n int) []byte {
	if len(r.rest) < n {
		r.rest = nil
		return make([]byte, n)
	}
	field := r.rest[:n]
	r.rest = r.rest[n:]
	return field
}

func (r *record) u8() uint8    { return r.take(1)[0] }
func (r *record) u32() uint32  { return binary.NativeEndian.Uint32(r.take(4)) }
func (r *record) u64() uint64  { return binary.NativeEndian.Uint64(r.take(8)) }
func (r *record) port() uint16 { return binary.BigEndian.Uint16(r.take(2)) }

func (r *record) text(n int) string {
	text, _, _ := bytes.Cut(r.take(n), []byte{0})
	return string(text)
}

func (r *record) addr() netip.Addr {
	addr, _ := netip.AddrFromSlice(r.take(r.addrLen))
	return addr.Unmap()
}

// addrPair reads two addresses and then their two ports.
func (r *record) addrPair() (first, second netip.AddrPort) {
	a, b := r.addr(), r.addr()
	return netip.AddrPortFrom(a, r.port()), netip.AddrPortFrom(b, r.port())
}
