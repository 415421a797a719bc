// Package snapshot is the parts of a node's state as operators see it. The parts of
// the engine fill them in, and package rds publishes them under the same names, so
// the fields and their JSON keys are promised to users.
package snapshot

import (
	"net/netip"
	"time"

	"github.com/gords/gords/internal/core/address"
)

// Refusal says why the node did not keep the links of one address.
type Refusal struct {
	Peer netip.Addr `json:"peer"`
	// Reason and RefusedAt are those of the latest of Count links.
	Reason    string    `json:"reason"`
	Count     uint64    `json:"count"`
	RefusedAt time.Time `json:"refused_at"`
}

// RefusedPort is a port that refused datagrams, because no socket was bound to it or
// its socket was connected to someone else.
type RefusedPort struct {
	Port uint16 `json:"port"`
	// Outgoing means that the port is Peer's, and this node sent the datagrams. Otherwise
	// the port is this node's, and Peer sent the latest.
	Outgoing bool       `json:"outgoing"`
	Peer     netip.Addr `json:"peer"`
	// PeerID says which node at that address is meant, as Addr.Node does.
	PeerID address.ID `json:"peer_id,omitzero"`
	// Count datagrams were refused from FirstAt to RefusedAt, with no pause of a minute.
	Count     uint64    `json:"count"`
	FirstAt   time.Time `json:"first_at"`
	RefusedAt time.Time `json:"refused_at"`
}

// SocketState describes one bound port.
type SocketState struct {
	Port uint16 `json:"port"`
	// LocalIP is set if the socket is bound to one address of a wildcard node.
	LocalIP netip.Addr `json:"local_ip,omitzero"`
	// Remote is the socket that it is connected to, if any.
	Remote netip.AddrPort `json:"remote,omitzero"`
	// PeerID says which node at that address is meant, as Addr.Node does.
	PeerID address.ID `json:"peer_id,omitzero"`
	TOS    uint8      `json:"tos"`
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
	// WaitingSenders counts the sockets that have asked for buffer space and not got it yet.
	WaitingSenders int `json:"waiting_senders,omitempty"`
}

// ConnectionState describes the node's connection to one peer for one type of
// service, or one of its paths if it has several.
type ConnectionState struct {
	Peer netip.Addr `json:"peer"`
	// PeerID says which node at that address is meant, as Addr.Node does.
	PeerID address.ID `json:"peer_id,omitzero"`
	TOS    uint8      `json:"tos"`
	// LocalIP is the address of a wildcard node that the peer knows it by.
	LocalIP netip.Addr `json:"local_ip,omitzero"`
	// Path tells several TCP streams apart: see Config.Paths.
	Path uint8 `json:"path,omitempty"`
	// State is "up", "connecting" or "down".
	State string `json:"state"`
	// Transport is "tcp" or "rdma": that of the link, or of the last one.
	Transport string `json:"transport,omitempty"`
	// TransportReason says why.
	TransportReason string `json:"transport_reason,omitempty"`
	// Stack is "gords" or "kernel", once the peer has been heard.
	Stack string `json:"stack,omitempty"`
	// Client means that the peer is a client of this node, and AsClient that this node is the peer's.
	Client   bool `json:"client,omitempty"`
	AsClient bool `json:"as_client,omitempty"`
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
	// AwaitingGrants counts the pairs of sockets that have asked the peer for buffer space.
	AwaitingGrants int `json:"awaiting_grants,omitempty"`
	// BlockedSenders counts the pairs of sockets for which a send or flush waits.
	BlockedSenders int `json:"blocked_senders,omitempty"`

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
	// PeerDown means that the peer's latest event is PeerDown.
	PeerDown bool `json:"peer_down,omitempty"`

	// Routes lists the ways to the peer, if it has told of further addresses.
	Routes []RouteState `json:"routes,omitempty"`

	// Link is the zero value unless State is "up".
	Link LinkState `json:"link,omitzero"`
}

// RouteState describes the way to one of a peer's addresses.
type RouteState struct {
	// Local is the address of this host from which the route last worked.
	Local  netip.Addr `json:"local,omitzero"`
	Remote netip.Addr `json:"remote"`
	// State is "untried", "up", "down", or "unreachable" if the route has never worked.
	State string `json:"state"`
	// InUse means that the connection's link is on this route.
	InUse bool `json:"in_use,omitempty"`
	// Error says why the route does not work, and FailedAt since when.
	Error    string    `json:"error,omitempty"`
	FailedAt time.Time `json:"failed_at,omitzero"`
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
	// PeerID says which node at that address is meant, as Addr.Node does.
	PeerID address.ID `json:"peer_id,omitzero"`
	TOS    uint8      `json:"tos"`
	Seq    uint64     `json:"seq"`
	Size   int        `json:"size_bytes"`
}

// Lister is called for queued datagrams while it reports true.
type Lister func(DatagramState) bool
