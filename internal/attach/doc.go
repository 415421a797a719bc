// Package attach lets a socket live in one process and its node in another.
//
// The client's end is a [Port], and the node's end a session of a [Server]. They
// share one piece of memory (layout.go) with a ring in each direction, and keep
// the connection to the control socket that they met on. A byte on it wakes an
// end that has said that it sleeps, and its end of file tells of a death.
//
// # Sending
//
// A send must fail before anything is queued, but asking the node each time
// would cost a round trip. So the client asks once for a destination, and gets
// an allowance for as many bytes as the node would take now. Within that allowance it
// just writes to the ring. The node revokes all allowances when congestion changes.
//
// # Calls
//
// Everything else is a call: a record in the ring, behind the datagrams sent so
// far, and a reply in the shared memory. There is one at a time, and none but the
// last, Close, blocks in the node. Where the node would wait it says so, and
// counts an event when the client should ask again.
//
// # Receiving
//
// Whichever goroutine of the node reads a datagram puts it in the client's ring
// before it is acknowledged. What is in the ring counts against the socket's read
// buffer, and what does not fit waits in the node.
//
// Between two clients of one node, plain datagrams may take a direct ring (direct.go).
//
// # Loans and restarts
//
// The node maps the client's arenas, and passes operations on all other regions to the
// client (foreign.go). The client keeps a record of the memory that it has lent, and a
// ledger of the reports that it is owed. With those it takes memory back from a node that does not answer, and
// tells the program what was lost with one that has gone.
//
// # Trust
//
// The node never waits on a client, reads each value from the shared memory
// once, and checks it. A client that writes nonsense loses its socket.
package attach
