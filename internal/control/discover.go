//go:build linux && !gords_portable

package control

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/syserr"
)

// The two kinds of node have different names, so that a program which looks for
// rdsd never waits on somebody's embedded node.
const (
	embeddedPrefix = "@gords/node/"
	daemonPrefix   = "@gords/rdsd/"
)

// ErrNoNode means that no node serves an address in this network namespace.
var ErrNoNode = syserr.Errorf(syscall.ECONNREFUSED, "no gords node runs on that address; start its program, or rdsd")

var errBacklog = errors.New("its queue of callers is full")

// Node is a node in this network namespace.
type Node struct {
	// Addr is its IP address, which is :: for a wildcard, and the TCP port of its links.
	Addr netip.AddrPort
	// Daemon is set for a node that programs attach to by themselves.
	Daemon bool
	// Client tells apart the nodes that take no links, whose port is 0. It is 0 for others.
	Client address.ID
	// PID is 0 if the process is outside the caller's PID namespace.
	PID int
	// UID is -1 if it is not known, or not in the caller's user namespace.
	UID int
}

// Name returns one that no other node has.
func (n Node) Name() string {
	return address.Socket{IP: n.Addr.Addr(), Port: n.Addr.Port(), ID: n.Client}.String()
}

func (n Node) socketName() string {
	if n.Daemon {
		return daemonPrefix + n.Name()
	}
	return embeddedPrefix + n.Name()
}

// String describes the node's process for an error message.
func (n Node) String() string {
	switch {
	case n.Daemon && n.PID == 0:
		return "rdsd (whose pid is hidden from here)"
	case n.Daemon:
		return fmt.Sprintf("rdsd (pid %d)", n.PID)
	case n.PID == 0:
		return "the node of a process that is hidden from here"
	}
	return fmt.Sprintf("the node of pid %d", n.PID)
}

// User describes the node's user for an error message.
func (n Node) User() string { return describeUser(n.UID) }

func describeUser(uid int) string {
	if uid == unknownID {
		return "a user from outside the user namespace"
	}
	return fmt.Sprintf("uid %d", uid)
}

// Discover lists the nodes in this network namespace, and those in the directory
// that the operator named, by address. It waits for
// none of them, so frozen ones and those of other users are listed too.
func Discover() ([]Node, error) {
	listeners, err := readListeners()
	if err != nil {
		return nil, err
	}
	files, _ := os.ReadDir(os.Getenv(DirEnv)) // there may be none
	for _, file := range files {
		if addr, err := netip.ParseAddrPort(file.Name()); err == nil && Printable(file.Name()) == file.Name() {
			listeners[Node{Addr: addr, Daemon: true}] += "" // it may be listed already
		}
	}
	var nodes []Node
	for node := range listeners {
		if node, err := identify(node); err == nil {
			nodes = append(nodes, node)
		} else if !errors.Is(err, ErrNoNode) {
			return nil, err
		}
	}
	slices.SortFunc(nodes, func(a, b Node) int {
		return cmp.Or(a.Addr.Compare(b.Addr), a.PID-b.PID, cmp.Compare(a.Client, b.Client))
	})
	return nodes, nil
}

// Find returns the node that serves an IP address and TCP port, which may be a
// wildcard, or [ErrNoNode]. It does not wait for the node.
func Find(addr netip.AddrPort) (node Node, err error) {
	for _, node = range candidates(addr, true) {
		node, err = identify(node)
		if !errors.Is(err, ErrNoNode) {
			break
		}
	}
	return node, err
}

// candidates returns the nodes that could serve addr, in the order in which they are tried.
func candidates(addr netip.AddrPort, embedded bool) []Node {
	wildcard := netip.AddrPortFrom(netip.IPv6Unspecified(), addr.Port())
	nodes := []Node{{Addr: addr, Daemon: true}, {Addr: wildcard, Daemon: true}}
	if embedded {
		nodes = append(nodes, Node{Addr: addr}, Node{Addr: wildcard})
	}
	return slices.Compact(nodes)
}

// identify fills in the node's process. The kernel completes a connection, and
// names the listener, with no help from it.
func identify(node Node) (Node, error) {
	conn, peer, err := connect(node)
	if errors.Is(err, ErrFrozen) {
		listeners, _ := readListeners() // without them the pid stays unknown
		node.PID, node.UID = holderOf(listeners[node]), unknownID
		return node, nil
	}
	if err != nil {
		return node, err
	}
	node.PID, node.UID = peer.pid, peer.uid
	return node, conn.Close()
}

func connect(node Node) (*net.UnixConn, credentials, error) {
	if dir := os.Getenv(DirEnv); dir != "" && node.Daemon {
		if conn, peer, err := connectTo(node.pathIn(dir), node); !errors.Is(err, ErrNoNode) {
			peer.inControlDir = true
			return conn, peer, err
		}
	}
	return connectTo(node.socketName(), node)
}

func connectTo(name string, node Node) (*net.UnixConn, credentials, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: name})
	switch {
	case errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT):
		return nil, credentials{}, ErrNoNode
	case errors.Is(err, syscall.EAGAIN): // frozen for so long that its backlog is full, or besieged
		return nil, credentials{}, fmt.Errorf("%w (%w)", frozen(node), errBacklog)
	case outOfDescriptors(err):
		return nil, credentials{}, fmt.Errorf("this process is out of file descriptors (raise its ulimit -n): %w", err)
	case err != nil:
		return nil, credentials{}, err
	}
	peer, err := peerCredentials(conn)
	if err != nil {
		conn.Close()
		return nil, peer, err
	}
	return conn, peer, nil
}

// readListeners returns the inode of each control socket.
func readListeners() (map[Node]string, error) {
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	if err != nil {
		return nil, fmt.Errorf("list the nodes: %w (is /proc mounted?)", err)
	}
	return parseListeners(string(table)), nil
}

func parseListeners(table string) map[Node]string {
	const flagsColumn, inodeColumn, nameColumn, listening = 3, 6, 7, "00010000"
	listeners := map[Node]string{}
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) != nameColumn+1 || fields[flagsColumn] != listening {
			continue
		}
		name := fields[nameColumn]
		place, number, _ := strings.Cut(name[strings.LastIndexByte(name, '/')+1:], "@")
		addr, err := netip.ParseAddrPort(place)
		client, _ := address.ParseID(number) // a wrong one gives another name
		node := Node{Addr: addr, Daemon: strings.HasPrefix(name, daemonPrefix), Client: client}
		if err == nil && node.socketName() == name && Printable(name) == name {
			listeners[node] = fields[inodeColumn]
		}
	}
	return listeners
}

// holderOf returns a process that has the socket open, or 0 if we may see none.
func holderOf(inode string) int {
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*") // the pattern is valid
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); target == "socket:["+inode+"]" {
			pid, _ := strconv.Atoi(strings.Split(path, "/")[2])
			return pid
		}
	}
	return 0
}
