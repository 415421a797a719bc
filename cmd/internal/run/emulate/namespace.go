//go:build linux && !gords_portable

package emulate

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/rds"
)

// A node opens links from any thread, so it cannot be in another network namespace
// than its process. For an address there, a further process hosts the node, and the
// sockets attach to that.

// hostEnv is set for such a process. Its standard input is its channel.
const hostEnv = "GORDS_NODE_HOST"

// hostRequest is the node that a host is to run. The reply is a [syserr.Error], zero for success.
type hostRequest struct {
	IP               netip.Addr
	Transport        rds.Transport
	Port             uint16
	Paths            int
	LazyInvalidation bool
}

// networkOf returns the caller's network namespace, or nil if that is ours.
func (e *Emulator) networkOf(c *call) (*os.File, error) {
	switch shared, err := c.SharesNamespace("net"); {
	case err != nil:
		return nil, e.unreachable()
	case shared:
		return nil, nil
	}
	network, err := c.OpenNetwork()
	if err == nil {
		err = seccomp.InNetwork(network, func() error { return nil })
	}
	if err != nil {
		network.Close()
		e.remark(e.log.Warn, "a process in another network namespace asked for an RDS socket, and gets EAFNOSUPPORT; "+
			"give rds-run CAP_SYS_ADMIN, or start it in that namespace")
		return nil, unix.EAFNOSUPPORT
	}
	return network, nil
}

// hostIn sees to it that an address in another namespace has a node.
func (n *nodes) hostIn(network *os.File, ip netip.Addr) error {
	if n.protected() {
		return syserr.New(unix.EOPNOTSUPP, "--allow and TLS cannot protect a node in another network namespace; start rds-run in that one")
	}
	return seccomp.InNetwork(network, func() error {
		if _, err := n.findOther(ip); err == nil {
			return nil
		}
		c := &n.config
		channel, err := startHost(hostRequest{ip, c.Transport, c.Port, c.Paths, c.LazyInvalidation})
		if err != nil {
			return err
		}
		n.mu.Lock()
		defer n.mu.Unlock()
		n.hosts = append(n.hosts, channel)
		return nil
	})
}

func startHost(request hostRequest) (*os.File, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	channel, theirs := os.NewFile(uintptr(ends[0]), "host"), uintptr(ends[1])
	// It is the front's child, since the supervisor waits for all its own.
	_, err = syscall.ForkExec("/proc/self/exe", os.Args[:1], &syscall.ProcAttr{
		Env: append(os.Environ(), hostEnv+"=1"), Files: []uintptr{theirs, theirs, theirs}, Sys: &syscall.SysProcAttr{Cloneflags: unix.CLONE_PARENT},
	})
	unix.Close(ends[1])
	var reply syserr.Error
	if err == nil {
		_ = json.NewEncoder(channel).Encode(request) // if it has gone, the reply is missing
		err = json.NewDecoder(channel).Decode(&reply)
	}
	switch {
	case err != nil:
		err = fmt.Errorf("start a process for the node: %w", err)
	case reply.Errno != 0:
		err = syserr.New(reply.Errno, reply.Text)
	default:
		return channel, nil
	}
	channel.Close()
	return nil, err
}

// IsNodeHost reports whether this process is to call [HostNode].
func IsNodeHost() bool { return os.Getenv(hostEnv) != "" }

// HostNode runs a node until the supervisor has ended and no socket is left on it.
func HostNode() {
	var r hostRequest
	var node *rds.Node
	err := json.NewDecoder(os.Stdin).Decode(&r)
	if err == nil {
		node, err = rds.NewNode(r.IP.String(), &rds.Config{Transport: r.Transport, Port: r.Port, Paths: r.Paths, LazyInvalidation: r.LazyInvalidation})
	}
	if err != nil {
		_ = json.NewEncoder(os.Stdin).Encode(syserr.Error{Errno: errnoOf(err), Text: err.Error()}) // the supervisor may have gone
		return
	}
	defer node.Close()
	_ = json.NewEncoder(os.Stdin).Encode(syserr.Error{})
	_, _ = io.Copy(io.Discard, os.Stdin)
	for !isIdle(node) {
		time.Sleep(followPause)
	}
}
