//go:build linux && !gords_portable

package control

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/syserr"
)

var errNoDescriptors = syserr.Errorf(syscall.EMFILE,
	"the node's process is out of file descriptors; raise its ulimit -n (LimitNOFILE in the unit of rdsd)")

// listener is a control socket that can still tell callers why they get no
// service when the process has no descriptor left.
type listener struct {
	file *os.File
	// spare is held to be given up then. Only the accepting goroutine uses it.
	spare *os.File
	// path is that of the socket's file, if it has one.
	path string
}

func listenAt(name string) (*listener, error) {
	socket, err := net.ListenUnix("unix", &net.UnixAddr{Name: name})
	if err != nil {
		return nil, fmt.Errorf("open the control socket: %w", err)
	}
	socket.SetUnlinkOnClose(false)
	defer socket.Close()
	file, err := socket.File()
	if err != nil {
		return nil, fmt.Errorf("open the control socket: %w", err)
	}
	l := &listener{file: file}
	l.reserve()
	return l, nil
}

// listenIn opens the socket of node in dir, in place of one that a killed node left.
func listenIn(dir string, node Node) (*listener, error) {
	path := node.pathIn(dir)
	if conn, err := net.Dial("unix", path); err == nil {
		conn.Close()
	} else if info, statErr := os.Lstat(path); statErr == nil && info.Mode().Type() == os.ModeSocket && errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path) // if it stays, listening fails
	}
	l, err := listenAt(path)
	if err != nil {
		return nil, fmt.Errorf("%w; Config.SharedDir (--control-dir) must be a directory of this node alone "+
			"that it may write to, with a path of under 50 bytes", err)
	}
	l.path = path
	// The credentials of a caller decide, as they do for the abstract name.
	if err := os.Chmod(path, 0o666); err != nil {
		l.close()
		l.spare.Close()
		return nil, err
	}
	return l, nil
}

func (n Node) pathIn(dir string) string {
	path, _ := filepath.Abs(filepath.Join(dir, n.Addr.String())) // so that it is no abstract name
	return path
}

func (l *listener) reserve() {
	if l.spare == nil {
		l.spare, _ = os.Open("/") // the next accept tries again
	}
}

// accept returns the next caller. If there is no descriptor to serve it with, it
// tells the caller so and returns errNoDescriptors.
func (l *listener) accept() (*net.UnixConn, error) {
	raw, err := l.file.SyscallConn()
	if err != nil {
		return nil, err
	}
	var fd int
	var acceptErr error
	err = raw.Read(func(listening uintptr) bool {
		fd, _, acceptErr = unix.Accept4(int(listening), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if outOfDescriptors(acceptErr) && l.spare != nil {
			l.spare.Close()
			l.spare = nil
			fd, _, acceptErr = unix.Accept4(int(listening), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		}
		l.reserve()
		return !errors.Is(acceptErr, unix.EAGAIN)
	})
	if err != nil || acceptErr != nil {
		return nil, errors.Join(err, acceptErr)
	}
	defer l.reserve()
	file := os.NewFile(uintptr(fd), "control")
	defer file.Close()
	// This takes a second descriptor for a moment, which the caller's memory needs next.
	conn, err := net.FileConn(file)
	if outOfDescriptors(err) {
		_, _ = file.Write(greeting(errNoDescriptors, nil))
		return nil, errNoDescriptors
	} else if err != nil {
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}

func outOfDescriptors(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
}

// close frees the name and ends a call of accept. It leaves the spare descriptor.
func (l *listener) close() {
	if l.path != "" {
		_ = os.Remove(l.path) // the next node replaces it otherwise
	}
	l.file.Close()
}
