//go:build linux && !gords_portable

package verbs

import (
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Inventory is what a host offers for RDMA.
type Inventory struct {
	Libraries []Library
	Devices   []DeviceInfo
	// Err says why RDMA cannot work on this host, with the remedy. It is nil
	// if there are libraries, a device and a connection manager.
	Err error
	// LockedMemory is this process's limit in bytes, or [Unlimited].
	LockedMemory uint64
}

// Library is one of rdma-core's shared libraries.
type Library struct {
	Name string
	Path string // empty if Err is set
	Err  error
}

// DeviceInfo describes a device. If Err is set, only the name is certain.
type DeviceInfo struct {
	Name       string
	IWARP      bool // such a device cannot carry RDS
	MaxWork    int
	MaxRegions int
	Ports      []PortInfo
	Err        error
}

// PortInfo describes a port of a device.
type PortInfo struct {
	Number   uint8
	Active   bool
	Ethernet bool // or else InfiniBand
	MTU      int
	GIDs     []GIDInfo
}

// GIDInfo is an entry in use of a port's GID table.
type GIDInfo struct {
	Index int
	// GID is, on Ethernet, an IP address of the port, without an IPv4 mapping.
	GID       netip.Addr
	Type      string // such as "RoCE v2"; empty if unknown
	Interface string // empty if none or unknown
}

// lockedMemoryLimit returns the limit of this process, whether or not it may ignore that.
func lockedMemoryLimit() uint64 {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return Unlimited
	}
	return limit.Cur
}

// MayLockAll reports whether the kernel waives that limit: the process has
// CAP_IPC_LOCK where it counts, in the host's user namespace.
func MayLockAll() bool {
	var data [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0])
	if err != nil || data[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	mapping, _ := os.ReadFile("/proc/self/uid_map") // absent without user namespaces
	return mapping == nil || strings.Contains(string(mapping), "4294967295")
}

// LockableMemory returns how many bytes this process may pin, or [Unlimited].
func LockableMemory() uint64 {
	if MayLockAll() {
		return Unlimited
	}
	return lockedMemoryLimit()
}
