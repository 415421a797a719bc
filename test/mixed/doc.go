//go:build linux && !gords_portable

// Package mixed runs datagrams, RDMA, atomics, streams and calls between several
// processes at once, embedded and attached, with and without TLS, while links are
// reset and programs and rdsd are stopped, killed and restarted.
package mixed
