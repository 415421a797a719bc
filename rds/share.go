package rds

import (
	"cmp"
	"errors"
	"net/netip"
	"os/user"
	"strconv"
	"sync/atomic"
	"syscall"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds/internal/attach"
	"github.com/gords/gords/rds/internal/endpoint"
)

// sharing is what a node offers to other processes.
type sharing struct {
	service control.Service[StateQuery, NodeState]
	logger  *zap.Logger
	// attached serves their sockets, and control is nil if its name was taken.
	attached *attach.Server
	control  atomic.Pointer[control.Server]
}

// nodeAddr is the name by which other processes find the node on ip.
func (c *Config) nodeAddr(ip netip.Addr) netip.AddrPort {
	return netip.AddrPortFrom(ip, cmp.Or(c.Port, DefaultPort))
}

// attach binds a socket of another process's node. It returns nil, nil if there
// is none to attach to.
func (c *Config) attach(addr Addr) (*Socket, error) {
	port, err := attach.Dial(attach.Options{
		Node: c.nodeAddr(addr.IP), Port: addr.Port, Embedded: c.AttachEmbedded, Spin: c.Spin, BusyPoll: c.BusyPoll,
	})
	switch {
	case err == nil:
		if err := c.access().checkShared(access{}); err != nil {
			_, _ = port.Close() // it has sent nothing
			return nil, err
		}
		return newSocket(port, func() {}), nil
	// Whoever merely took rdsd's name must not keep us from the address.
	case errors.Is(err, control.ErrNoNode) || errors.Is(err, control.ErrUntrusted):
		return nil, nil
	}
	return nil, err
}

// nameOwner improves the error of a node that found its address in use.
func nameOwner(addr netip.AddrPort, err error) error {
	if !errors.Is(err, syscall.EADDRINUSE) {
		return err
	}
	owner, findErr := control.Find(addr)
	switch {
	case findErr != nil:
		return err
	case owner.Daemon:
		return endpoint.Errorf(syscall.EADDRINUSE, "%v belongs to %v, which runs as %s; stop it, or share it through Listen (%v)",
			addr.Addr(), owner, owner.User(), control.ErrUntrusted)
	}
	return endpoint.Errorf(syscall.EADDRINUSE,
		"%v belongs to %v; use another address, or run rdsd on this one so that programs can share it", addr.Addr(), owner)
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
		return nil, endpoint.Errorf(syscall.EINVAL, "group %q is unknown; create it, or give its number", c.SharedGroup)
	}
	return []int{int(id)}, nil
}

func (n *Node) prepareSharing(c *Config, groups []int) {
	n.logger = cmp.Or(c.Logger, zap.NewNop())
	n.attached = attach.NewServer(n.engine, cmp.Or(c.MaxAttached, attach.DefaultLimit), n.logger)
	n.service = control.Service[StateQuery, NodeState]{
		Addr: c.nodeAddr(n.ip), Daemon: c.Shared, Groups: groups, Dir: c.SharedDir,
		State: n.State, Attach: n.attached.Attach,
		Reset: func(peer netip.Addr, tos uint8) error { return n.engine.Reset(peer.Unmap(), tos) },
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
		n.logger.Warn("rds-info cannot reach this node", zap.Stringer("node", n.ip), zap.Error(err))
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
