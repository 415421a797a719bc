//go:build linux && !gords_portable

package supervise

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// notifyEnv names the socket on which a service manager takes the messages of sd_notify(3).
const notifyEnv = "NOTIFY_SOCKET"

// These are the limits of systemd, with room for a report's kind.
const maxMessage, maxDescriptors = 4096 + 16, 253

// message is a datagram of a Unix socket.
type message struct {
	data        []byte
	descriptors []int
	sender      unix.Ucred
}

func receive(fd, flags int) (m message, err error) {
	data, control := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(unix.SizeofUcred)+unix.CmsgSpace(4*maxDescriptors))
	var size, controlSize int
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		size, controlSize, _, _, err = unix.Recvmsg(fd, data, control, flags|unix.MSG_CMSG_CLOEXEC)
	}
	if err != nil {
		return m, err
	}
	m.data = data[:size]
	parts, err := unix.ParseSocketControlMessage(control[:controlSize])
	for _, part := range parts {
		if descriptors, err := unix.ParseUnixRights(&part); err == nil {
			m.descriptors = descriptors
		} else if sender, err := unix.ParseUnixCredentials(&part); err == nil {
			m.sender = *sender
		}
	}
	return m, err
}

func (m message) rights() []byte {
	if len(m.descriptors) == 0 {
		return nil
	}
	return unix.UnixRights(m.descriptors...)
}

func (m message) close() {
	for _, fd := range m.descriptors {
		unix.Close(fd)
	}
}

// sendToManager sends in this process's name, unless it is given another and may use that.
func (m message) sendToManager(as *unix.Ucred) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	manager := &unix.SockaddrUnix{Name: os.Getenv(notifyEnv)}
	if as == nil || unix.Sendmsg(fd, m.data, append(unix.UnixCredentials(as), m.rights()...), manager, 0) != nil {
		_ = unix.Sendmsg(fd, m.data, m.rights(), manager, 0) // the protocol has no way to tell the sender
	}
}

// relay stands in for the service manager, which takes the front for the main
// process. The program's messages go through the front, and those of the unit's
// other processes from here, so that NotifyAccess= judges each as it would have.
type relay struct {
	fd   int
	name string
	// mu keeps the messages in order.
	mu sync.Mutex
}

// newRelay returns nil if there is no service manager.
func newRelay() (*relay, error) {
	if manager := os.Getenv(notifyEnv); manager == "" || manager[0] != '/' && manager[0] != '@' {
		return nil, nil
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PASSCRED, 1), unix.Bind(fd, &unix.SockaddrUnix{})); err != nil {
		return nil, err
	}
	name, err := unix.Getsockname(fd)
	if err != nil {
		return nil, err
	}
	return &relay{fd: fd, name: name.(*unix.SockaddrUnix).Name}, nil
}

func (r *relay) run(s *Supervisor) {
	for {
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(r.fd), Events: unix.POLLIN}}, -1) // a signal only makes it look early
		r.flush(s)
	}
}

// flush passes on the messages that have come.
func (r *relay) flush(s *Supervisor) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		m, err := receive(r.fd, unix.MSG_DONTWAIT)
		if err != nil {
			return
		}
		if sender := int(m.sender.Pid); sender == s.program {
			s.report(notified, renameMain(m.data, s.program, s.front.Pid), m.rights())
		} else if sharesUnit(sender) { // anybody may send to the socket
			m.sendToManager(&m.sender)
		}
		m.close()
	}
}

// renameMain keeps a program that names itself from ending the front's role.
func renameMain(text []byte, program, front int) []byte {
	lines := bytes.Split(text, []byte("\n"))
	for i, line := range lines {
		if string(line) == "MAINPID="+strconv.Itoa(program) {
			lines[i] = fmt.Append(nil, "MAINPID=", front)
		}
	}
	return bytes.Join(lines, []byte("\n"))
}

func sharesUnit(pid int) bool {
	own, _ := os.ReadFile("/proc/self/cgroup") // then the other fails too
	other, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/cgroup")
	return err == nil && bytes.Equal(own, other)
}
