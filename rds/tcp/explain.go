package tcp

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/sys"
	"github.com/gords/gords/internal/syserr"
)

func explainListen(address netip.AddrPort, err error) error {
	var errno syscall.Errno
	if !errors.As(syserr.Normalize(err), &errno) {
		return err
	}
	switch {
	case errno == syscall.EADDRNOTAVAIL:
		return fmt.Errorf("%w: %s", errno, whyUnavailable(address.Addr()))
	case errno == syscall.EADDRINUSE && address.Port() == defaultPort && kernelListens():
		return fmt.Errorf("%w: the kernel's rds_tcp module holds TCP port %d on every address; "+
			"unload it (modprobe -r rds_tcp), or give all nodes another Config.Port (--node-port)", errno, defaultPort)
	case errno == syscall.EADDRINUSE:
		return fmt.Errorf("%w: another process holds TCP port %[2]d on %[3]v (`ss -ltnp sport = %[2]d` names it); "+
			"stop it, use another address, or share this one through rdsd", errno, address.Port(), address.Addr())
	case errno == syscall.EACCES:
		return fmt.Errorf("%w: may not listen on TCP port %d; choose a Config.Port (--node-port) above 1023", errno, address.Port())
	}
	return err
}

func whyUnavailable(local netip.Addr) string {
	switch hostaddr.StateOf(local) {
	case hostaddr.Duplicate:
		return fmt.Sprintf("another host on the link has %v too (dadfailed in `ip address`); give one of them a new address", local)
	case hostaddr.Tentative:
		return fmt.Sprintf("%v is still tentative; if that lasts, check that its interface is up and has a carrier", local)
	}
	if sys.Portable && local.IsLoopback() { // macOS has only 127.0.0.1
		return fmt.Sprintf("%v is not an address of this host; to run several nodes on one address, give each a link port, as in 127.0.0.1:4000@0", local)
	}
	return fmt.Sprintf("%v is not an address of this host; choose one that `ip address` lists", local)
}

func explainDial(local, peer netip.Addr, err error) error {
	call, _ := errors.AsType[*os.SyscallError](syserr.Normalize(err))
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return fmt.Errorf("%w; nothing speaks RDS there yet", err)
	case errors.Is(err, syscall.EADDRNOTAVAIL) && call != nil && call.Syscall == "bind":
		return fmt.Errorf("%w: %s", err, whyUnavailable(local))
	case local.IsLoopback() && !peer.IsLoopback() && errors.Is(err, syscall.EINVAL):
		return fmt.Errorf("%w: %v is a loopback address, which reaches no other host; listen on an address of the network", err, local)
	}
	return err
}

// kernelListens looks for the module without causing it to load.
func kernelListens() bool {
	_, err := os.Stat("/proc/sys/net/rds/tcp")
	return err == nil
}
