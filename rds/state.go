package rds

import (
	"math"
	"net/netip"
	"time"

	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/mr"
)

// NodeState is a snapshot of a node, for operators and tests. In its JSON, sizes
// end in _bytes, durations in _ns and times in _at. A peer is an IP address, and
// a remote is one with a port.
type NodeState struct {
	Local netip.Addr `json:"local"`
	// Port is the TCP port of the node and its peers.
	Port uint16 `json:"port"`
	// Transport, Paths and LazyInvalidation are those of the node's [Config].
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
	// Regions and Datagrams are filled only if the [StateQuery] asks for them.
	Regions   []mr.Region     `json:"regions,omitempty"`
	Datagrams []DatagramState `json:"datagrams,omitempty"`
}

// Refusal says why the node did not keep the links of one address.
type Refusal struct {
	Peer netip.Addr `json:"peer"`
	// Reason and RefusedAt are those of the latest of Count links.
	Reason    string    `json:"reason"`
	Count     uint64    `json:"count"`
	RefusedAt time.Time `json:"refused_at"`
}

// SocketState describes one bound port.
type SocketState struct {
	Port uint16 `json:"port"`
	// Remote is the socket that it is connected to, if any.
	Remote netip.AddrPort `json:"remote,omitzero"`
	TOS    uint8          `json:"tos"`
	// PID is the process that owns the socket.
	PID         int `json:"pid"`
	ReadBuffer  int `json:"read_buffer_bytes"`
	WriteBuffer int `json:"write_buffer_bytes"`
	// Unread and Unacknowledged are the bytes that count against the two buffers.
	Unread         int  `json:"unread_bytes"`
	Unacknowledged int  `json:"unacknowledged_bytes"`
	Congested      bool `json:"congested"`
	// CongestedFor is how long the port has been congested, if it is.
	CongestedFor time.Duration `json:"congested_for_ns"`
	// WaitingSenders counts the sockets that have asked for room and not got it yet.
	WaitingSenders int `json:"waiting_senders,omitempty"`
}

// ConnectionState describes the node's connection to one peer for one type of
// service, or one of its paths if it has several.
type ConnectionState struct {
	Peer netip.Addr `json:"peer"`
	TOS  uint8      `json:"tos"`
	// Path tells several TCP streams apart: see [Config.Paths].
	Path uint8 `json:"path,omitempty"`
	// State is "up", "connecting" or "down".
	State string `json:"state"`
	// Transport is "tcp" or "rdma": that of the link, or of the last one.
	Transport string `json:"transport,omitempty"`
	// TransportReason says why.
	TransportReason string `json:"transport_reason,omitempty"`
	// Stack is "gords" or "kernel", once the peer has been heard.
	Stack string `json:"stack,omitempty"`
	// Version, such as "3.1", and Features are those agreed on the present link.
	Version  string   `json:"version,omitempty"`
	Features []string `json:"features,omitempty"`
	// Revision is that of the control frames between gords nodes.
	Revision uint8 `json:"revision,omitempty"`

	// NextSend and NextRecv are sequence numbers.
	NextSend uint64 `json:"next_send"`
	NextRecv uint64 `json:"next_recv"`
	// Sending says that the link is being written to, or is full.
	Sending bool `json:"sending"`
	// Unacknowledged counts datagrams that wait to leave or to be acknowledged.
	Unacknowledged int `json:"unacknowledged_datagrams"`
	// OldestAge is how long the oldest of them has waited, to within a second.
	OldestAge time.Duration `json:"oldest_age_ns"`
	// RoundTrip is that of the last handshake or requested acknowledgement.
	RoundTrip time.Duration `json:"round_trip_ns"`
	// CongestedPorts are the peer's.
	CongestedPorts []uint16 `json:"congested_ports,omitempty"`
	// AwaitingGrants counts the pairs of sockets that have asked the peer for room.
	AwaitingGrants int `json:"awaiting_grants,omitempty"`

	// Attempts counts dials since a link was last up.
	Attempts    int       `json:"attempts"`
	AttemptedAt time.Time `json:"attempted_at,omitzero"`
	ConnectedAt time.Time `json:"connected_at,omitzero"`
	DroppedAt   time.Time `json:"dropped_at,omitzero"`
	// DropReason says why the last link ended, and ConnectError why the last
	// attempt since then failed.
	DropReason   string `json:"drop_reason,omitempty"`
	ConnectError string `json:"connect_error,omitempty"`
	// PeerStopped means that the last link ended because the peer's node was
	// closed in order, and not through a fault or a reset.
	PeerStopped bool `json:"peer_stopped,omitempty"`
	// PeerDown means that the last news of the peer is [PeerDown].
	PeerDown bool `json:"peer_down,omitempty"`

	// Link is the zero value unless State is "up".
	Link LinkState `json:"link,omitzero"`
}

