//go:build linux

package engine_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

func TestIPv6BetweenTwoNodes(t *testing.T) {
	t.Parallel()
	const insideEnv = "GORDS_IN_NAMESPACE"
	if os.Getenv(insideEnv) == "" {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), insideEnv+"=1", testnet.RequireEnv+"=all")
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		}
		output, err := cmd.CombinedOutput()
		if exit := (*exec.ExitError)(nil); errors.As(err, &exit) && exit.ExitCode() != exitUnsupported {
			t.Fatalf("%v:\n%s", err, output)
		} else if err != nil {
			testnet.Skip(t, "this host gives no network namespace with IPv6: %v %s", err, output)
		}
		return
	}

	for _, pair := range [][2]string{{"fd00::1", "fd00::2"}, {"fe80::1%lo", "fe80::2%lo"}} {
		var ends [2]*socket
		for i, text := range pair {
			addr := netip.MustParseAddr(text)
			if err := addToLoopback(addr); err != nil {
				fmt.Println(err)
				os.Exit(exitUnsupported)
			}
			testnet.WaitFor(t, "the address to be usable", func() bool { return canBind(addr) })
			ends[i] = startSocket(t, enginetest.Config{Addr: addr, PeerTimeout: time.Minute})
		}
		a, b := ends[0], ends[1]
		greet(b, a)
		finish := startStreams(t, stream{a, b, 500, []int{0, 9000}}, stream{b, a, 500, []int{64}})
		must(t, a.host.Reset(b.host.addr, 0))
		finish()
	}
}

// exitUnsupported is how the child says that it could not set up its namespace.
const exitUnsupported = 77

func canBind(addr netip.Addr) bool {
	listener, err := net.ListenTCP("tcp", tcpAddr(addr, 0))
	return err == nil && listener.Close() == nil
}

func addToLoopback(addr netip.Addr) error {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	up, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	up.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, up); err != nil {
		return err
	}
	request := struct { // in6_ifreq
		addr          [16]byte
		prefix, index uint32
	}{addr.As16(), 64, 1}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCSIFADDR, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return errno
	}
	return nil
}
