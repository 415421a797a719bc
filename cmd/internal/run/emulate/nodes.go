//go:build linux && !gords_portable

package emulate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/cmd/internal/run/seccomp"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
)

// A node that another process is just starting holds its address for a moment
// before it can be found.
const (
	startTries = 10
	startPause = 20 * time.Millisecond
)

// followPause is how often to look for a node that its process may have closed.
const followPause = time.Second

// nodes are those that this process runs. Like the kernel's stack, they stay up
// between sockets, so that peers see no restart.
type nodes struct {
	config rds.Config

	mu  sync.Mutex
	own map[netip.Addr]*rds.Node
	// followed has the addresses on which sockets have attached.
	followed map[netip.Addr]bool
	// hosts has the channels to the processes that run nodes in other namespaces.
	hosts    []*os.File
	stopping bool
}

// unservedError is a failure of bind that its errno does not explain.
type unservedError struct {
	ip    netip.Addr
	cause error
}

func (e unservedError) Error() string {
	return fmt.Sprintf("cannot use %v: %s", e.ip, cli.Describe(e.cause))
}

func (e unservedError) Unwrap() error { return e.cause }

// listen binds a port of whichever node serves the address, or of a new one.
func (n *nodes) listen(local rds.Addr, caller seccomp.Identity, network *os.File) (port *rds.Socket, err error) {
	config := n.config
	config.BurstGap = 0 // it is for our own nodes
	find := n.find
	if network != nil {
		config.AttachOnly = true
		config.Reattach = false // it would look for the next node in the wrong namespace
		find = func(ip netip.Addr) (*rds.Node, error) { return nil, n.hostIn(network, ip) }
	}
	node, err := find(local.IP)
	for try := 1; try < startTries && errors.Is(err, unix.EADDRINUSE); try++ {
		time.Sleep(startPause)
		node, err = find(local.IP)
	}
	switch {
	case errors.Is(err, unix.EADDRNOTAVAIL):
		return nil, err
	case err != nil:
		return nil, unservedError{local.IP, err}
	case node != nil:
		return node.Listen(local.Port)
	}
	err = caller.Do(network, func() (err error) {
		port, err = config.Listen(local.String())
		return err
	})
	if err == nil && network == nil {
		n.startFollowing(local.IP)
	}
	portAlone := errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EADDRINUSE) && !n.particular()
	if err != nil && !portAlone {
		return nil, unservedError{local.IP, err}
	}
	return port, err
}

func (n *nodes) protected() bool { return n.config.TLS != nil || n.config.Allow != nil }

// particular reports whether another process's node may be refused for its settings.
func (n *nodes) particular() bool {
	c := &n.config
	return n.protected() || c.Paths != 0 || c.LazyInvalidation || cmp.Or(c.Transport, rds.TransportAuto) != rds.TransportAuto
}

func (n *nodes) findOther(ip netip.Addr) (control.Node, error) {
	return control.Find(netip.AddrPortFrom(ip, cmp.Or(n.config.Port, rds.DefaultPort)))
}

// find returns our node on an address, or nil if another process is to serve it.
func (n *nodes) find(ip netip.Addr) (*rds.Node, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if node := n.own[ip]; node != nil {
		return node, nil
	}
	if n.stopping {
		return nil, net.ErrClosed
	}
	if _, err := n.findOther(ip); err == nil {
		return nil, nil
	}
	node, err := rds.NewNode(ip.String(), &n.config)
	if err != nil {
		return nil, err
	}
	n.own[ip] = node
	return node, nil
}

// startFollowing is for an address on which a socket has attached.
func (n *nodes) startFollowing(ip netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.followed[ip] {
		n.followed[ip] = true
		go n.follow(ip)
	}
}

// follow starts a node when that of another program has ended, unless somebody else
// is quicker. Our sockets attach to either by themselves.
func (n *nodes) follow(ip netip.Addr) {
	for {
		other, err := n.findOther(ip)
		switch {
		case err != nil:
			if node, _ := n.find(ip); node != nil { // only its like may follow a node that kept peers out
				return
			}
			time.Sleep(startPause * startTries)
		case other.Daemon:
			return
		default:
			awaitExit(other.PID, followPause)
		}
	}
}

func awaitExit(pid int, limit time.Duration) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil { // it has gone, or is in another PID namespace
		time.Sleep(startPause * startTries)
		return
	}
	defer unix.Close(process)
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, int(limit.Milliseconds())) // a signal only ends it early
}

func (n *nodes) addresses() []netip.Addr {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.AppendSeq([]netip.Addr{}, maps.Keys(n.own))
}

func (n *nodes) stop(force bool) (all bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stopping = true
	for _, host := range n.hosts {
		host.Close()
	}
	n.hosts = nil
	for ip, node := range n.own {
		if force || isIdle(node) {
			node.Close()
			delete(n.own, ip)
		}
	}
	return len(n.own) == 0
}

func isIdle(node *rds.Node) bool { return len(node.State(rds.StateQuery{}).Sockets) == 0 }
