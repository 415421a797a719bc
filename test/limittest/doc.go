//go:build linux && !gords_portable

// Package limittest holds the tests of a node's limits, in which hand-written
// peers on loopback addresses break the rules.
package limittest
