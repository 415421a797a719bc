//go:build linux && !gords_portable

// Package client is a socket whose node is in another process, which is usually rdsd.
// It speaks the layout of package shm to a session of package server.
//
// # Sending
//
// A send must fail before anything is queued, but asking the node each time would
// cost a round trip. So a [Port] asks once for a destination, and gets an allowance of
// as many bytes as the node would take now. Within that it just writes to the ring.
// The node revokes all allowances when congestion changes.
//
// # Calls
//
// Everything else is a call: a record in the ring, behind the datagrams sent so far,
// and a reply in the shared memory. Where the node would wait it says so, and counts
// an event when the port should ask again.
//
// # Loans and restarts
//
// A port keeps a record of the memory that it has lent, and a ledger of the reports
// that it is owed. With those it takes memory back from a node that does not answer,
// and tells the program what was lost with one that has gone.
package client
