package rds

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/logqueue"
)

// Node is the RDS stack for one local IP address, or for all. Most programs need none of
// their own: [Listen] starts and stops nodes as needed. A Node is safe for
// concurrent use.
type Node struct {
	engine   *engine.Node
	place    netip.AddrPort
	config   Config // with its defaults; its slices may have changed since
	settings control.Settings
	tls      *nodeTLS
	log      *logqueue.Queue
	distrust atomic.Pointer[string] // why the RDMA device holds no keys
	// explicit nodes run until Close, others until their last socket closes.
	explicit bool
	stop     func()
	stopped  chan struct{}
	sharing

	// These are guarded by running.mu.
	sockets  int
	stopping bool
}

// running holds the nodes of this process. Its lock is taken before an engine's.
var running = struct {
	mu      sync.Mutex
	nodes   map[netip.AddrPort]*Node
	clients map[*Node]bool
}{nodes: map[netip.AddrPort]*Node{}, clients: map[*Node]bool{}}

// Nodes returns the nodes that run in this process, in no order. Those that [Listen] has
// started are among them, and rdsd's are not.
func Nodes() []*Node {
	running.mu.Lock()
	defer running.mu.Unlock()
	return slices.AppendSeq(slices.Collect(maps.Values(running.nodes)), maps.Keys(running.clients))
}

// NewNode starts a node on a local IP address or host name, or on all addresses if
// host is empty. A link port may follow, as in "10.0.0.1@20001". The node runs, and
// answers pings, until it is closed; [Listen] in this process uses it too.
// Datagrams that reach it before their port is bound are refused. Where [Listen]
// would only attach, it starts no node but one with [Config.Shared].
func NewNode(host string, config *Config) (*Node, error) {
	host, suffix := cutSuffix(host)
	l, err := resolveLocal(host, 0, suffix)
	if err != nil {
		return nil, opError("listen", Addr{}, Addr{}, err)
	}
	n, err := withLinkPort(l, cmp.Or(config, &Config{}).startExplicit)
	return n, opError("listen", l.Addr, Addr{}, err)
}

func (c *Config) startExplicit(addr Addr) (*Node, error) {
	if err := c.validate(addr.IP); err != nil {
		return nil, err
	}
	c.lockNodes(addr)
	defer running.mu.Unlock()
	place := c.place(addr)
	if err := checkVacant(place); err != nil {
		return nil, err
	}
	if !c.Shared || c.AttachOnly { // a shared node may be rdsd itself
		if err := c.checkOwnNode(addr); err != nil {
			return nil, err
		}
	}
	n, err := newNode(place, c)
	if err != nil {
		return nil, err
	}
	n.explicit = true
	if err := n.start(); err != nil {
		return nil, nameOwner(n.place, err)
	}
	return n, nil
}

// newNode takes a config that is valid.
func newNode(place netip.AddrPort, config *Config) (*Node, error) {
	groups, err := config.sharedGroups()
	if err != nil {
		return nil, err
	}
	config = config.withDefaults()
	n := &Node{place: place, config: *config, settings: config.settings("Logger"), tls: newNodeTLS(config.TLS), stopped: make(chan struct{})}
	config.Logger, n.log = logqueue.Wrap(config.Logger)
	n.engine, err = engine.New(config.engine(place, n.tls, &n.distrust), engine.Native())
	if err != nil {
		return nil, err
	}
	n.prepareSharing(config, groups)
	n.stop = sync.OnceFunc(n.shutDown)
	return n, nil
}

// start opens the node to peers, or closes it. It is called with running.mu.
func (n *Node) start() error {
	err := n.engine.Start()
	if err == nil {
		err = n.openControl()
	}
	switch {
	case err != nil:
		n.engine.Close()
	case isClient(n.place):
		running.clients[n] = true
	default:
		running.nodes[n.place] = n
	}
	return err
}

func (n *Node) shutDown() {
	n.stopSharing()
	n.engine.Close()
	running.mu.Lock()
	delete(running.nodes, n.place)
	delete(running.clients, n)
	running.mu.Unlock()
	close(n.stopped)
	n.log.Flush()
}

// IP returns the node's address, which is :: if it has all.
func (n *Node) IP() netip.Addr { return n.place.Addr() }

// Listen binds a socket to an RDS port of the node. Port 0 picks a free one.
func (n *Node) Listen(port uint16) (*Socket, error) {
	running.mu.Lock()
	defer running.mu.Unlock()
	addr := Addr{IP: n.IP(), Port: port}
	s, err := n.bind(addr, &n.config)
	return s, opError("listen", addr, Addr{}, err)
}

// bind is called with running.mu.
func (n *Node) bind(addr Addr, c *Config) (*Socket, error) {
	if n.stopping {
		return nil, net.ErrClosed
	}
	port, err := n.engine.BindAt(addr.IP, addr.Port, c.RefuseClients)
	if err != nil {
		return nil, err
	}
	n.sockets++
	return newSocket(port, n.socketClosed), nil
}

func (n *Node) socketClosed() {
	running.mu.Lock()
	n.sockets--
	last := n.sockets == 0 && !n.explicit
	n.stopping = n.stopping || last
	running.mu.Unlock()
	if last {
		n.stop()
	}
}

// Reset breaks the node's links to the peers at an address, for one type of service, as a fault in
// the network would. The connection recovers by itself and loses nothing, but
// for RDMA operations in flight to a kernel. If no such
// link is up, the error matches ENOTCONN.
func (n *Node) Reset(peer netip.Addr, tos uint8) error {
	return opError("reset", Addr{IP: n.IP()}, Addr{IP: peer}, n.engine.Reset(peer.Unmap(), tos))
}

// Close closes the node's sockets, which linger together, sends its last
// acknowledgements and frees the address. It reports failures as
// [Socket.Close] does. Further calls return nil.
func (n *Node) Close() error {
	running.mu.Lock()
	n.stopping = true
	running.mu.Unlock()
	failures := append(n.closeAttached(), n.engine.ClosePorts()...)
	n.stop()
	return opError("close", Addr{IP: n.IP()}, Addr{}, joinFailures(failures, nil))
}
