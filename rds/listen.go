package rds

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/syserr"
)

// Listen binds a socket to an address such as "10.0.0.1:4000", "[::1]:0" or
// "host:4000". The IP address must be one of this host's, and each 127.x.y.z
// counts as one. Port 0 picks a free port.
//
// With no host, as in ":4000", or with 0.0.0.0 or ::, the socket is on all addresses
// of both families, and answers from the one that was asked. "10.0.0.1:4000@20001"
// is on a node whose links are on TCP port 20001, and @0 picks a free one.
//
// ":0" binds a client: it can send to any address, and takes no TCP port. Peers can
// answer it, but cannot send to it first, and kernels cannot talk to it. "10.0.0.1:0"
// is a client too if a process other than rdsd has that address.
//
// Otherwise it shares the node that this process has for the IP address, or attaches to an
// rdsd that serves it, or starts a node that stops again with its last socket. A
// process that has been attached to rdsd starts no node on that address, unless
// with [Config.Shared]: while rdsd is away, the error matches ENETDOWN. See also
// [Config.AttachOnly].
func Listen(address string) (*Socket, error) { return (*Config)(nil).Listen(address) }

// Listen is like the function [Listen], and applies c if it has to start a node.
//
// If the address has a node already, each field that is set must agree with that
// node's, or the error matches EADDRINUSE and names the field. A node in another
// process never agrees with TLS, which cannot be compared. Logger, Spin, BusyPoll
// and BurstGap are for this process, so they are compared only with a node in it.
func (c *Config) Listen(address string) (*Socket, error) {
	var l local
	host, port, suffix, err := splitAddr(address)
	if err == nil {
		l, err = resolveLocal(host, port, suffix)
	}
	if err != nil {
		return nil, opError("listen", Addr{}, Addr{}, err)
	}
	config := *cmp.Or(c, &Config{})
	if suffix != "" { // a node with another default would send the socket's datagrams elsewhere
		config.Port = cmp.Or(config.Port, DefaultPort)
	}
	s, err := withLinkPort(l, config.listen)
	return s, opError("listen", l.Addr, Addr{}, err)
}

func (c *Config) listen(addr Addr) (*Socket, error) {
	only, err := c.attachOnly()
	err = cmp.Or(err, c.validate(addr.IP))
	if err != nil {
		return nil, err
	}
	if addr.IP.IsUnspecified() && c.mayBeClient(addr) {
		running.mu.Lock()
		defer running.mu.Unlock()
		return c.bindClient(addr.IP)
	}
	if !c.hasNode(addr) || only != "" { // a frozen rdsd must not hold up the other addresses
		s, err := c.attach(addr)
		if s != nil || err != nil {
			return s, err
		}
	}

	n := c.lockNodes(addr)
	defer running.mu.Unlock()
	if n != nil {
		if err := c.checkSharing(n); err != nil {
			return nil, err
		}
		return n.bind(addr, c)
	}
	if err := c.checkOwnNode(addr); err != nil { // the node that we meant to share has stopped
		return nil, err
	}
	if err := checkVacant(c.place(addr)); err != nil {
		return nil, err
	}
	s, err := c.startAndBind(c.place(addr), addr)
	if errors.Is(err, syscall.EADDRINUSE) && c.mayBeClient(addr) && !hasDaemon(c.place(addr)) {
		return c.bindClient(addr.IP)
	}
	return s, nameOwner(c.place(addr), err)
}

// startAndBind starts a node for its first socket. It is called with running.mu.
func (c *Config) startAndBind(place netip.AddrPort, addr Addr) (*Socket, error) {
	n, err := newNode(place, c)
	if err != nil {
		return nil, err
	}
	// Binding comes first, or datagrams that wait for this socket would be refused.
	s, err := n.bind(addr, c)
	if err != nil {
		n.engine.Close()
		return nil, err
	}
	if err := n.start(); err != nil {
		return nil, err
	}
	return s, nil
}

const attachOnlyEnv = "GORDS_ATTACH_ONLY"

// everAttached has the settings of the nodes that this process has been attached
// to, by place. Their owner may keep peers out, which a node started in its absence would not.
var everAttached sync.Map

// attachOnly returns the setting that says so, if one does.
func (c *Config) attachOnly() (setting string, err error) {
	switch value := os.Getenv(attachOnlyEnv); strings.ToLower(strings.TrimSpace(value)) {
	case "1", "true", "yes", "on":
		setting = attachOnlyEnv
	case "0", "false", "no", "off":
	case "":
		if os.Getenv(control.DirEnv) != "" {
			setting = control.DirEnv
		}
	default:
		return "", syserr.Errorf(syscall.EINVAL, "%s is %q; set it to 1 or 0", attachOnlyEnv, value)
	}
	if c.AttachOnly {
		setting = "Config.AttachOnly"
	}
	return setting, nil
}

// checkOwnNode returns an error if this process must leave addr to rdsd.
func (c *Config) checkOwnNode(addr Addr) error {
	setting, err := c.attachOnly()
	if setting != "" {
		remedy := "start rdsd on it, and use Listen"
		if dir := os.Getenv(control.DirEnv); dir != "" {
			remedy += fmt.Sprintf("; if it runs already, check that %q is a mount of its --control-dir", dir)
		}
		return syserr.Errorf(syscall.ENETDOWN, "%s leaves %v to rdsd; %s", setting, addr.IP, remedy)
	}
	for place, last := range everAttached.Range {
		if overlap(place.(netip.AddrPort), c.place(addr)) && !c.maySucceed(last.(control.Settings)) {
			return syserr.Errorf(syscall.ENETDOWN,
				"this process has been attached on %v, and so starts no node there; Listen again when rdsd is back", place.(netip.AddrPort).Addr())
		}
	}
	return err
}
