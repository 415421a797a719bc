//go:build linux && !gords_portable

package info

import (
	"cmp"
	"errors"
	"net/netip"
	"strings"
	"syscall"

	"github.com/gords/gords/internal/afrds"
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

func (r *Report) addKernel(q *Query, known processes) {
	t, err := readKernel()
	node := Node{Name: Kernel, Kind: Kernel, Status: Running}
	if err != nil {
		node.Status, node.Error = Failed, err.Error()
	}
	if q.Only == nil { // the kernel does not count by address
		node.Counters = make(map[string]uint64, len(t.counters))
		for _, c := range t.counters {
			node.Counters[c.Name] = c.Value
		}
	}
	r.Nodes = append(r.Nodes, node)
	r.addKernelTables(&t, q, socketHolders(), known)
}

func (r *Report) addKernelTables(t *kernelTables, q *Query, holders map[uint64]int, known processes) {
	unread, unacknowledged, waiting := map[netip.AddrPort]int{}, map[netip.AddrPort]int{}, map[route]int{}
	for _, queue := range []string{receiveQueue, sendQueue, retransmitQueue} {
		for _, m := range t.queues[queue] {
			if queue == receiveQueue {
				unread[m.Local] += int(m.Bytes)
			} else {
				unacknowledged[m.Local] += int(m.Bytes)
				waiting[route{Origin: Origin{Kernel, m.Local.Addr()}, peer: m.Remote.Addr(), tos: m.TOS}]++
			}
			if q.Datagrams && q.covers(m.Local.Addr()) {
				r.Datagrams = append(r.Datagrams, Datagram{Origin{Kernel, m.Local.Addr()}, rds.DatagramState{
					Queue: queue, Port: m.Local.Port(), Remote: m.Remote, TOS: m.TOS, Seq: m.Sequence, Size: int(m.Bytes),
				}})
			}
		}
	}
	for _, s := range t.sockets {
		if q.covers(s.Bound.Addr()) {
			socket := kernelSocket(s, unread[s.Bound], unacknowledged[s.Bound])
			socket.PID = holders[s.Inode]
			socket.Process = known.get(socket.PID)
			r.Sockets = append(r.Sockets, socket)
		}
	}
	for _, c := range t.connections {
		if q.covers(c.Local) {
			id := route{Origin: Origin{Kernel, c.Local}, peer: c.Remote, tos: c.TOS}
			r.Connections = append(r.Connections, kernelConnection(c, waiting[id]))
		}
	}
	r.addKernelLinks(t, q)
}

func kernelSocket(s afrds.SocketInfo, unread, unacknowledged int) Socket {
	socket := Socket{Origin: Origin{Kernel, s.Bound.Addr()}, Inode: s.Inode, SocketState: rds.SocketState{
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

func kernelConnection(c afrds.Connection, waiting int) Connection {
	state := "down"
	switch {
	case c.Connected:
		state = "up"
	case c.Connecting:
		state = "connecting"
	}
	return Connection{Origin{Kernel, c.Local}, rds.ConnectionState{
		Peer: c.Remote, TOS: c.TOS, State: state, Transport: strings.Replace(c.Transport, "infiniband", "rdma", 1),
		NextSend: c.NextTX, NextRecv: c.NextRX, Sending: c.Sending, Unacknowledged: waiting,
	}}
}

func (r *Report) addKernelLinks(t *kernelTables, q *Query) {
	for _, l := range t.tcp {
		if q.covers(l.Local.Addr()) {
			r.TCPConnections = append(r.TCPConnections, TCPConnection{
				Origin: Origin{Kernel, l.Local.Addr()}, LocalPort: l.Local.Port(), Remote: l.Remote,
				HeaderRemain: l.HeaderRemaining, DataRemain: l.DataRemaining,
				SentNext: l.SentNext, ExpectedUna: l.ExpectedUna, SeenUna: l.SeenUna,
			})
		}
	}
	for _, l := range t.ib {
		if q.covers(l.Local) {
			r.IBConnections = append(r.IBConnections, IBConnection{
				Origin: Origin{Kernel, l.Local}, Peer: l.Remote, TOS: l.TOS, ServiceLevel: l.SL,
				LocalGID: netip.AddrFrom16(l.LocalGID), RemoteGID: netip.AddrFrom16(l.RemoteGID),
				SendSlots: int(l.MaxSendWR), RecvSlots: int(l.MaxRecvWR), SendSGEs: int(l.MaxSendSGE),
				MaxRegions: int(l.MaxMRs), RegionPages: int(l.MRSize), CachedBuffers: int(l.CacheAllocs),
			})
		}
	}
}
