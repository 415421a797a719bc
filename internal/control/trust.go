//go:build linux && !gords_portable

package control

import (
	"errors"
	"net"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"unicode"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/syserr"
)

const (
	// trustEnv lists further users whose nodes a program may attach to.
	trustEnv = "GORDS_TRUST"

	// firstOrdinaryUser is where the accounts of people start, by convention. Only
	// root can make one below it.
	firstOrdinaryUser = 1000
)

// admits reports whether a node that runs as c serves the caller.
func (c credentials) admits(caller credentials, groups []int) bool {
	return caller.uid == 0 || caller.uid == c.uid ||
		slices.ContainsFunc(groups, func(group int) bool { return slices.Contains(caller.groups, group) })
}

// trusts reports whether a program that runs as c may hand its traffic and memory
// to a node. Anybody can take an abstract name, so the name proves nothing.
func (c credentials) trusts(node credentials, named []int) bool {
	if node.inControlDir {
		return true
	}
	return node.uid != unknownID && (node.uid == 0 || node.uid == c.uid || slices.Contains(named, node.uid) ||
		node.uid < firstOrdinaryUser && (c.uid == 0 || slices.Contains(c.groups, node.groups[0])))
}

// namedUsers returns those that the operator has named as trusted.
func namedUsers() ([]int, error) {
	var uids []int
	for name := range strings.FieldsFuncSeq(os.Getenv(trustEnv), func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		uid, err := strconv.ParseUint(name, 10, 32)
		if err != nil {
			account, err := user.Lookup(name)
			if err != nil {
				return nil, syserr.Errorf(syscall.EINVAL, "%s names %q, which is no user here; list names or numbers, such as %[1]s=1000", trustEnv, name)
			}
			uid, _ = strconv.ParseUint(account.Uid, 10, 32) // it is a number on Linux
		}
		uids = append(uids, int(uid))
	}
	return uids, nil
}

// In a user namespace, root's node looks like that of any user outside it. So it
// sends its greeting under the caller's own uid. The kernel allows that only to a
// process that could become that user, and so needs no trust from it.

func writeGreeting(conn *net.UnixConn, line []byte, caller credentials) {
	if os.Geteuid() == 0 && caller.uid > 0 {
		proof := unix.UnixCredentials(&unix.Ucred{Pid: int32(os.Getpid()), Uid: uint32(caller.uid), Gid: uint32(os.Getegid())})
		if _, _, err := conn.WriteMsgUnix(line, proof, nil); err == nil {
			return
		}
	}
	_, _ = conn.Write(line) // a failure harms only a caller that has gone
}

// greetedAs waits for the greeting, leaves it unread, and returns the uid that it
// was sent under.
func greetedAs(conn *net.UnixConn) (uid int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return unknownID, err
	}
	uid = unknownID
	err = raw.Read(func(fd uintptr) bool {
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PASSCRED, 1) // without it there is no proof
		defer func() { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PASSCRED, 0) }()
		// The credentials come first and fill this, which leaves no room for descriptors.
		oob := make([]byte, unix.CmsgSpace(unix.SizeofUcred))
		_, n, _, _, err := unix.Recvmsg(int(fd), make([]byte, 1), oob, unix.MSG_PEEK|unix.MSG_CMSG_CLOEXEC)
		if messages, _ := unix.ParseSocketControlMessage(oob[:n]); len(messages) > 0 {
			if sender, err := unix.ParseUnixCredentials(&messages[0]); err == nil {
				uid = knownUser(sender.Uid)
			}
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return uid, err
}
