package control

import (
	"errors"
	"net"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// firstOrdinaryUser is where the accounts of people start, by convention. Only
// root can make one below it.
const firstOrdinaryUser = 1000

// credentials are what the kernel recorded of a process when it connected or listened.
type credentials struct {
	pid, uid int
	groups   []int // the primary one first
}

func ownCredentials() credentials {
	groups, _ := os.Getgroups() // a failure only narrows whom we trust
	return credentials{os.Getpid(), os.Geteuid(), append([]int{os.Getegid()}, groups...)}
}

func peerCredentials(conn *net.UnixConn) (c credentials, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return c, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		var peer *unix.Ucred
		if peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			c = credentials{int(peer.Pid), int(peer.Uid), append([]int{int(peer.Gid)}, peerGroups(fd)...)}
		}
	})
	return c, errors.Join(controlErr, err)
}

// peerGroups returns the supplementary groups, or none if the kernel will not tell.
func peerGroups(fd uintptr) []int {
	ids := make([]uint32, 64)
	for {
		size := uint32(4 * len(ids))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&ids[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno == unix.ERANGE && int(size/4) > len(ids) {
			ids = make([]uint32, size/4)
			continue
		}
		if errno != 0 {
			return nil
		}
		groups := make([]int, size/4)
		for i := range groups {
			groups[i] = int(ids[i])
		}
		return groups
	}
}

// admits reports whether a node that runs as c serves the caller.
func (c credentials) admits(caller credentials, groups []int) bool {
	return caller.uid == 0 || caller.uid == c.uid ||
		slices.ContainsFunc(groups, func(group int) bool { return slices.Contains(caller.groups, group) })
}

// trusts reports whether a program that runs as c may hand its traffic and memory
// to a node. Anybody can take an abstract name, so the name proves nothing.
func (c credentials) trusts(node credentials) bool {
	return node.uid == 0 || node.uid == c.uid ||
		node.uid < firstOrdinaryUser && (c.uid == 0 || slices.Contains(c.groups, node.groups[0]))
}
