package emulate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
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

// nodes are those that this process runs. Like the kernel's stack, they stay up
// between sockets, so that peers see no restart.
type nodes struct {
	config rds.Config

	mu  sync.Mutex
	own map[netip.Addr]*rds.Node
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
func (n *nodes) listen(local rds.Addr, caller seccomp.Identity) (port *rds.Socket, err error) {
	node, err := n.find(local.IP)
	for try := 1; try < startTries && errors.Is(err, unix.EADDRINUSE); try++ {
		time.Sleep(startPause)
		node, err = n.find(local.IP)
	}
	switch {
	case errors.Is(err, unix.EADDRNOTAVAIL):
		return nil, err
	case err != nil:
		return nil, unservedError{local.IP, err}
	case node != nil:
		return node.Listen(local.Port)
	}
	err = caller.Do(func() (err error) {
		port, err = n.config.Listen(local.String())
		return err
	})
	portAlone := errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EADDRINUSE) && n.config.TLS == nil && n.config.Allow == nil
	if err != nil && !portAlone {
		return nil, unservedError{local.IP, err}
	}
	return port, err
}

// find returns our node on an address, or nil if another process is to serve it.
func (n *nodes) find(ip netip.Addr) (*rds.Node, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if node := n.own[ip]; node != nil {
		return node, nil
	}
	if _, err := control.Find(netip.AddrPortFrom(ip, cmp.Or(n.config.Port, rds.DefaultPort))); err == nil {
		return nil, nil
	}
	node, err := rds.NewNode(ip.String(), &n.config)
	if err != nil {
		return nil, err
	}
	if n.own == nil {
		n.own = map[netip.Addr]*rds.Node{}
	}
	n.own[ip] = node
	return node, nil
}

func (n *nodes) addresses() []netip.Addr {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.AppendSeq([]netip.Addr{}, maps.Keys(n.own))
}

func (n *nodes) stopIdle() (all bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for ip, node := range n.own {
		if len(node.State(rds.StateQuery{}).Sockets) == 0 {
			node.Close()
			delete(n.own, ip)
		}
	}
	return len(n.own) == 0
}
