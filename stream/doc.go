// Package stream provides byte streams, each a [net.Conn], over RDS.
//
//	listener, err := stream.Listen("10.0.0.1:4000")
//	...
//	conn, err := stream.Dial(ctx, "", "10.0.0.1:4000")
//
// All streams between two nodes share the nodes' one connection, and outlive resets
// of its link and moves between RDMA and TCP. Each stream has a window of its own, so
// one that is not read stops no other. A stream also has the method CloseWrite of
// [net.TCPConn], and its addresses are of type [rds.Addr]. See [TCPListener] for
// programs that insist on a [*net.TCPAddr].
//
// To choose the socket, or the [rds.Config] behind it, use [New].
//
// # Closing
//
// Close and CloseWrite wait while written bytes are on their way. If they return nil, the
// peer's node has every byte, and the program may exit. If the peer is silent for half a
// second, or up to 2.5 s while much is on its way, they return an error that matches
// ETIMEDOUT, and delivery goes on for as long as the process lives. Any other error means
// that bytes may have been lost.
//
// # Errors
//
// A Read returns [io.EOF] only after every byte that the peer wrote. Other errors are
// [*net.OpError] values. With [errors.Is] they match ECONNREFUSED if nobody listens
// or the backlog is full, ECONNRESET if the peer died or restarted, ETIMEDOUT if it
// fell silent, EPIPE if it closed the stream, or else [net.ErrClosed],
// [os.ErrDeadlineExceeded] or the context's error.
package stream
