//go:build linux && !gords_portable && !cgo

package supervise

import (
	"os"
	"runtime"
	"syscall"
)

// readInheritance finds only what Go's runtime has left as it was.
func readInheritance() inheritance {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	in := inheritance{front: os.Getpid(), blocked: setMask(0)}
	setMask(in.blocked)
	for s := syscall.Signal(1); s <= lastSignal; s++ {
		var present action
		sigaction(s, nil, &present)
		if present.handler == ignore {
			in.ignored |= setOf(s)
		}
	}
	return in
}
