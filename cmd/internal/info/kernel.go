//go:build linux && !gords_portable

package info

import (
	"cmp"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/rds"
)

// kernelTables is all that the kernel's RDS tells about itself.
type kernelTables struct {
	counters    []afrds.Counter
	sockets     []afrds.SocketInfo
	connections []afrds.Connection
	tcp         []afrds.TCPLink
	ib          []afrds.IBLink
	queues      map[string][]afrds.QueuedMessage
}

// readKernel returns the tables that it could read, and the first error.
func readKernel() (t kernelTables, first error) {
	t.counters = table(afrds.Counters, &first)
	t.sockets = table(afrds.Sockets, &first)
	t.connections = table(afrds.Connections, &first)
	t.tcp = table(afrds.TCPLinks, &first)
	t.ib = table(afrds.IBLinks, &first)
	t.queues = map[string][]afrds.QueuedMessage{
		receiveQueue:    table(afrds.ReceiveQueue, &first),
		sendQueue:       table(afrds.SendQueue, &first),
		retransmitQueue: table(afrds.RetransmitQueue, &first),
	}
	return t, first
}

func table[Row any](read func() ([]Row, error), first *error) []Row {
	rows, err := read()
	if !errors.Is(err, syscall.ENOPROTOOPT) { // a transport that is not loaded has no links
		*first = cmp.Or(*first, err)
	}
	return rows
}

func addKernel(r *report.Report) {
	t, err := readKernel()
	node := report.Node{Name: report.Kernel, Kind: report.Kernel, Status: report.Running}
	if err != nil {
		node.Status, node.Error = report.Failed, err.Error()
	}
	if r.Query.Only == nil { // the kernel does not count by address
		node.Counters = make(map[string]uint64, len(t.counters))
		for _, c := range t.counters {
			node.Counters[c.Name] = c.Value
		}
	}
	r.Nodes = append(r.Nodes, node)
	addKernelTables(r, &t, socketHolders())
}

func addKernelTables(r *report.Report, t *kernelTables, holders map[uint64]int) {
	type ends struct {
		local, peer netip.Addr
		tos         uint8
	}
	q := &r.Query
	unread, unacknowledged, waiting := map[netip.AddrPort]int{}, map[netip.AddrPort]int{}, map[ends]int{}
	for _, queue := range []string{receiveQueue, sendQueue, retransmitQueue} {
		for _, m := range t.queues[queue] {
			if queue == receiveQueue {
				unread[m.Local] += int(m.Bytes)
			} else {
				unacknowledged[m.Local] += int(m.Bytes)
				waiting[ends{m.Local.Addr(), m.Remote.Addr(), m.TOS}]++
			}
			if q.Datagrams && q.Covers(m.Local.Addr()) {
				r.Datagrams = append(r.Datagrams, report.Datagram{Origin: inKernel(m.Local.Addr()), DatagramState: rds.DatagramState{
					Queue: queue, Port: m.Local.Port(), Remote: m.Remote, TOS: m.TOS, Seq: m.Sequence, Size: int(m.Bytes),
				}})
			}
		}
	}
	for _, s := range t.sockets {
		if q.Covers(s.Bound.Addr()) {
			socket := kernelSocket(s, unread[s.Bound], unacknowledged[s.Bound])
			socket.PID = holders[s.Inode]
			socket.Process = r.ProcessOf(socket.PID)
			r.Sockets = append(r.Sockets, socket)
		}
	}
	for _, c := range t.connections {
		if q.Covers(c.Local) {
			r.Connections = append(r.Connections, kernelConnection(c, waiting[ends{c.Local, c.Remote, c.TOS}]))
		}
	}
	addKernelLinks(r, t)
}

func kernelSocket(s afrds.SocketInfo, unread, unacknowledged int) report.Socket {
	socket := report.Socket{Origin: inKernel(s.Bound.Addr()), Inode: s.Inode, SocketState: rds.SocketState{
		Port: s.Bound.Port(), ReadBuffer: int(s.ReceiveBuffer), WriteBuffer: int(s.SendBuffer),
		Unread: unread, Unacknowledged: unacknowledged, Congested: unread > int(s.ReceiveBuffer),
	}}
	if socket.Local.IsUnspecified() {
		socket.Local = netip.IPv4Unspecified() // an unbound socket has no family yet
	}
	if !s.Connected.Addr().IsUnspecified() {
		socket.Remote = s.Connected
	}
	return socket
}

func kernelConnection(c afrds.Connection, waiting int) report.Connection {
	state := "down"
	switch {
	case c.Connected:
		state = "up"
	case c.Connecting:
		state = "connecting"
	}
	return report.Connection{Origin: inKernel(c.Local), ConnectionState: rds.ConnectionState{
		Peer: c.Remote, TOS: c.TOS, State: state, Transport: strings.Replace(c.Transport, "infiniband", "rdma", 1),
		NextSend: c.NextTX, NextRecv: c.NextRX, Sending: c.Sending, Unacknowledged: waiting,
	}}
}

func addKernelLinks(r *report.Report, t *kernelTables) {
	q := &r.Query
	for _, l := range t.tcp {
		if q.Covers(l.Local.Addr()) {
			r.TCPConnections = append(r.TCPConnections, report.TCPConnection{
				Origin: inKernel(l.Local.Addr()), LocalPort: l.Local.Port(), Remote: l.Remote,
				HeaderRemain: l.HeaderRemaining, DataRemain: l.DataRemaining,
				SentNext: l.SentNext, ExpectedUna: l.ExpectedUna, SeenUna: l.SeenUna,
			})
		}
	}
	for _, l := range t.ib {
		if q.Covers(l.Local) {
			r.IBConnections = append(r.IBConnections, report.IBConnection{
				Origin: inKernel(l.Local), Peer: l.Remote, TOS: l.TOS, ServiceLevel: l.SL,
				LocalGID: netip.AddrFrom16(l.LocalGID), RemoteGID: netip.AddrFrom16(l.RemoteGID),
				SendSlots: int(l.MaxSendWR), RecvSlots: int(l.MaxRecvWR), SendSGEs: int(l.MaxSendSGE),
				MaxRegions: int(l.MaxMRs), RegionPages: int(l.MRSize), CachedBuffers: int(l.CacheAllocs),
			})
		}
	}
}

func inKernel(local netip.Addr) report.Origin {
	return report.Origin{Node: report.Kernel, Local: local}
}

// socketHolders returns a pid for the inode of each socket that we may see.
func socketHolders() map[uint64]int {
	holders := map[uint64]int{}
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*") // the pattern is valid
	for _, path := range descriptors {
		target, _ := os.Readlink(path) // it may have been closed since
		if number, ok := strings.CutPrefix(target, "socket:["); ok {
			inode, _ := strconv.ParseUint(strings.TrimSuffix(number, "]"), 10, 64)
			holders[inode], _ = strconv.Atoi(strings.Split(path, "/")[2])
		}
	}
	return holders
}
