package rds

import (
	"math"
	"net/netip"
	"time"

	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/version"
	"github.com/gords/gords/mr"
)

// NodeState is a snapshot of a node, for operators and tests. In its JSON, sizes
// end in _bytes, durations in _ns and times in _at. A peer is an IP address, and
// a remote is one with a port.
type NodeState struct {
	// Local is :: for a node with no single address.
	Local netip.Addr `json:"local"`
	// Port is the TCP port of the node's links, or 0 for a client.
	Port uint16 `json:"port"`
	// Client tells apart the nodes that are clients, and is 0 for any other.
	Client NodeID `json:"client,omitempty"`
	// Version is the release of gords and, if the build recorded it, the commit, as in "0.2.0+3afdd33c01be".
	Version string `json:"version"`
	// Shared, Transport, Paths and LazyInvalidation are those of the node's [Config].
	Shared           bool      `json:"shared,omitempty"`
	Transport        Transport `json:"transport"`
	Paths            int       `json:"paths,omitempty"`
	LazyInvalidation bool      `json:"lazy_invalidation,omitempty"`
	// RDMAError says why the node has no RDMA device. It is empty if it has one.
	RDMAError string `json:"rdma_error,omitempty"`
	// RDMAKeysError says why the node does not trust its device with keys, and
	// makes them in software. It is empty if it does, or has no device.
	RDMAKeysError string `json:"rdma_keys_error,omitempty"`
	// TLSExpiresAt is when the node's certificate expires, or sooner an authority
	// above it. It is zero with TLS off, or if callbacks supply the certificate.
	TLSExpiresAt time.Time `json:"tls_expires_at,omitzero"`
	// Counters only grow. They have Linux's names where Linux has the counter.
	Counters    map[string]uint64 `json:"counters"`
	Sockets     []SocketState     `json:"sockets"`
	Connections []ConnectionState `json:"connections"`
	Pools       []mr.Pool         `json:"pools"`
	// Refusals lists the last 32 addresses whose links the node did not keep, oldest first.
	Refusals []Refusal `json:"refusals,omitempty"`
	// RefusedPorts lists the last 32 ports, here or at a peer, that refused datagrams, oldest first.
	RefusedPorts []RefusedPort `json:"refused_ports,omitempty"`
	// Regions and Datagrams are filled only if the [StateQuery] asks for them.
	Regions   []mr.Region     `json:"regions,omitempty"`
	Datagrams []DatagramState `json:"datagrams,omitempty"`
}

// The parts of a [NodeState]. The command
// "go doc -all github.com/gords/gords/internal/core/snapshot" describes their fields.
type (
	// SocketState describes one bound port.
	SocketState = snapshot.SocketState
	// ConnectionState describes the node's connection to one peer for one type of
	// service, or one of its paths if it has several.
	ConnectionState = snapshot.ConnectionState
	// RouteState describes the way to one of a peer's addresses.
	RouteState = snapshot.RouteState
	// LinkState describes a TCP stream or a queue pair.
	LinkState = snapshot.LinkState
	// DatagramState describes one queued datagram.
	DatagramState = snapshot.DatagramState
	// Refusal says why the node did not keep the links of one address.
	Refusal = snapshot.Refusal
	// RefusedPort is a port that refused datagrams.
	RefusedPort = snapshot.RefusedPort
)

// StateQuery selects the parts of a snapshot that may be large.
type StateQuery struct {
	// Regions asks for the regions with keys from FirstKey to LastKey. If both
	// are zero, it asks for all.
	Regions  bool   `json:"regions,omitempty"`
	FirstKey uint32 `json:"first_key,omitempty"`
	LastKey  uint32 `json:"last_key,omitempty"`
	// Datagrams asks for queued datagrams, up to 10,000 for each kind of queue.
	Datagrams bool `json:"datagrams,omitempty"`
}

// State returns a snapshot of the node.
func (n *Node) State(query StateQuery) NodeState {
	s := n.engine.State(query.Datagrams)
	state := NodeState{
		Local: n.IP(), Port: n.place.Port(), Transport: n.config.Transport, Paths: n.config.Paths, LazyInvalidation: n.config.LazyInvalidation,
		Version: version.Full(), Shared: n.config.Shared, RDMAError: s.RDMAError, Counters: s.Counters, Pools: n.engine.Regions().Pools(),
		Sockets: append([]SocketState{}, s.Sockets...), Connections: append([]ConnectionState{}, s.Connections...), // JSON has [] for none
		Refusals: s.Refusals, RefusedPorts: s.RefusedPorts, Datagrams: s.Datagrams,
	}
	if isClient(n.place) {
		state.Client = n.engine.ID()
	}
	if reason := n.distrust.Load(); reason != nil && s.RDMAError == "" {
		state.RDMAKeysError = *reason
	}
	n.addSharingCounters(state.Counters)
	state.TLSExpiresAt, state.Counters["log_dropped"] = n.tls.expiresAt(), n.log.Dropped()
	if query.Regions {
		if query.FirstKey == 0 && query.LastKey == 0 {
			query.LastKey = math.MaxUint32
		}
		state.Regions = n.engine.Regions().Regions(query.FirstKey, query.LastKey)
	}
	return state
}
