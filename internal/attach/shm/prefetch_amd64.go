//go:build linux && !gords_portable

package shm

// claim asks for free room to be brought to this core for writing.
//
//go:noescape
func claim(lines *[prefetchStep]byte)

// fetch asks for records to be brought to this core for reading.
//
//go:noescape
func fetch(lines *[prefetchStep]byte)
