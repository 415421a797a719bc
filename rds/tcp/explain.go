package tcp

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
)

func explainListen(address netip.AddrPort, err error) error {
	var errno syscall.Errno
	if !errors.As(err, &errno) {
		return err
	}
	switch {
	case errno == syscall.EADDRNOTAVAIL:
		return fmt.Errorf("%w: %v is not an address of this host; choose one that `ip address` lists", errno, address.Addr())
	case errno == syscall.EADDRINUSE && address.Port() == defaultPort && kernelListens():
		return fmt.Errorf("%w: the kernel's rds_tcp module holds TCP port %d on every address; "+
			"unload it (modprobe -r rds_tcp), or give all nodes another Config.Port", errno, defaultPort)
	case errno == syscall.EADDRINUSE:
		return fmt.Errorf("%w: another process holds TCP port %[2]d on %[3]v (`ss -ltnp sport = %[2]d` names it); "+
			"stop it, use another address, or share this one through rdsd", errno, address.Port(), address.Addr())
	case errno == syscall.EACCES:
		return fmt.Errorf("%w: may not listen on TCP port %d; choose a Config.Port above 1023", errno, address.Port())
	}
	return err
}

// kernelListens looks for the module without causing it to load.
func kernelListens() bool {
	_, err := os.Stat("/proc/sys/net/rds/tcp")
	return err == nil
}
