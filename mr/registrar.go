package mr

// Registrar is a device that can open memory to peers. It is safe for
// concurrent use.
type Registrar interface {
	// Register opens exactly buf, at address iova, with exactly those rights.
	// The caller keeps buf in place until the registration is closed, and
	// gives an iova with the same offset in its page as buf. The rights never
	// include RemoteAtomic. See also [ErrDeclined].
	Register(buf []byte, iova uint64, access Access) (Registration, error)
	// MaxRegions returns how many regions the device claims to hold.
	MaxRegions() int
}

// Registration is a key that a device holds.
type Registration interface {
	Key() uint32
	// Close returns when the key no longer works and no access is in progress.
	Close() error
}
