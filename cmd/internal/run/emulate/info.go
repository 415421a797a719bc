//go:build linux && !gords_portable

package emulate

import (
	"cmp"
	"context"
	"encoding/binary"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/info"
	"github.com/gords/gords/internal/report"
)

// table is one of the RDS_INFO options.
type table struct {
	recordSize int
	// wide is set for the IPv6 form, which has the rows of both families.
	wide  bool
	write func(*tableWriter)
}

var tables = map[int]table{
	10000: {40, false, (*tableWriter).counters},
	10001: {42, false, (*tableWriter).connections},
	10003: {26, false, queue("send")},
	10004: {26, false, queue("retransmit")},
	10005: {26, false, queue("receive")},
	10006: {28, false, (*tableWriter).sockets},
	10007: {41, false, (*tableWriter).tcpLinks},
	10008: {68, false, (*tableWriter).rdmaLinks},
	10011: {65, true, (*tableWriter).connections},
	10012: {50, true, queue("send")},
	10013: {50, true, queue("retransmit")},
	10014: {50, true, queue("receive")},
	10015: {52, true, (*tableWriter).sockets},
	10016: {64, true, (*tableWriter).tcpLinks},
	10017: {92, true, (*tableWriter).rdmaLinks},
}

// getTable shows all nodes of the network namespace that the program may see.
func (s *socket) getTable(c *call, t table) (int, error) {
	if s.network != nil {
		return 0, s.emulator.unsupported(unix.ENOPROTOOPT, "RDS_INFO in another network namespace")
	}
	room, err := c.length(c.Arg(4))
	if err != nil {
		return 0, err
	}
	caller, err := c.Identity()
	if err != nil {
		return 0, err
	}
	query := report.Query{Datagrams: true}
	if caller.UID != os.Geteuid() { // other nodes would judge us, and not the caller
		query.Only = s.emulator.nodes.addresses()
	}
	s.mu.Unlock() // to ask the nodes, and each socket
	w := tableWriter{table: t, emulator: s.emulator}
	if w.report, err = info.Collect(context.Background(), query); err == nil {
		t.write(&w)
	}
	s.mu.Lock()

	switch {
	case err != nil:
		return 0, err
	case len(w.data) > room:
		err = unix.ENOSPC
	case c.store(c.Arg(3), w.data) != nil:
		return 0, unix.EAGAIN
	}
	return t.recordSize, cmp.Or(c.storeInt(c.Arg(4), len(w.data)), err)
}

// tableWriter packs the records of a table.
type tableWriter struct {
	table
	emulator *Emulator
	report   *report.Report
	data     []byte
}

// record adds a row about a local address, unless the table is for the other
// family. What fields adds is padded or cut to the size of a record.
func (w *tableWriter) record(local netip.Addr, fields func()) {
	if w.wide || !local.Is6() {
		end := len(w.data) + w.recordSize
		fields()
		w.data = append(w.data, make([]byte, w.recordSize)...)[:end]
	}
}

func (w *tableWriter) u8(values ...uint8) { w.data = append(w.data, values...) }

func (w *tableWriter) u32(values ...uint32) {
	for _, v := range values {
		w.data = native.AppendUint32(w.data, v)
	}
}

func (w *tableWriter) u64(values ...uint64) {
	for _, v := range values {
		w.data = native.AppendUint64(w.data, v)
	}
}

func (w *tableWriter) ports(ports ...uint16) {
	for _, port := range ports {
		w.data = binary.BigEndian.AppendUint16(w.data, port)
	}
}

func (w *tableWriter) addresses(ips ...netip.Addr) {
	for _, ip := range ips {
		if b := ip.As16(); w.wide {
			w.u8(b[:]...)
		} else {
			w.u8(b[12:]...)
		}
	}
}

// text adds a string in a field of the given size, which always ends in a zero.
func (w *tableWriter) text(s string, size int) {
	field := make([]byte, size)
	copy(field[:size-1], s)
	w.u8(field...)
}

func (w *tableWriter) counters() {
	sums := map[string]uint64{}
	for _, node := range w.report.Nodes {
		for name, value := range node.Counters {
			sums[name] += value
		}
	}
	e := w.emulator
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.counters) == 0 { // programs count on the same rows each time
		e.counters = slices.Sorted(maps.Keys(sums))
	}
	for _, name := range e.counters {
		w.text(name, 32)
		w.u64(sums[name])
	}
}

func (w *tableWriter) connections() {
	for _, c := range w.report.Connections {
		w.record(c.Local, func() {
			w.u64(c.NextSend, c.NextRecv)
			w.addresses(c.Local, c.Peer)
			w.text(strings.Replace(c.Transport, "rdma", "infiniband", 1), 16)
			w.u8(uint8(number(c.Sending)|number(c.State == "connecting")<<1|number(c.State == "up")<<2), c.TOS)
		})
	}
}

func queue(name string) func(*tableWriter) {
	return func(w *tableWriter) {
		for _, d := range w.report.Datagrams {
			if d.Queue != name {
				continue
			}
			w.record(d.Local, func() {
				w.u64(d.Seq)
				w.u32(uint32(d.Size))
				w.addresses(d.Local, d.Remote.Addr())
				w.ports(d.Port, d.Remote.Port())
				w.u8(0, d.TOS)
			})
		}
	}
}

func (w *tableWriter) sockets() {
	own := map[netip.AddrPort]*socket{}
	for _, s := range w.emulator.allSockets() {
		if s.network == nil {
			own[s.localAddr().AddrPort()] = s
		}
	}
	for _, row := range w.report.Sockets {
		if s := own[netip.AddrPortFrom(row.Local, row.Port)]; s != nil {
			s.mu.Lock()
			row.WriteBuffer, row.Remote, row.Inode = s.sendBuffer, s.peer.AddrPort(), s.inode
			s.mu.Unlock()
		}
		w.record(row.Local, func() {
			w.u32(uint32(row.WriteBuffer))
			w.addresses(row.Local, row.Remote.Addr())
			w.ports(row.Port, row.Remote.Port())
			w.u32(uint32(row.ReadBuffer))
			w.u64(row.Inode)
		})
	}
}

func (w *tableWriter) tcpLinks() {
	for _, l := range w.report.TCPConnections {
		w.record(l.Local, func() {
			w.addresses(l.Local)
			w.ports(l.LocalPort)
			w.addresses(l.Remote.Addr())
			w.ports(l.Remote.Port())
			w.u64(l.HeaderRemain, l.DataRemain)
			w.u32(l.SentNext, l.ExpectedUna, l.SeenUna)
		})
	}
}

func (w *tableWriter) rdmaLinks() {
	for _, l := range w.report.IBConnections {
		w.record(l.Local, func() {
			local, remote := l.LocalGID.As16(), l.RemoteGID.As16()
			w.addresses(l.Local, l.Peer)
			w.u8(append(local[:], remote[:]...)...)
			w.u32(uint32(l.SendSlots), uint32(l.RecvSlots), uint32(l.SendSGEs), uint32(l.MaxRegions), uint32(l.RegionPages))
			w.u8(l.TOS, l.ServiceLevel)
		})
	}
}
