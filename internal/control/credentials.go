//go:build linux && !gords_portable

package control

import (
	"cmp"
	"errors"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/syserr"
)

// unknownID stands for a user or group that this process's user namespace cannot
// name. The kernel gives all those one number, which must match nobody.
const unknownID = -1

var overflowUID, overflowGID = overflowID("uid"), overflowID("gid")

// overflowID returns a function for that number, or for unknownID if the
// namespace names everybody.
func overflowID(kind string) func() int {
	return sync.OnceValue(func() int {
		if table, _ := os.ReadFile("/proc/self/" + kind + "_map"); strings.HasSuffix(string(table), " 4294967295\n") {
			return unknownID
		}
		text, _ := os.ReadFile("/proc/sys/kernel/overflow" + kind)
		id, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		return cmp.Or(id, 65534)
	})
}

func knownUser(uid uint32) int  { return knownID(uid, overflowUID()) }
func knownGroup(gid uint32) int { return knownID(gid, overflowGID()) }

func knownID(id uint32, overflow int) int {
	if int(id) == overflow {
		return unknownID
	}
	return int(id)
}

// credentials are what the kernel recorded of a process when it connected or listened.
type credentials struct {
	pid, uid int
	groups   []int // the primary one first
	// inControlDir means that it is a node which was reached through DirEnv.
	inControlDir bool
}

func ownCredentials() credentials {
	groups, _ := os.Getgroups() // a failure only narrows whom we trust
	return credentials{pid: os.Getpid(), uid: os.Geteuid(), groups: append([]int{os.Getegid()}, groups...)}
}

func peerCredentials(conn *net.UnixConn) (c credentials, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return c, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		var peer *unix.Ucred
		peer, err = askPeer(int(fd))
		if err == nil && int(peer.Pid) == os.Getpid() {
			err = checkPeerAnswers()
		}
		if err == nil {
			c = credentials{pid: int(peer.Pid), uid: knownUser(peer.Uid), groups: append([]int{knownGroup(peer.Gid)}, peerGroups(fd)...)}
		}
	})
	return c, errors.Join(controlErr, err)
}

// askPeer is a variable so that a test can play another kernel.
var askPeer = func(fd int) (*unix.Ucred, error) { return unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED) }

var errNoPeerCredentials = syserr.Errorf(unix.EACCES, "this kernel does not say who is at the other end of a Unix socket, "+
	"so no process can be trusted; upgrade it (gVisor says so since November 2025)")

// checkPeerAnswers fails on a kernel that names the asker as the peer, whoever that
// is. Such a kernel does it even for a socket that has no peer.
func checkPeerAnswers() error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	nobody, err := askPeer(fd)
	if err == nil && int(nobody.Pid) == os.Getpid() {
		return errNoPeerCredentials
	}
	return nil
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
			groups[i] = knownGroup(ids[i])
		}
		return groups
	}
}
