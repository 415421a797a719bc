package mr

// Cookie names a registered region to a peer: the R_Key in the low 32 bits and
// the region's address, as the device knows it, in the high ones. It is a plain
// number that may be stored or forwarded.
type Cookie uint64

// Key returns the R_Key.
func (c Cookie) Key() uint32 { return uint32(c) }

// Offset returns the address at which the region starts.
func (c Cookie) Offset() uint32 { return uint32(c >> 32) }

// Domain tells which device held the key when a gords node made it. Zero means
// none. A key whose domain is not its owner's present one works only through
// the owner's software.
func (c Cookie) Domain() uint8 { return uint8(c >> 60) }

// Access is what a peer may do to a region.
type Access uint8

// The rights, which may be combined.
const (
	RemoteRead Access = 1 << iota
	RemoteWrite
	// RemoteAtomic allows atomic operations on the region's 8-byte words. The
	// owner carries them out, so no device is given this right.
	RemoteAtomic
)

// deviceRights are those that a device enforces.
const deviceRights = RemoteRead | RemoteWrite
