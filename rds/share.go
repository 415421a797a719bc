package rds

import (
	"cmp"
	"errors"
	"net/netip"
	"os"
	"os/user"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/attach"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/endpoint"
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

// ErrNodeRestarted is how a socket with [Config.Reattach] reports a restart of
// rdsd. It matches ENETRESET, and comes
//   - in a [DeliveryError] or a [Notification], for datagrams that may or may not have arrived;
//   - in a [RegionLost] notification for each region;
//   - from one receive, at the place where datagrams may be missing. The next one works again.
var ErrNodeRestarted = attach.ErrRestarted

// RegionLost says that a region has ended with rdsd, and that its memory is free.
// [Notification.Token] is its cookie. Only a socket with [Config.Reattach] gets it.
const RegionLost NotificationKind = 32

const attachOnlyEnv = "GORDS_ATTACH_ONLY"

// everAttached has the names of the nodes that this process has been attached to.
// Their owner may keep peers out, which a node started in its absence would not.
var everAttached sync.Map

// attachOnly returns the setting that says so, if one does.
func (c *Config) attachOnly() (setting string, err error) {
	switch value := os.Getenv(attachOnlyEnv); strings.ToLower(strings.TrimSpace(value)) {
	case "1", "true", "yes", "on":
		setting = attachOnlyEnv
	case "", "0", "false", "no", "off":
	default:
		return "", endpoint.Errorf(syscall.EINVAL, "%s is %q; set it to 1 or 0", attachOnlyEnv, value)
	}
	if c.AttachOnly {
		setting = "Config.AttachOnly"
	}
	return setting, nil
}

// checkOwnNode returns an error if this process must leave ip to rdsd.
func (c *Config) checkOwnNode(ip netip.Addr) error {
	setting, err := c.attachOnly()
	if setting != "" {
		return endpoint.Errorf(syscall.ENETDOWN, "%s leaves %v to rdsd; start rdsd on it, and use Listen", setting, ip)
	}
	if _, was := everAttached.Load(c.nodeAddr(ip)); was {
		return endpoint.Errorf(syscall.ENETDOWN,
			"this process has been attached on %v, and so starts no node there; Listen again when rdsd is back", ip)
	}
	return err
}

// checkExplicit is checkOwnNode for NewNode, which may be what starts rdsd itself.
func (c *Config) checkExplicit(ip netip.Addr) error {
	if c = cmp.Or(c, &Config{}); c.Shared && !c.AttachOnly {
		return nil
	}
	return c.checkOwnNode(ip)
}

// attach binds a socket of another process's node. It returns nil, nil if there
// is none to attach to, and this process may start its own.
func (c *Config) attach(addr Addr) (*Socket, error) {
	port, err := attach.Dial(attach.Options{
		Node: c.nodeAddr(addr.IP), Port: addr.Port, Embedded: c.AttachEmbedded, Reattach: c.Reattach,
		Spin: c.Spin, BusyPoll: c.BusyPoll,
	})
	switch {
	case err == nil:
		if err := c.access().checkShared(access{}); err != nil {
			_, _ = port.Close() // it has sent nothing
			return nil, err
		}
		everAttached.Store(c.nodeAddr(addr.IP), true)
		return newSocket(port, func() {}), nil
	case errors.Is(err, control.ErrNoNode):
		return nil, c.checkOwnNode(addr.IP)
	// Whoever merely took rdsd's name must not keep us from the address.
	case errors.Is(err, control.ErrUntrusted) && c.checkOwnNode(addr.IP) == nil:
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
