package report

import (
	"cmp"
	"math"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
)

// largestTransfer is the most that one RDMA operation may move.
const largestTransfer = 1 << 20

// Keys is a range of R_Keys, both ends included.
type Keys struct{ First, Last uint32 }

// AllKeys holds every key.
var AllKeys = Keys{0, math.MaxUint32}

// Query selects what goes into a report.
type Query struct {
	// Only lists the local addresses of interest, and OnlyKernel restricts the
	// report to the kernel. By default it covers everything.
	Only       []netip.Addr
	OnlyKernel bool
	// Regions asks for those with keys in a range. Nil asks for none.
	Regions   *Keys
	Datagrams bool
	// ExpiryWarning replaces [DefaultExpiryWarning], unless it is 0.
	ExpiryWarning time.Duration
}

// Covers reports whether a local address is of interest.
func (q *Query) Covers(addr netip.Addr) bool {
	return q.Only == nil || slices.ContainsFunc(q.Only, func(a netip.Addr) bool {
		return a.WithZone("") == addr.WithZone("")
	})
}

// New returns a report with no nodes yet.
func New(q Query) *Report { return &Report{Time: time.Now(), Query: q, Processes: map[int]Process{}} }

// AddOwn adds nodes of this process.
func (r *Report) AddOwn(nodes []*rds.Node) {
	for _, n := range nodes {
		state := n.State(rds.StateQuery{})
		name := address.Socket{IP: state.Local, Port: state.Port, ID: state.Client}.String()
		r.Add(Node{Name: name, Kind: kindOf(state.Shared, state.Client), Status: Running, PID: os.Getpid(), UID: os.Geteuid()}, state.Local, &state)
	}
}

func kindOf(shared bool, client rds.NodeID) string {
	switch {
	case shared:
		return Daemon
	case client != 0:
		return Client
	}
	return Embedded
}

// Add completes n from its snapshot, and spreads the rest of that over the sections.
func (r *Report) Add(n Node, local netip.Addr, state *rds.NodeState) {
	n.Process, n.Version, n.Counters = r.ProcessOf(n.PID), state.Version, state.Counters
	n.RDMAError, n.RDMAKeysError, n.TLSExpiresAt = state.RDMAError, state.RDMAKeysError, state.TLSExpiresAt
	r.Nodes = append(r.Nodes, n)

	origin := Origin{n.Name, local}
	// A wildcard's rows have the address that they concern, if there is one.
	at := func(local netip.Addr) Origin { return Origin{origin.Node, cmp.Or(local, origin.Local)} }
	owners, bound := make(map[uint16]int, len(state.Sockets)), map[uint16]netip.Addr{}
	for _, s := range state.Sockets {
		owners[s.Port], bound[s.Port] = s.PID, s.LocalIP
		r.Sockets = append(r.Sockets, Socket{Origin: at(s.LocalIP), SocketState: s, Process: r.ProcessOf(s.PID)})
	}
	maxRegions := 0
	for _, p := range state.Pools {
		maxRegions = p.Limit
		r.Pools = append(r.Pools, Pool{origin, p})
	}
	for _, c := range state.Connections {
		r.Connections = append(r.Connections, Connection{at(c.LocalIP), c})
		if c.State == "up" {
			r.addLink(at(c.LocalIP), &c, maxRegions)
		}
	}
	for _, refusal := range state.Refusals {
		r.Refusals = append(r.Refusals, Refusal{origin, refusal})
	}
	for _, port := range state.RefusedPorts {
		r.RefusedPorts = append(r.RefusedPorts, RefusedPort{origin, port})
	}
	for _, d := range state.Datagrams {
		r.Datagrams = append(r.Datagrams, Datagram{at(bound[d.Port]), d})
	}
	r.Regions = slices.Grow(r.Regions, len(state.Regions))
	for _, region := range state.Regions {
		if keys := r.Query.Regions; keys != nil && keys.First <= region.Key && region.Key <= keys.Last {
			r.Regions = append(r.Regions, Region{origin, region, owners[region.Port]})
		}
	}
}

func (r *Report) addLink(origin Origin, c *rds.ConnectionState, maxRegions int) {
	l := &c.Link
	if c.Transport == "rdma" {
		r.IBConnections = append(r.IBConnections, IBConnection{
			Origin: origin, Peer: c.Peer, TOS: c.TOS, ServiceLevel: l.ServiceLevel,
			LocalGID: asGID(l.LocalGID), RemoteGID: asGID(l.RemoteGID), LocalQP: l.LocalQP, RemoteQP: l.RemoteQP,
			SendSlots: l.SendSlots, RecvSlots: l.RecvSlots, SendSGEs: l.SendSGEs,
			MaxRegions: maxRegions, RegionPages: largestTransfer / os.Getpagesize(),
		})
		return
	}
	r.TCPConnections = append(r.TCPConnections, TCPConnection{
		Origin: origin, LocalPort: l.LocalPort, Remote: netip.AddrPortFrom(c.Peer, l.RemotePort),
		HeaderRemain: uint64(l.HeaderRemain), DataRemain: uint64(l.DataRemain),
		SentNext: uint32(l.Written), ExpectedUna: uint32(l.Written),
		SeenUna: uint32(l.Written - min(l.Written, uint64(l.Unconfirmed))),
	})
}

// asGID gives an IPv4 address the IPv6 form in which GIDs are written.
func asGID(addr netip.Addr) netip.Addr { return netip.AddrFrom16(addr.As16()) }
