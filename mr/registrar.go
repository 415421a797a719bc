package mr

import "net/netip"

// Registrar is a device that can open memory to peers. It is safe for
// concurrent use.
type Registrar interface {
	// Register opens exactly buf, at address iova, with exactly those rights.
	// The caller keeps buf in place until the registration is closed, and
	// gives an iova with the same offset in its page as buf. The rights never
	// include RemoteAtomic. See also [ErrDeclined].
	Register(buf []byte, iova uint64, access Access) (Registration, error)
	// OpenWindow is Register for a use-once region, at less cost. It returns nil unless
	// the device keeps buf registered, or finds that worth doing from now on, at iova.
	// It chooses a key for which unused reports true.
	OpenWindow(buf []byte, iova uint64, access Access, unused func(key uint32) bool) Window
	// MaxRegions returns how many regions the device claims to hold.
	MaxRegions() int
	// ReuseDistance returns how many keys are closed after one, at least, before
	// the device issues that again. It does not wait for the device.
	ReuseDistance() int

	// SetTrust says whose links may use the keys. Until then, none may.
	SetTrust(trusted func(netip.Addr) bool)
	// Admit is for a peer that has become trusted. It returns when the links
	// that the peer already has may use the keys.
	Admit(peer netip.Addr)
}

// Registration is a key that a device holds.
type Registration interface {
	Key() uint32
	// Close returns when the key no longer works and no access is in progress.
	Close() error
	// SetAside closes the registration, and reports whether the device will keep
	// the key out of use: for good, or until it needs the space.
	SetAside(forGood bool) bool
}

// Window is a key to memory that stays registered, and so keeps its address. The device
// sees to it that a key which was spent does not come again soon.
type Window interface {
	Key() uint32
	Address() uint64
	// Close returns when the key no longer works. Unless that was spent, it also ends
	// the registration, and so any access that is in progress.
	Close(spent bool) error
}
