package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"net/netip"

	"github.com/gords/gords/rds"
)

func listenGords(j job, ip netip.Addr) (*msgChannel, error) {
	config := rds.Config{Transport: rds.TransportTCP}
	if j.Role == roleClient && j.Trial.Work.costsCPU() {
		config.Spin = -1 // it would take a core from the server
	}
	if j.PEM != nil {
		var err error
		if config.TLS, err = j.tlsConfig(); err != nil {
			return nil, err
		}
	}
	local, remote := rds.Addr{IP: ip, Port: port}, rds.Addr{IP: j.Server, Port: port}
	switch attached := j.Trial.Peer == gordsAttached; {
	case attached && j.Role == roleServer:
		remote.Port++
	case attached:
		local = rds.Addr{IP: j.Server, Port: port + 1}
	case j.Trial.Peer == gordsClient && j.Role != roleServer:
		local = rds.Addr{IP: netip.IPv6Unspecified()}
	case j.Role == roleServer:
		remote.IP = j.Server.Next()
	}
	s, err := config.Listen(local.String())
	return &msgChannel{socket: s, out: rds.Message{Addr: remote}}, err
}

// address is that of the job's own host.
func (j job) address() netip.Addr {
	ip := j.Server
	for range j.Host {
		ip = ip.Next()
	}
	return ip
}

func openGords(j job) (channel, error) {
	c, err := listenGords(j, j.address())
	if err != nil {
		return nil, err
	}
	if j.Role == roleServer {
		defer ready()
	}
	switch j.Trial.Peer {
	case gordsBatch:
		return newBatchChannel(c, j.Trial.Size), nil
	case gordsConn:
		return &packetChannel{c.socket, c.out.Addr}, nil
	case gordsClient:
		return replyChannel{c}, nil
	case gordsBorrow:
		// Not zeros: untouched pages would all be one page.
		data := bytes.Repeat([]byte{swallow, 1}, j.Trial.Size/2)
		return &borrowChannel{c, rds.Message{Addr: c.out.Addr, Data: data, Flags: borrow}}, nil
	case gordsRDMA:
		return openRDMA(j, c)
	default:
		return c, nil
	}
}

// msgChannel makes one SendMsg or RecvMsg for each datagram.
type msgChannel struct {
	socket  *rds.Socket
	in, out rds.Message
}

func (c *msgChannel) send(message []byte) error {
	c.out.Data = message
	return c.socket.SendMsg(context.Background(), &c.out)
}

func (c *msgChannel) recv(buf []byte) ([]byte, error) {
	c.in.Data = buf
	err := c.socket.RecvMsg(context.Background(), &c.in)
	return buf[:c.in.N], err
}

// replyChannel sends to whoever it last heard from, as the server of a client must.
type replyChannel struct{ *msgChannel }

func (c replyChannel) send(message []byte) error {
	if c.in.Addr.IP.IsValid() {
		c.out.Addr = c.in.Addr
	}
	return c.msgChannel.send(message)
}

type packetChannel struct {
	conn net.PacketConn
	peer net.Addr
}

func (c *packetChannel) send(message []byte) error {
	_, err := c.conn.WriteTo(message, c.peer)
	return err
}

func (c *packetChannel) recv(buf []byte) ([]byte, error) {
	n, _, err := c.conn.ReadFrom(buf)
	return buf[:n], err
}

// borrowChannel streams from a buffer of its own, which it never changes.
type borrowChannel struct {
	*msgChannel
	lent rds.Message
}

func (c *borrowChannel) stream(_ []byte, count int) (err error) {
	for ; count > 0 && err == nil; count-- {
		err = c.socket.SendMsg(context.Background(), &c.lent)
	}
	return err
}

const batchSize = 128

type batchChannel struct {
	*msgChannel
	outgoing, incoming []rds.Message
	unread             []rds.Message
}

func newBatchChannel(c *msgChannel, size int) *batchChannel {
	b := &batchChannel{msgChannel: c}
	for range batchSize {
		b.outgoing = append(b.outgoing, rds.Message{Addr: c.out.Addr, Data: make([]byte, size)})
		b.incoming = append(b.incoming, rds.Message{Data: make([]byte, size)})
	}
	return b
}

func (b *batchChannel) stream(_ []byte, count int) error {
	for ; count > 0; count -= batchSize {
		if _, err := b.socket.SendBatch(context.Background(), b.outgoing[:min(count, batchSize)]); err != nil {
			return err
		}
	}
	return nil
}

func (b *batchChannel) recv([]byte) ([]byte, error) {
	if len(b.unread) == 0 {
		n, err := b.socket.RecvBatch(context.Background(), b.incoming)
		if err != nil {
			return nil, err
		}
		b.unread = b.incoming[:n]
	}
	m := &b.unread[0]
	b.unread = b.unread[1:]
	return m.Data[:m.N], nil
}

// rdmaDepth is how many writes are in flight.
const rdmaDepth = 4

// rdmaChannel streams by writing to the server's region, each write with a
// one-byte datagram.
type rdmaChannel struct {
	*msgChannel
	write    rds.Message
	inFlight int
}

func openRDMA(j job, c *msgChannel) (channel, error) {
	memory, err := rds.Alloc(j.Trial.Size)
	if err != nil {
		return nil, err
	}
	clear(memory) // untouched pages would all be one page of zeros
	if j.Role == roleServer {
		cookie, err := c.socket.Register(rds.Region{Data: memory, Access: rds.RemoteWrite})
		if err != nil {
			return nil, err
		}
		return c, c.send(binary.BigEndian.AppendUint64(nil, uint64(cookie)))
	}
	cookie, err := c.recv(make([]byte, 8))
	if err != nil {
		return nil, err
	}
	op := &rds.RDMA{Op: rds.RemoteWrite, Cookie: rds.Cookie(binary.BigEndian.Uint64(cookie)), Local: [][]byte{memory}}
	return &rdmaChannel{msgChannel: c, write: rds.Message{Addr: c.out.Addr, Data: []byte{swallow}, RDMA: op, Flags: rds.Notify}}, nil
}

func (c *rdmaChannel) stream(_ []byte, count int) error {
	for range count {
		if c.inFlight == rdmaDepth {
			done, err := c.socket.RecvNotification(context.Background(), 0)
			if err != nil {
				return err
			}
			if done.Err != nil {
				return done.Err
			}
			c.inFlight--
		}
		if err := c.socket.SendMsg(context.Background(), &c.write); err != nil {
			return err
		}
		c.inFlight++
	}
	return nil
}
