package rds

import (
	"cmp"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/logqueue"
	"github.com/gords/gords/internal/memory/lending"
)

// Node is the RDS stack for one local IP address. Most programs need none of
// their own: [Listen] starts and stops nodes as needed. A Node is safe for
// concurrent use.
type Node struct {
	engine   *engine.Node
	ip       netip.Addr
	port     uint16
	access   access
	tls      *nodeTLS
	log      *logqueue.Queue
	distrust *atomic.Pointer[string] // why the RDMA device holds no keys
	// transport, paths and lazy are kept for snapshots.
	transport Transport
	paths     int
	lazy      bool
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
	mu    sync.Mutex
	nodes map[netip.Addr]*Node
}{nodes: map[netip.Addr]*Node{}}

// Listen binds a socket to an address such as "10.0.0.1:4000", "[::1]:0" or
// "host:4000". The IP address must be one of this host's, and each 127.x.y.z
// counts as one. Port 0 picks a free port.
//
// It shares the node that this process has for the IP address, or attaches to an
// rdsd that serves it, or starts a node that stops again with its last socket. A
// process that has been attached on an address never starts a node there: while
// rdsd is away, the error matches ENETDOWN. See also [Config.AttachOnly].
func Listen(address string) (*Socket, error) { return (*Config)(nil).Listen(address) }

// Listen is like the function [Listen], and applies c if it has to start a node.
// It fails rather than share a node that lacks the Allow or TLS of c, or with
// either of them set, attach to another process's node.
func (c *Config) Listen(address string) (*Socket, error) {
	addr, err := resolveAddr(address)
	if err != nil {
		return nil, opError("listen", Addr{}, Addr{}, err)
	}
	s, err := c.listen(addr)
	return s, opError("listen", addr, Addr{}, err)
}

func (c *Config) listen(addr Addr) (*Socket, error) {
	if c == nil {
		c = &Config{}
	}
	only, err := c.attachOnly()
	if err != nil {
		return nil, err
	}
	running.mu.Lock()
	own := liveNode(addr.IP) != nil
	running.mu.Unlock()
	if !own || only != "" { // a frozen rdsd must not hold up the other addresses
		if s, err := c.attach(addr); s != nil || err != nil {
			return s, err
		}
	}

	running.mu.Lock()
	defer running.mu.Unlock()
	if n := liveNode(addr.IP); n != nil {
		if err := c.access().checkShared(n.access); err != nil {
			return nil, err
		}
		return n.bind(addr.Port)
	}
	if err := c.checkOwnNode(addr.IP); err != nil { // the node that we meant to share has stopped
		return nil, err
	}
	n, err := newNode(addr.IP, c)
	if err != nil {
		return nil, err
	}
	// Binding comes first, or datagrams that wait for this socket would be refused.
	s, err := n.bind(addr.Port)
	if err != nil {
		n.engine.Close()
		return nil, err
	}
	if err := n.start(); err != nil {
		return nil, err
	}
	return s, nil
}

// NewNode starts a node on a local IP address or host name. It runs, and
// answers pings, until it is closed; [Listen] in this process uses it too.
// Datagrams that reach it before their port is bound are refused. Where [Listen]
// would only attach, it starts no node but one with [Config.Shared].
func NewNode(host string, config *Config) (*Node, error) {
	ip, err := resolveHost(host)
	if err != nil {
		return nil, opError("listen", Addr{}, Addr{}, err)
	}
	n, err := startExplicit(ip, config)
	return n, opError("listen", Addr{IP: ip}, Addr{}, err)
}

func startExplicit(ip netip.Addr, config *Config) (*Node, error) {
	running.mu.Lock()
	defer running.mu.Unlock()
	if liveNode(ip) != nil {
		return nil, endpoint.Errorf(syscall.EADDRINUSE,
			"this process already has a node on %v; share it through Listen, or close it first", ip)
	}
	if err := config.checkExplicit(ip); err != nil {
		return nil, err
	}
	n, err := newNode(ip, config)
	if err != nil {
		return nil, err
	}
	n.explicit = true
	if err := n.start(); err != nil {
		return nil, err
	}
	return n, nil
}

// liveNode returns the node on ip, after waiting for one that is stopping to
// free the address. It is called with running.mu, and releases it to wait.
func liveNode(ip netip.Addr) *Node {
	for {
		n := running.nodes[ip]
		if n == nil || !n.stopping {
			return n
		}
		running.mu.Unlock()
		<-n.stopped
		running.mu.Lock()
	}
}

func newNode(ip netip.Addr, config *Config) (*Node, error) {
	if config == nil {
		config = &Config{}
	}
	if err := config.validate(ip); err != nil {
		return nil, err
	}
	groups, err := config.sharedGroups()
	if err != nil {
		return nil, err
	}
	secure := newNodeTLS(config.TLS)
	logger, log := logqueue.Wrap(config.Logger)
	config = new(*config)
	config.Logger = logger
	distrust := new(atomic.Pointer[string])
	e, err := engine.New(config.engine(ip, secure, distrust), engine.Native())
	if err != nil {
		return nil, err
	}
	n := &Node{
		engine: e, ip: ip, port: cmp.Or(config.Port, DefaultPort), access: config.access(), tls: secure, log: log, distrust: distrust,
		transport: cmp.Or(config.Transport, TransportAuto), paths: max(config.Paths, 1), lazy: config.LazyInvalidation,
		stopped: make(chan struct{}),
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
	if err != nil {
		n.engine.Close()
		return nameOwner(n.service.Addr, err)
	}
	running.nodes[n.ip] = n
	return nil
}

func (n *Node) shutDown() {
	n.stopSharing()
	n.engine.Close()
	running.mu.Lock()
	delete(running.nodes, n.ip)
	running.mu.Unlock()
	close(n.stopped)
	n.log.Flush()
}

// IP returns the node's address.
func (n *Node) IP() netip.Addr { return n.ip }

// Listen binds a socket to an RDS port of the node. Port 0 picks a free one.
func (n *Node) Listen(port uint16) (*Socket, error) {
	running.mu.Lock()
	defer running.mu.Unlock()
	s, err := n.bind(port)
	return s, opError("listen", Addr{n.ip, port}, Addr{}, err)
}

// bind is called with running.mu.
func (n *Node) bind(number uint16) (*Socket, error) {
	if n.stopping {
		return nil, net.ErrClosed
	}
	port, err := n.engine.Bind(number)
	if err != nil {
		return nil, err
	}
	n.sockets++
	s := newSocket(lending.New(port, n.engine.Regions()), n.socketClosed)
	s.regions = n.engine.Regions()
	return s, nil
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

// Reset breaks the node's link to a peer for one type of service, as a fault in
// the network would. The connection recovers by itself and loses nothing, but
// for RDMA operations in flight to a kernel. If no such
// link is up, the error matches ENOTCONN.
func (n *Node) Reset(peer netip.Addr, tos uint8) error {
	return opError("reset", Addr{IP: n.ip}, Addr{IP: peer}, n.engine.Reset(peer.Unmap(), tos))
}

// Close closes the node's sockets, which linger together, sends its last
// acknowledgements and frees the address. It reports failures as
// [Socket.Close] does. Further calls return nil.
func (n *Node) Close() error {
	running.mu.Lock()
	n.stopping = true
	running.mu.Unlock()
	failures := append(n.attached.Close(), n.engine.ClosePorts()...)
	n.stop()
	return opError("close", Addr{IP: n.ip}, Addr{}, joinFailures(failures, nil))
}
