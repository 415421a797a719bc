//go:build linux && !gords_portable

package verbs

// Window is a memory window of type 1: a key that a request on any send queue points at
// a region, with no command and no pinning. It serves all queue pairs of its device.
type Window interface {
	Key() uint32
	// Close returns when the key no longer works. A region cannot be closed while a
	// window opens it.
	Close() error
}

// Binding is what a window is to open: Size bytes from Address in a [Bindable] region.
// With a size of 0 it opens nothing.
type Binding struct {
	Region  Region
	Address uint64
	Size    int
	Access  Access // RemoteRead, RemoteWrite or both
}

// WindowKeys is how many keys a window goes through before it has its first again.
const WindowKeys = 256

// NextKey returns the key that a window has after one more bind.
func NextKey(key uint32) uint32 { return key&^(WindowKeys-1) | (key+1)%WindowKeys }
