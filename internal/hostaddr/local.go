//go:build linux && !gords_portable

package hostaddr

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Interface finds the interface that a zone names or numbers. It asks the kernel
// each time: package net remembers for a minute the index of one that is gone.
func Interface(zone string) (index uint32, name string, err error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, "", os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq(zone)
	if err == nil {
		err = unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request)
		if number, notNumber := strconv.ParseUint(zone, 10, 31); err != nil && notNumber == nil {
			request.SetUint32(uint32(number))
			err = nil
		}
	}
	if err == nil {
		err = unix.IoctlIfreq(fd, unix.SIOCGIFNAME, request)
	}
	if err != nil {
		return 0, "", fmt.Errorf("%w: this host has no interface %q; name one that `ip link` lists", unix.ENODEV, zone)
	}
	return request.Uint32(), request.Name(), nil
}

// StateOf returns the best state that an IPv6 address has on any interface, or on
// that of its zone. Without /proc, all are absent.
func StateOf(ip netip.Addr) State {
	const flagsColumn, nameColumn = 4, 5
	table, _ := os.ReadFile("/proc/thread-self/net/if_inet6")
	best, digits := Absent, hex.EncodeToString(ip.AsSlice())
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) <= nameColumn || fields[0] != digits || ip.Zone() != "" && ip.Zone() != fields[nameColumn] {
			continue
		}
		switch flags, _ := strconv.ParseUint(fields[flagsColumn], 16, 32); {
		case flags&unix.IFA_F_DADFAILED != 0:
			best = max(best, Duplicate)
		case flags&unix.IFA_F_TENTATIVE != 0:
			best = max(best, Tentative)
		default:
			best = Usable
		}
	}
	return best
}

// IsBroadcast reports whether ip is the broadcast address of a local network.
// Linux lets a TCP socket bind one, and then brings it no connection.
func IsBroadcast(ip netip.Addr) bool {
	if !ip.Is4() {
		return false
	}
	// Connecting a UDP socket sends nothing, and needs SO_BROADCAST for just these.
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	to := &unix.SockaddrInet4{Addr: ip.As4(), Port: 9}
	return unix.Connect(fd, to) != nil && unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BROADCAST, 1) == nil && unix.Connect(fd, to) == nil
}