// LinkState describes a TCP stream or a queue pair. The fields of the other
// transport are zero.
type LinkState struct {
	LocalPort  uint16 `json:"local_port,omitempty"`
	RemotePort uint16 `json:"remote_port,omitempty"`
	// Unconfirmed is how many written bytes TCP has yet to see acknowledged.
	Unconfirmed int  `json:"unconfirmed_bytes,omitempty"`
	TLS         bool `json:"tls,omitempty"`
	// ReducedMSS is set if the link uses segments of this size because larger
	// ones did not reach the peer.
	ReducedMSS int `json:"reduced_mss_bytes,omitempty"`

	Device       string     `json:"device,omitempty"`
	LocalGID     netip.Addr `json:"local_gid,omitzero"`
	RemoteGID    netip.Addr `json:"remote_gid,omitzero"`
	LocalQP      uint32     `json:"local_qp,omitempty"`
	RemoteQP     uint32     `json:"remote_qp,omitempty"`
	ServiceLevel uint8      `json:"service_level,omitempty"`
	SendSlots    int        `json:"send_slots,omitempty"`
	RecvSlots    int        `json:"recv_slots,omitempty"`
	SendSGEs     int        `json:"send_sges,omitempty"`

	// HeaderRemain and DataRemain are what is missing of the frame being read.
	HeaderRemain int `json:"header_remain_bytes"`
	DataRemain   int `json:"data_remain_bytes"`
	// Written is the number of bytes written to the link.
	Written uint64 `json:"written_bytes"`
}

// DatagramState describes one queued datagram.
type DatagramState struct {
	// Queue is "receive", "send" (not yet left) or "retransmit" (left, and not
	// yet acknowledged).
	Queue  string         `json:"queue"`
	Port   uint16         `json:"port"`
	Remote netip.AddrPort `json:"remote"`
	TOS    uint8          `json:"tos"`
	Seq    uint64         `json:"seq"`
	Size   int            `json:"size_bytes"`
}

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
		Local: n.ip, Port: n.port, Transport: n.transport, Paths: n.paths, LazyInvalidation: n.lazy,
		RDMAError: s.RDMAError, Counters: s.Counters, Pools: n.engine.Regions().Pools(),
		Sockets: make([]SocketState, len(s.Sockets)), Connections: make([]ConnectionState, len(s.Connections)),
	}
	if reason := n.distrust.Load(); reason != nil && s.RDMAError == "" {
		state.RDMAKeysError = *reason
	}
	n.addSharingCounters(state.Counters)
	state.TLSExpiresAt, state.Counters["log_dropped"] = n.tls.expiresAt(), n.log.Dropped()
	for i, socket := range s.Sockets {
		state.Sockets[i] = SocketState(socket)
	}
	for i := range s.Connections {
		state.Connections[i] = connectionState(&s.Connections[i])
	}
	for _, r := range s.Refusals {
		state.Refusals = append(state.Refusals, Refusal(r))
	}
	for _, d := range s.Datagrams {
		state.Datagrams = append(state.Datagrams, DatagramState(d))
	}
	if query.Regions {
		if query.FirstKey == 0 && query.LastKey == 0 {
			query.LastKey = math.MaxUint32
		}
		state.Regions = n.engine.Regions().Regions(query.FirstKey, query.LastKey)
	}
	return state
}

func connectionState(c *engine.ConnectionState) ConnectionState {
	l := &c.Link
	return ConnectionState{
		Peer: c.Peer, TOS: c.TOS, State: c.State, Transport: c.Transport, TransportReason: c.TransportReason,
		Stack: c.Stack, Version: c.Version, Features: c.Features,
		NextSend: c.NextSend, NextRecv: c.NextRecv, Sending: c.Sending, Unacknowledged: c.Unacknowledged,
		OldestAge: c.OldestAge, RoundTrip: c.RoundTrip, CongestedPorts: c.CongestedPorts,
		Attempts: c.Attempts, AttemptedAt: c.AttemptedAt, ConnectedAt: c.ConnectedAt, DroppedAt: c.DroppedAt,
		DropReason: c.DropReason, ConnectError: c.ConnectError, PeerStopped: c.PeerStopped,
		Path: c.Path, Revision: c.Revision, AwaitingGrants: c.AwaitingGrants, PeerDown: c.PeerDown,
		Link: LinkState{
			LocalPort: l.LocalPort, RemotePort: l.RemotePort, Unconfirmed: l.Unconfirmed, TLS: l.TLS, ReducedMSS: l.ReducedMSS,
			Device: l.Device, LocalGID: l.LocalGID, RemoteGID: l.RemoteGID, LocalQP: l.LocalQP, RemoteQP: l.RemoteQP,
			ServiceLevel: l.ServiceLevel, SendSlots: l.SendSlots, RecvSlots: l.RecvSlots, SendSGEs: l.SendSGEs,
			HeaderRemain: c.HeaderRemain, DataRemain: c.DataRemain, Written: c.Written,
		},
	}
}
