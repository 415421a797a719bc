package rds

import (
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/syserr"
)

const network = "rds"

// Addr is the address of an RDS socket. It is comparable. RDS ports are a
// namespace of their own, apart from those of TCP and UDP.
type Addr struct {
	IP   netip.Addr
	Port uint16
	// Node says which node is meant, where IP does not. It is usually zero.
	Node NodeID
}

// NodeID tells apart the nodes at one IP address, and is written after an @.
//
// Zero is the node whose links are on [Config.Port]. A number up to 65535 is another
// link port, as in "10.0.0.1:4000@20001". Any other value comes from a receive. It
// names one connection, such as a client's, and means nothing to other nodes, or to
// this one after a restart.
type NodeID = address.ID

// Network returns "rds".
func (Addr) Network() string { return network }

// String returns the form that [ResolveAddr] takes.
func (a Addr) String() string { return a.socket().String() }

// AddrPort returns a as a [netip.AddrPort], which leaves out a.Node.
func (a Addr) AddrPort() netip.AddrPort { return netip.AddrPortFrom(a.IP, a.Port) }

func (a Addr) socket() address.Socket { return address.Socket{IP: a.IP, Port: a.Port, ID: a.Node} }

func addrFrom(a address.Socket) Addr { return Addr{a.IP, a.Port, a.ID} }

// ResolveAddr parses "10.0.0.1:4000", "[::1]:4000", "host:4000" or "10.0.0.1:4000@20001".
// Of a name's
// addresses it takes the first IPv4 one, if there is any. A link-local
// address's zone, as in "[fe80::1%2]:4000", becomes its interface's name.
func ResolveAddr(address string) (Addr, error) {
	addr, err := resolveAddr(address)
	if err != nil {
		return Addr{}, &net.OpError{Op: "resolve", Net: network, Err: err}
	}
	return addr, nil
}

func resolveAddr(text string) (Addr, error) {
	host, port, suffix, err := splitAddr(text)
	if err != nil {
		return Addr{}, err
	}
	node, err := parseNodeID(suffix)
	switch {
	case err != nil:
		return Addr{}, err
	case suffix != "" && node == 0:
		return Addr{}, syserr.Errorf(syscall.EINVAL, "@0 can only be bound; give the link port that the node has picked")
	}
	ip, err := hostaddr.Resolve(host)
	return Addr{ip, port, node}, err
}

// splitAddr returns a suffix that is empty or begins with @.
func splitAddr(text string) (host string, port uint16, suffix string, err error) {
	host, portText, err := net.SplitHostPort(strings.TrimSpace(text))
	if err == nil && strings.Contains(host, "@") {
		return "", 0, "", syserr.Errorf(syscall.EINVAL, "the link port in %q belongs at the end; write it like 10.0.0.1:4000@20001", text)
	}
	if err != nil {
		return "", 0, "", syserr.Errorf(syscall.EINVAL, "%v; write it like 10.0.0.1:4000 or [::1]:4000", err)
	}
	portText, suffix = cutSuffix(portText)
	number, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return "", 0, "", syserr.Errorf(syscall.EINVAL, "port %q is not a number from 0 to 65535", portText)
	}
	return host, uint16(number), suffix, nil
}

func cutSuffix(text string) (before, suffix string) {
	before, _, _ = strings.Cut(text, "@")
	return before, text[len(before):]
}

func parseNodeID(suffix string) (NodeID, error) {
	if suffix == "" {
		return 0, nil
	}
	id, err := address.ParseID(strings.TrimSpace(suffix[1:]))
	if err != nil {
		return 0, syserr.New(syscall.EINVAL, err.Error())
	}
	return id, nil
}

// toAddr accepts the addresses of this package and those of UDP.
func toAddr(addr net.Addr) (Addr, error) {
	switch addr := addr.(type) {
	case Addr:
		return addr, nil
	case *Addr:
		if addr != nil {
			return *addr, nil
		}
	case *net.UDPAddr:
		if addr != nil && addr.Port == int(uint16(addr.Port)) && addr.IP != nil {
			return addrFrom(address.SocketFrom(addr.AddrPort())), nil
		}
	}
	return Addr{}, syserr.Errorf(syscall.EINVAL,
		"destination %v (%[1]T) is not usable; pass an rds.Addr or a *net.UDPAddr with an IP address and a port", addr)
}
