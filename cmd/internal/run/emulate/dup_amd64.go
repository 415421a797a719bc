//go:build linux && !gords_portable

package emulate

import "golang.org/x/sys/unix"

// legacyDups are the forms of dup that newer architectures lack.
var legacyDups = []int32{unix.SYS_DUP2}
