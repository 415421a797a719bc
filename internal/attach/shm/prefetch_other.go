//go:build linux && !gords_portable && !amd64

package shm

// claim writes to free room, so that its cache lines at least come over together.
func claim(lines *[prefetchStep]byte) { clear(lines[:]) }

func fetch(*[prefetchStep]byte) {}
