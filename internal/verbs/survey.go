package verbs

import (
	"net/netip"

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

// lockedMemoryLimit returns the limit that the kernel holds this process to.
func lockedMemoryLimit() uint64 {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return Unlimited
	}
	return limit.Cur
}
