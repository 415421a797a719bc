//go:build linux && !gords_portable

package info

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
)

const (
	// stopPoll is how often a wait for a node checks if its process is stopped.
	stopPoll = 100 * time.Millisecond
	// largestTransfer is the most that one RDMA operation may move.
	largestTransfer = 1 << 20
)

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

func (q *Query) covers(addr netip.Addr) bool {
	return q.Only == nil || slices.ContainsFunc(q.Only, func(a netip.Addr) bool {
		return a.WithZone("") == addr.WithZone("")
	})
}

// Collect asks all nodes at once, and the kernel if its RDS is loaded. A node
// that does not answer is listed with its status, and is no error.
func Collect(ctx context.Context, q Query) (*Report, error) {
	nodes, err := control.Discover()
	if err != nil {
		return nil, err
	}
	nodes = slices.DeleteFunc(nodes, func(n control.Node) bool { return q.OnlyKernel || !q.covers(n.Addr.Addr()) })
	query := rds.StateQuery{Datagrams: q.Datagrams}
	if q.Regions != nil {
		// The node reads the range from 0 to 0 as all keys; add filters again.
		query.Regions, query.FirstKey, query.LastKey = true, q.Regions.First, max(q.Regions.Last, 1)
	}

	r := &Report{Time: time.Now(), expiryWarning: q.ExpiryWarning}
	answers := make([]answer, len(nodes))
	var asking sync.WaitGroup
	for i, node := range nodes {
		asking.Go(func() { answers[i] = ask(ctx, node, query) })
	}
	asking.Wait()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	known, pids := processes{}, new(control.PIDs)
	for i, node := range nodes {
		a := &answers[i]
		if errors.Is(a.err, control.ErrNoNode) { // it has just stopped
			continue
		}
		translate := pids.Of(node, a.owners)
		for i := range a.state.Sockets {
			s := &a.state.Sockets[i]
			s.PID = translate(s.Port, s.PID)
		}
		r.addNode(node, a, &q, known)
	}
	if afrds.Loaded() {
		r.addKernel(&q, known)
	}
	r.Findings = r.diagnose()
	return r, nil
}

// Own returns a report on the shared nodes of this process.
func Own(nodes []*rds.Node) *Report {
	r, known := &Report{Time: time.Now()}, processes{}
	for _, n := range nodes {
		a := answer{state: n.State(rds.StateQuery{})}
		r.addNode(control.Node{Addr: netip.AddrPortFrom(n.IP(), a.state.Port), Daemon: true, PID: os.Getpid(), UID: os.Geteuid()}, &a, &Query{}, known)
	}
	r.Findings = r.diagnose()
	return r
}

// answer is what a node said.
type answer struct {
	state  rds.NodeState
	owners control.Owners
	err    error
}

func (r *Report) addNode(node control.Node, a *answer, q *Query, known processes) {
	r.Nodes = append(r.Nodes, describeNode(node, &a.state, a.err, known))
	r.add(Origin{node.Name(), node.Addr.Addr()}, &a.state, q, known)
}

// ask does not sit out the control socket's patience with a stopped process.
func ask(ctx context.Context, node control.Node, query rds.StateQuery) answer {
	ctx, cancel := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer cancel(nil)
	watching.Go(func() {
		for tick := time.Tick(stopPoll); ctx.Err() == nil; {
			select {
			case <-ctx.Done():
			case <-tick:
				if readProcess(node.PID).Stopped {
					cancel(control.ErrFrozen)
				}
			}
		}
	})
	state, owners, err := control.Snapshot[rds.NodeState](ctx, node, query)
	if errors.Is(err, context.Canceled) {
		err = context.Cause(ctx)
	}
	return answer{state, owners, err}
}

func describeNode(node control.Node, state *rds.NodeState, err error, known processes) Node {
	n := Node{
		Name: node.Name(), Kind: "embedded", Status: Running, PID: node.PID, UID: node.UID,
		Process: known.get(node.PID), RDMAError: state.RDMAError, TLSExpiresAt: state.TLSExpiresAt, Counters: state.Counters,
		RDMAKeysError: state.RDMAKeysError,
	}
	if node.Daemon {
		n.Kind = "rdsd"
	} else if node.Client != 0 {
		n.Kind = "client"
	}
	switch {
	case err == nil:
		return n
	case errors.Is(err, control.ErrFrozen):
		n.Status = Frozen
	case errors.Is(err, syscall.EACCES):
		n.Status = Denied
	default:
		n.Status = Failed
	}
	n.Error = err.Error()
	return n
}

// add spreads a node's snapshot over the sections.
func (r *Report) add(origin Origin, state *rds.NodeState, q *Query, known processes) {
	// A wildcard's rows have the address that they concern, if there is one.
	at := func(local netip.Addr) Origin { return Origin{origin.Node, cmp.Or(local, origin.Local)} }
	owners, bound := make(map[uint16]int, len(state.Sockets)), map[uint16]netip.Addr{}
	for _, s := range state.Sockets {
		owners[s.Port], bound[s.Port] = s.PID, s.LocalIP
		r.Sockets = append(r.Sockets, Socket{Origin: at(s.LocalIP), SocketState: s, Process: known.get(s.PID)})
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
		if q.Regions != nil && q.Regions.First <= region.Key && region.Key <= q.Regions.Last {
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
