package rds

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/peer"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/tcp"
)

// DefaultPort is the TCP port on which nodes and kernels listen for each other.
const DefaultPort = 16385

const minPeerTimeout = 10 * time.Millisecond

// Transport says which networks a node may use.
type Transport string

const (
	// TransportAuto chooses for each peer: RDMA if it comes up, else TCP. The
	// empty Transport means the same.
	TransportAuto Transport = "auto"
	// TransportTCP never uses an RDMA device.
	TransportTCP Transport = "tcp"
	// TransportRDMA never uses TCP, and fails to start without a device.
	TransportRDMA Transport = "rdma"
)

// Config holds the settings of a node. The zero value of each field is its
// default, and a nil *Config is all defaults.
type Config struct {
	Transport Transport
	// Port is the TCP port of this node and its peers, wherever an address names
	// no link port of its own. It is [DefaultPort] unless set. Another one lets gords
	// run beside the kernel's rds_tcp, but no kernel can be a peer then. It also
	// replaces the port of RDMA links.
	Port uint16
	// Paths is the number of TCP streams to each peer and type of service, from 1 to 8.
	// Each pair of sockets uses one of them. The default is 1. With more, the node also
	// invites a kernel to use its own eight.
	Paths int
	// Logger receives changes of links and transports. If it is nil, warnings and
	// errors go to the standard library's package log. Nothing waits for either:
	// lines that the log is too slow for are dropped and counted. For log/slog, see [LogTo].
	Logger *zap.Logger

	// PeerTimeout is how long a link may stay silent, despite heartbeats, or
	// take for its handshake, before it is replaced. The default is 10 s, and
	// the least 10 ms.
	PeerTimeout time.Duration
	// Spin is how long a blocked call may poll before it sleeps. The default
	// is 100 µs, used only while it pays; a negative value means never.
	// A wait for the answer to a large datagram may poll five times as long.
	// With GOMAXPROCS=1 or a quota of less than two CPUs it is 60 µs at most,
	// and with one CPU it is off. On Windows the default is never.
	Spin time.Duration
	// BusyPoll makes one blocked call at a time poll and never sleep. It gives
	// the lowest latency and takes a whole core.
	BusyPoll bool
	// BurstGap is how soon after a write to a link a send counts as part of a burst,
	// unless a call has blocked in between. The sends of a long burst share a later
	// write, at the cost of a wake-up. The default is 5 µs; raise it if sends are
	// further apart and their rate matters more than their latency.
	BurstGap time.Duration

	// Allow lists the addresses that may be peers, on either transport. Empty
	// means all. Listed peers may use the keys of an RDMA device without having
	// been sent a cookie.
	Allow []netip.Prefix
	// TLS turns on mutual TLS 1.3 for links over TCP. It needs RootCAs, and the
	// node's certificate as the only one in Certificates, or from GetCertificate
	// and GetClientCertificate. Each side checks that the other's certificate
	// names the IP address at which it is. ClientCAs defaults to RootCAs;
	// ClientAuth, ServerName, NextProtos and MinVersion are ignored. See also
	// [Node.SetTLS].
	TLS *tls.Config
	// VerifyPeer replaces the rule that a certificate names the peer's IP address, so
	// that DNS or SPIFFE names can be used, or clients behind NAT. It is called for each
	// link, in both directions, once the chain is verified, and an error refuses the
	// link. A peer that it accepts is believed to be at that address.
	VerifyPeer func(peer netip.Addr, certificate *x509.Certificate) error
	// Plaintext lists the peers that need no TLS although it is on: kernels,
	// and peers on RDMA, which has no encryption. Allow applies to them too.
	Plaintext []netip.Prefix

	// MaxPeers limits the connections that the node keeps, one for each peer
	// and type of service. The default is 16,384.
	MaxPeers int
	// MaxHandshakes limits the accepted links that have yet to identify
	// themselves; a new one displaces the oldest. The default is 1,024.
	MaxHandshakes int

	// MaxRegions limits registered regions. The default is 2,048.
	MaxRegions int
	// MaxPinnedBytes limits the size of all registered regions together. The
	// default is 2 GiB.
	MaxPinnedBytes int64
	// LazyInvalidation makes freed keys of an RDMA device invalid in batches,
	// as Linux does. Frees get cheaper, but a late operation can touch the
	// memory until the next flush: see [Socket.FlushRegions].
	LazyInvalidation bool
	// RDMASendSlots and RDMARecvSlots are how many sends and receives each RDMA
	// link can hold, from 4 to 4,096. The default is 128. With a kernel, a receive
	// locks 4 KiB of memory, and a send 2 KiB. Gords nodes use at most 16 receives.
	RDMASendSlots, RDMARecvSlots int

	// Shared makes [Listen] in other processes attach to this node, as it does
	// to rdsd. When that node has gone, Listen with Shared starts the next one. That needs
	// the same Allow and Plaintext as the old node, and TLS if the old node had it.
	Shared bool
	// SharedGroup is the name or number of a group whose members may attach
	// and read the node's state, as its own user and root always may.
	SharedGroup string
	// SharedDir is a directory in which a Shared node also has a socket file, for
	// programs in containers that name it in GORDS_CONTROL_DIR.
	SharedDir string
	// MaxAttached limits the sockets of other processes. The default is 1,024.
	MaxAttached int
	// AttachEmbedded lets [Config.Listen] attach to another program's node even
	// if that is not Shared. It is for tools: the socket ends with that program.
	AttachEmbedded bool
	// AttachOnly makes [Config.Listen] attach to rdsd or fail with ENETDOWN, and
	// never use a node in this process. GORDS_ATTACH_ONLY=1 in the environment does the
	// same, and so does GORDS_CONTROL_DIR unless GORDS_ATTACH_ONLY is 0.
	AttachOnly bool
	// Reattach makes an attached socket outlive a restart of rdsd, with its port,
	// peer and options. Calls wait for the next rdsd, and what was lost with the
	// last one is reported as [ErrNodeRestarted].
	Reattach bool
	// RefuseClients makes the socket of [Config.Listen], or those of [Node.Listen], refuse
	// datagrams whose source has an [Addr.Node]. It is for a program that keeps only an IP
	// address and a port, and so would answer another node. Their senders get an error
	// that matches EOPNOTSUPP.
	RefuseClients bool
}

