// Package report joins the snapshots of nodes into one [Report], and works out its
// findings. The commands show it as text, and package exporter as metrics.
//
// All text in a report may come from another process. It is kept as it came,
// and each output makes it harmless as a whole, not field by field.
package report

import (
	"net/netip"
	"time"

	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds"
)

// Kernel is the name and the kind of the kernel's RDS among the nodes.
const Kernel = "kernel"

// The kinds of gords nodes.
const Embedded, Client, Daemon = "embedded", "client", "rdsd"

// Report holds the rows of all sections. Its JSON keys are promised to users.
type Report struct {
	Time           time.Time       `json:"time"`
	Nodes          []Node          `json:"nodes"`
	Findings       []Finding       `json:"findings"`
	IBConnections  []IBConnection  `json:"ib_connections,omitzero"`
	TCPConnections []TCPConnection `json:"tcp_connections,omitzero"`
	Sockets        []Socket        `json:"sockets,omitzero"`
	Connections    []Connection    `json:"connections,omitzero"`
	Refusals       []Refusal       `json:"refusals,omitzero"`
	RefusedPorts   []RefusedPort   `json:"refused_ports,omitzero"`
	Datagrams      []Datagram      `json:"datagrams,omitzero"`
	Pools          []Pool          `json:"pools,omitzero"`
	Regions        []Region        `json:"regions,omitzero"`

	// Query is what was asked for, and Processes remembers each that was looked up.
	Query     Query           `json:"-"`
	Processes map[int]Process `json:"-"`
}

// Status says whether a node answered, and if not, why.
type Status string

const (
	Running Status = "running"
	Frozen  Status = "frozen"
	Denied  Status = "denied"
	Failed  Status = "failed"
)

// Node is a gords node, or the kernel's RDS.
type Node struct {
	// Name is a gords node's IP address and TCP port, or [Kernel]. A client has the port 0 and a number.
	Name string `json:"node"`
	// Kind is [Embedded], [Client], [Daemon] or [Kernel].
	Kind   string `json:"kind"`
	Status Status `json:"status"`
	Error  string `json:"error,omitempty"`
	PID    int    `json:"pid"`
	UID    int    `json:"uid"`
	Process
	// Version is that of the node's gords, with its commit. It is empty for the kernel, and before 0.2.0.
	Version       string            `json:"version,omitempty"`
	RDMAError     string            `json:"rdma_error,omitempty"`
	RDMAKeysError string            `json:"rdma_keys_error,omitempty"`
	TLSExpiresAt  time.Time         `json:"tls_expires_at,omitzero"`
	Counters      map[string]uint64 `json:"counters,omitempty"`
}

// Origin says whose row something is.
type Origin struct {
	Node  string     `json:"node"`
	Local netip.Addr `json:"local"`
}

// Socket is a bound port, or any socket of the kernel.
type Socket struct {
	Origin
	rds.SocketState
	Process
	// Inode is 0 for gords, whose sockets are no files.
	Inode uint64 `json:"inode,omitempty"`
}

// Connection is a stack's lasting state for one peer, or one of its paths. The kernel
// tells only the state, the transport, the sequence numbers and what is unacknowledged.
type Connection struct {
	Origin
	rds.ConnectionState
}

// Refusal is an address whose links a gords node did not keep.
type Refusal struct {
	Origin
	rds.Refusal
}

// RefusedPort is a port that refused datagrams from or to a gords node.
type RefusedPort struct {
	Origin
	rds.RefusedPort
}

// Datagram is a datagram in one of the queues.
type Datagram struct {
	Origin
	rds.DatagramState
}

// Pool is one size class of a gords node's pool of regions.
type Pool struct {
	Origin
	mr.Pool
}

// Region is a memory region of a gords node.
type Region struct {
	Origin
	mr.Region
	PID int `json:"pid"` // 0 once the owner's socket has closed
}

// TCPConnection is a TCP link. A gords node counts the three positions from
// the link's first byte, and the kernel from TCP's first sequence number.
type TCPConnection struct {
	Origin
	LocalPort    uint16         `json:"local_port"`
	Remote       netip.AddrPort `json:"remote"`
	HeaderRemain uint64         `json:"header_remain_bytes"`
	DataRemain   uint64         `json:"data_remain_bytes"`
	SentNext     uint32         `json:"sent_next"`
	ExpectedUna  uint32         `json:"expected_una"`
	SeenUna      uint32         `json:"seen_una"`
}

// IBConnection is an RDMA link. The kernel does not tell its queue pairs.
type IBConnection struct {
	Origin
	Peer          netip.Addr `json:"peer"`
	TOS           uint8      `json:"tos"`
	ServiceLevel  uint8      `json:"service_level"`
	LocalGID      netip.Addr `json:"local_gid"`
	RemoteGID     netip.Addr `json:"remote_gid"`
	LocalQP       uint32     `json:"local_qp"`
	RemoteQP      uint32     `json:"remote_qp"`
	SendSlots     int        `json:"send_slots"`
	RecvSlots     int        `json:"recv_slots"`
	SendSGEs      int        `json:"send_sges"`
	MaxRegions    int        `json:"max_regions"`
	RegionPages   int        `json:"region_pages"`
	CachedBuffers int        `json:"cached_buffers"`
}
