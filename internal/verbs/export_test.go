//go:build linux && !gords_portable && cgo

package verbs

// SetLevels makes a device on Ethernet choose service levels as on InfiniBand.
func SetLevels(d Device) { d.(*device).setsLevel = true }
