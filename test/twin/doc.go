//go:build linux && !gords_portable

// Package twin plays the same random calls on each kind of socket, and compares
// every result and every byte with those of an embedded socket on plain TCP.
package twin