func (c *Config) validate(ip netip.Addr) error {
	switch c.Transport {
	case "", TransportAuto, TransportTCP, TransportRDMA:
	default:
		return syserr.Errorf(syscall.EINVAL, "transport %q is unknown; choose auto, tcp or rdma", c.Transport)
	}
	if c.PeerTimeout < 0 || c.BurstGap < 0 || c.MaxPeers < 0 || c.MaxHandshakes < 0 || c.MaxRegions < 0 || c.MaxPinnedBytes < 0 || c.MaxAttached < 0 {
		return syserr.Errorf(syscall.EINVAL, "a limit or timeout in Config is negative; leave it 0 for the default")
	}
	if c.Paths < 0 || c.Paths > wire.MaxPaths {
		return syserr.Errorf(syscall.EINVAL, "Config.Paths is %d; choose from 1 to %d", c.Paths, wire.MaxPaths)
	}
	if c.PeerTimeout != 0 && c.PeerTimeout < minPeerTimeout {
		return syserr.Errorf(syscall.EINVAL,
			"Config.PeerTimeout (--peer-timeout) is %v, in which no peer can answer; give at least %v, such as 10s",
			c.PeerTimeout, minPeerTimeout)
	}
	if c.SharedDir != "" && !c.Shared {
		return syserr.Errorf(syscall.EINVAL, "Config.SharedDir serves only a node that is shared; set Config.Shared")
	}
	for _, slots := range []int{c.RDMASendSlots, c.RDMARecvSlots} {
		if slots != 0 && (slots < 4 || slots > 4096) {
			return syserr.Errorf(syscall.EINVAL, "Config.RDMASendSlots or Config.RDMARecvSlots is %d; give 4 to 4096, or 0 for the default", slots)
		}
	}
	return cmp.Or(c.validateAccess(ip), c.checkSupported())
}

func (c *Config) engine(place netip.AddrPort, secure *nodeTLS, distrust *atomic.Pointer[string]) engine.Config {
	ip, client := place.Addr(), isClient(place)
	config := engine.Config{
		Addr: ip, Logger: c.Logger, PeerTimeout: c.PeerTimeout, Spin: c.Spin, BusyPoll: c.BusyPoll, BurstGap: c.BurstGap,
		Peers: peer.Config{
			LinkPort: place.Port(), DefaultLinkPort: c.Port, Client: client, Wildcard: ip.IsUnspecified() && !client,
			Allow: c.Allow, TLS: c.TLS != nil, Plaintext: slices.Clone(c.Plaintext),
			MaxPeers: c.MaxPeers, MaxHandshakes: c.MaxHandshakes, Paths: c.Paths, WatchHost: hostaddr.Watch,
		},
		Regions: mr.Config{Limit: c.MaxRegions, MaxPinnedBytes: c.MaxPinnedBytes, Lazy: c.LazyInvalidation},
	}
	if c.Transport != TransportTCP {
		config.Peers.Transports = append(config.Peers.Transports, transport.RDMA(c.rdma(place, distrust)))
	}
	if c.Transport != TransportRDMA {
		settings := tcp.Config{Addr: ip, Port: c.Port, ListenPort: place.Port(), DialOnly: client, Plaintext: config.Peers.Plaintext}
		if secure != nil {
			settings.CurrentTLS, settings.VerifyPeer = secure.current.Load, c.VerifyPeer
		}
		open := func(h transport.Handler) (transport.Transport, error) { return tcp.Listen(settings, h) }
		config.Peers.Transports = append(config.Peers.Transports, transport.TCP(open))
	}
	return config
}
