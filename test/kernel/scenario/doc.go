//go:build linux && !gords_portable

// Package scenario holds the tests that take two guests: gords against the
// kernel's RDS, and gords against gords on Soft-RoCE.
//
// One test binary plays three roles. As the tests, it runs in the first guest
// and gives orders. As a [Machine], it runs in each guest, where it executes
// scripts and starts parties. As a [Party], it owns one address on one stack,
// in a process that a test can kill. Orders travel by net/rpc on eth1.
package scenario
