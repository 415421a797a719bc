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

// ErrNodeRestarted is how a socket with [Config.Reattach] reports a restart of
// rdsd. It matches ENETRESET, and comes
//   - in a [DeliveryError] or a [Notification], for datagrams that may or may not have arrived;
//   - in a [RegionLost] notification for each region;
//   - from one receive, even a [Peek], at the place where datagrams may be missing. The next one works again.
var ErrNodeRestarted = client.ErrRestarted

// RegionLost says that a region has ended with rdsd, and that its memory is free.
// [Notification.Token] is its cookie. A socket with [Config.Reattach] gets it for a restart,
// and any attached one if an RDMA device has lost its pages: see docs/memory-regions.md.
const RegionLost NotificationKind = 32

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
	return syserr.Errorf(syscall.EADDRINUSE,
		"%v belongs to %v; use another address or link port, or run rdsd on this one so that programs can share it", describePlace(owner.Addr), owner)
}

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
		Addr: n.place, Daemon: c.Shared, Groups: groups, Dir: c.SharedDir, Settings: c.settings("Logger"),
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
