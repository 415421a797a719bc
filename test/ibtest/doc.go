//go:build linux && !gords_portable

// Package ibtest holds only tests: whole nodes, with both transports, on the
// in-process RDMA device, which lets them meet the faults of real ones.
package ibtest
