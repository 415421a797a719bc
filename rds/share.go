//go:build linux && !gords_portable

package rds

import (
	"errors"
	"net/netip"
	"os/user"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/attach/client"
	"github.com/gords/gords/internal/attach/server"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/logqueue"
	"github.com/gords/gords/internal/syserr"
)

// sharing is what a node offers to other processes.
type sharing struct {
	service control.Service[StateQuery, NodeState]
	logger  *zap.Logger
	// attached serves their sockets, and control is nil if its name was taken.
	attached *server.Server
	control  atomic.Pointer[control.Server]
}

var _ attachedPort = (*client.Port)(nil)

// attach binds a socket of another process's node. It returns nil, nil if there
// is none to attach to, and this process may start its own.
func (c *Config) attach(addr Addr) (*Socket, error) {
	wanted := c.settings(processFields...)
	accept := func(node control.Node, settings control.Settings) error {
		err := checkSettings(wanted, settings)
		if err == nil {
			everAttached.Store(node.Addr, settings)
		}
		return err
	}
	port, err := client.Dial(client.Options{
		Node: c.place(addr), Port: addr.Port, RefuseIDs: c.RefuseClients, Embedded: c.AttachEmbedded, Reattach: c.Reattach,
		Spin: c.Spin, BusyPoll: c.BusyPoll, Accept: accept,
	})
	switch {
	case err == nil:
		if c.Logger != nil {
			logger, _ := logqueue.Wrap(c.Logger)
			logger.Info("attached to a node of another process, whose log has its links", zap.Stringer("node", addr.IP))
		}
		return newSocket(port, func() {}), nil
	case errors.Is(err, control.ErrNoNode):
		return nil, c.checkOwnNode(addr)
	// Whoever merely took rdsd's name must not keep us from the address.
	case errors.Is(err, control.ErrUntrusted) && c.checkOwnNode(addr) == nil:
		return nil, nil
	}
	return nil, err
}

// hasDaemon reports whether an rdsd may serve a place. A program that could not attach to it
// must hear why, since as a client it would silently do without rdsd's TLS and allow-list.
func hasDaemon(place netip.AddrPort) bool {
	node, err := control.Find(place)
	return node.Daemon && !errors.Is(err, control.ErrNoNode)
}

// nameOwner improves the error of a node that found its address in use.
func nameOwner(addr netip.AddrPort, err error) error {
	if !errors.Is(err, syscall.EADDRINUSE) {
		return err
	}
	nodes, _ := control.Discover() // without them, the error names nobody
	i := slices.IndexFunc(nodes, func(node control.Node) bool { return overlap(node.Addr, addr) })
	if i < 0 {
		return err
	}
	owner := nodes[i]
	switch {
	case owner.Addr != addr && addr.Addr().IsUnspecified():
		return syserr.Errorf(syscall.EADDRINUSE, "%v belongs to %v, so no node can have all addresses; "+
			"name an address, choose another link port as in :4000@20001, or run rdsd on all addresses", describePlace(owner.Addr), owner)
	case owner.Daemon:
		return syserr.Errorf(syscall.EADDRINUSE, "%v belongs to %v, which runs as %s; stop it, or share it through Listen (%v)",
			describePlace(owner.Addr), owner, owner.User(), control.ErrUntrusted)
	}
	if owner.Addr.Addr().IsUnspecified() {
		return syserr.Errorf(syscall.EADDRINUSE, "%v listens on %v; "+
			"choose another link port as in :4000@20001, or run rdsd on all addresses so that programs can share them", owner, describePlace(owner.Addr))
	}
	return syserr.Errorf(syscall.EADDRINUSE,
		"%v belongs to %v; use another address or link port, or run rdsd on this one so that programs can share it", describePlace(owner.Addr), owner)
}

func (*Config) checkSupported() error { return nil }

func (c *Config) sharedGroups() ([]int, error) {
	if c.SharedGroup == "" {
		return nil, nil
	}
	number := c.SharedGroup
	if group, err := user.LookupGroup(number); err == nil {
		number = group.Gid
	}
	id, err := strconv.ParseUint(number, 10, 32)
	if err != nil {
		return nil, syserr.Errorf(syscall.EINVAL, "group %q is unknown; create it, or give its number", c.SharedGroup)
	}
	return []int{int(id)}, nil
}

func (n *Node) prepareSharing(c *Config, groups []int) {
	n.logger = c.Logger
	n.attached = server.New(n.engine, c.MaxAttached, n.logger)
	n.service = control.Service[StateQuery, NodeState]{
		Addr: n.place, Daemon: c.Shared, Groups: groups, Dir: c.SharedDir, Settings: n.settings,
		State: n.State, Attach: n.attached.Attach, Owners: n.attached.Owners,
		Reset: func(peer netip.Addr, tos uint8) error { return n.engine.Reset(peer.Unmap(), tos) },
	}
	if isClient(n.place) {
		n.service.Client = n.engine.ID()
	}
}

// openControl fails only for a shared node: any other is of use without it.
func (n *Node) openControl() error {
	server, err := control.Listen(n.service)
	switch {
	case err == nil:
		n.control.Store(server)
	case n.service.Daemon:
		return err
	default:
		n.logger.Warn("rds-info cannot reach this node", zap.Stringer("node", n.IP()), zap.Error(err))
	}
	return nil
}

func (n *Node) closeAttached() []endpoint.Failure { return n.attached.Close() }

// stopSharing keeps the node in view of rds-info for as long as sockets linger.
func (n *Node) stopSharing() {
	n.attached.Close()
	if server := n.control.Load(); server != nil {
		server.Close()
	}
}

func (n *Node) addSharingCounters(counters map[string]uint64) {
	n.attached.AddCounters(counters)
	if server := n.control.Load(); server != nil {
		server.AddCounters(counters)
	}
}
