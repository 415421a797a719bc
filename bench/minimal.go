package main

import (
	"context"
	"encoding/binary"
	"io"
	"net"
)

// The least that a call can cost, on datagrams and on TCP. Neither has methods, errors
// or limits, or survives its peer.

// serveEach serves each TCP connection in a goroutine. A client reports a server that has failed.
func serveEach(j job, serve func(net.Conn)) error {
	listener, err := net.Listen("tcp", j.serverAddress())
	if err != nil {
		return err
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serve(conn)
		}
	}()
	return nil
}

func serveBare(j job) error {
	c, err := listenGords(j, j.address())
	if err == nil {
		go serve(c, make([]byte, j.Trial.Size), new(usage)) //nolint:errcheck // a client reports a server that has failed
	}
	return err
}

// dialBare has the callers share a socket. A datagram's second byte is the number of its
// caller, to which one goroutine passes the reply.
func dialBare(j job) (func() (caller, error), error) {
	c, err := listenGords(j, j.address())
	if err != nil {
		return nil, err
	}
	type slot struct {
		reply   []byte
		arrived chan struct{}
	}
	var slots [callers]slot
	for i := range slots {
		slots[i] = slot{make([]byte, j.Trial.Size), make(chan struct{}, 1)}
	}
	go func() {
		buf := make([]byte, j.Trial.Size)
		for reply, err := c.recv(buf); err == nil; reply, err = c.recv(buf) {
			copy(slots[reply[1]].reply, reply)
			slots[reply[1]].arrived <- struct{}{}
		}
	}()
	count := 0
	return func() (caller, error) {
		number, out := count, c.out
		count++
		return func(ctx context.Context, request []byte) error {
			request[0], request[1], out.Data = echo, byte(number), request
			if err := c.socket.SendMsg(ctx, &out); err != nil {
				return err
			}
			select {
			case <-slots[number].arrived:
				copy(request, slots[number].reply)
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		}, nil
	}, nil
}

// framedConn carries a length and a body in one write, and reads the body straight into its place.
type framedConn struct {
	net.Conn
	length [4]byte
}

func (c *framedConn) write(body []byte) error {
	binary.BigEndian.PutUint32(c.length[:], uint32(len(body)))
	_, err := (&net.Buffers{c.length[:], body}).WriteTo(c.Conn)
	return err
}

func (c *framedConn) read(buf []byte) ([]byte, error) {
	if _, err := io.ReadFull(c.Conn, c.length[:]); err != nil {
		return nil, err
	}
	n, err := io.ReadFull(c.Conn, buf[:binary.BigEndian.Uint32(c.length[:])])
	return buf[:n], err
}

func serveMinimal(j job) error {
	return serveEach(j, func(conn net.Conn) {
		c, buf := framedConn{Conn: conn}, make([]byte, j.Trial.Size)
		for request, err := c.read(buf); err == nil; request, err = c.read(buf) {
			_ = c.write(request) // the next read fails too
		}
	})
}

func dialMinimal(j job) (caller, error) {
	conn, err := net.Dial("tcp", j.serverAddress())
	c := framedConn{Conn: conn}
	return func(ctx context.Context, request []byte) error {
		deadline, _ := ctx.Deadline()
		_ = c.SetDeadline(deadline) // the write fails too
		if err := c.write(request); err != nil {
			return err
		}
		_, err := c.read(request)
		return err
	}, err
}
