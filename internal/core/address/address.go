// Package address names nodes and their sockets. A node is its IP address, as in
// Linux, and where that does not say which node is meant, an [ID] does.
package address

import (
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
)

// ID tells apart the nodes at one IP address. It is one of these:
//   - zero, for the node whose links are on the default port;
//   - another port on which a node takes links;
//   - a number that this node drew at random for one connection, and that means
//     nothing to any other node, or to this one after a restart.
type ID uint64

const (
	drawnBit    ID = 1 << 63
	drawnPrefix    = "x"
)

// Drawn makes an ID of 63 random bits.
func Drawn(random uint64) ID { return ID(random) | drawnBit }

// IsDrawn reports whether id is a random number, and not a port.
func (id ID) IsDrawn() bool { return id&drawnBit != 0 }

// LinkPort returns the port that id is, or 0 if it is none.
func (id ID) LinkPort() uint16 {
	if id > math.MaxUint16 {
		return 0
	}
	return uint16(id)
}

// String returns a port in decimal, and a drawn number as x and 16 hexadecimal digits.
func (id ID) String() string {
	if id.IsDrawn() {
		return drawnPrefix + strconv.FormatUint(uint64(id), 16)
	}
	return strconv.FormatUint(uint64(id), 10)
}

// ParseID reads what String writes.
func ParseID(text string) (ID, error) {
	digits, drawn := strings.CutPrefix(strings.ToLower(text), drawnPrefix)
	if !drawn {
		port, err := strconv.ParseUint(text, 10, 16)
		if err != nil {
			return 0, fmt.Errorf("link port %q is not a number from 0 to 65535; write it like 10.0.0.1:4000@20001", text)
		}
		return ID(port), nil
	}
	number, err := strconv.ParseUint(digits, 16, 64)
	if err != nil || !ID(number).IsDrawn() {
		return 0, fmt.Errorf("%q is not the number of a connection; copy the whole address, as a receive returned it", text)
	}
	return ID(number), nil
}

// MarshalText implements [encoding.TextMarshaler], since JSON's numbers are too small.
func (id ID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (id *ID) UnmarshalText(text []byte) (err error) {
	*id, err = ParseID(string(text))
	return err
}

func (id ID) suffix() string {
	if id == 0 {
		return ""
	}
	return "@" + id.String()
}

// Node names a node.
type Node struct {
	IP netip.Addr
	ID ID
}

// Socket returns the address of one of the node's ports.
func (n Node) Socket(port uint16) Socket { return Socket{n.IP, port, n.ID} }

// String returns a form such as 10.0.0.1 or 10.0.0.1@20001.
func (n Node) String() string { return n.IP.String() + n.ID.suffix() }

// Peer is a node at the other end of a connection.
//
// A wildcard may have several connections to one node, each at another of its own
// addresses. Sockets on all addresses know one of those by the node's name, and each
// other one by an alias, so that an answer leaves from the address that was asked.
type Peer struct {
	Node
	// Local is this end's address, or invalid if the host picks one for each link.
	Local netip.Addr
	// Alias is the zero value if there is none.
	Alias Node
}

// NameFor returns the name by which a socket knows the peer. Only is invalid, unless
// that is bound to one address of a wildcard.
func (p *Peer) NameFor(only netip.Addr) *Node {
	if p.Alias.ID == 0 || only.IsValid() {
		return &p.Node
	}
	return &p.Alias
}

// Socket names a socket.
type Socket struct {
	IP   netip.Addr
	Port uint16
	ID   ID
}

// Is compares s with an address in parts, and copies nothing.
func (s *Socket) Is(a netip.AddrPort, id ID) bool {
	return s.IP == a.Addr() && s.Port == a.Port() && s.ID == id
}

// SocketFrom returns the address of a socket whose node needs no ID.
func SocketFrom(a netip.AddrPort) Socket { return Socket{IP: a.Addr(), Port: a.Port()} }

// Node returns the name of the socket's node.
func (s Socket) Node() Node { return Node{s.IP, s.ID} }

// IsValid reports whether s has an IP address.
func (s Socket) IsValid() bool { return s.IP.IsValid() }

// AddrPort returns s without its ID.
func (s Socket) AddrPort() netip.AddrPort { return netip.AddrPortFrom(s.IP, s.Port) }

// String returns a form such as 10.0.0.1:4000 or 10.0.0.1:4000@20001.
func (s Socket) String() string { return s.AddrPort().String() + s.ID.suffix() }
