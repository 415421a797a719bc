// Package mr keeps the memory regions that a node has opened to its peers.
//
// A [Table] holds the regions in a B-tree keyed by R_Key, and takes their
// entries from a pool in the manner of Linux's FMR pools: two size classes,
// clean and dirty lists, flushes in batches, and a limit. With a [Registrar] the
// keys are a device's. Without one they are random numbers, and the owner
// carries out its peers' operations through [Table.Resolve].
//
// A device's keys are few, so the table also keeps old cookies away from new
// regions (history.go), and untrusted peers away from the device (trust.go).
//
// By default a key is dead when the call that freed it returns. [Config.Lazy]
// trades that for fewer pauses.
//
// It is a part of package rds, and may change with any release, but for the
// types that rds exposes: Cookie, Access, Region and Pool.
package mr
