// Package rds provides Reliable Datagram Sockets: one socket sends reliable,
// ordered datagrams of up to 1 MiB to any number of peers.
//
//	s, err := rds.Listen("10.0.0.1:4000")
//	...
//	peer, err := rds.ResolveAddr("10.0.0.2:4000")
//	...
//	_, err = s.WriteTo([]byte("hello"), peer)
//
// A [Socket] is one RDS port of a [Node], the stack for one local IP address.
// A node keeps one connection to each peer for all its sockets, over RDMA where
// both have a device and over TCP otherwise, and speaks the protocol of Linux's
// AF_RDS. It needs no set-up and no privilege.
//
// # Delivery
//
// While both nodes live, each datagram that a send accepted reaches the
// destination socket's queue once, whole, and in order for that pair of
// sockets, however often the network breaks. An unreachable peer is no error:
// datagrams wait for it within the send buffer. A datagram that cannot be
// delivered is reported as a [DeliveryError] from [Socket.Flush] or
// [Socket.Close], or in the [Notification] that it asked for.
//
// # RDMA
//
// [Socket.Register] opens a buffer to peers and returns a [Cookie]. A peer that
// has the cookie reads or writes the buffer with [Message.RDMA]. The same
// program runs with and without an RDMA device.
//
// # Errors
//
// Errors are [*net.OpError] values. With [errors.Is] they match the errno that
// Linux gives for the cause, or [net.ErrClosed], [os.ErrDeadlineExceeded], the
// context's error, or one of this package's Err values.
package rds
