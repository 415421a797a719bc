// Package session runs many exchanges, such as streams or calls, over one RDS socket.
// It is the common part of packages stream and call, and uses only the public API of rds.
//
// An exchange belongs to a [Session] between two sockets. RDS delivers a session's
// datagrams once and in order. Whatever loses one, such as a restart, ends the session.
// The node knows whether a peer's node is up; heartbeats only watch the program.
//
// Sending never blocks: see [Session.Post]. Receiving is done by whoever waits: see
// [Mux.Wait]. A [Delivery] says whether what was sent has arrived. docs/protocol.md has the format.
package session
