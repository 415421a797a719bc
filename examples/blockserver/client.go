package main

import (
	"context"
	"errors"
	"log"
	"syscall"

	"github.com/gords/gords/rds"
)

type client struct {
	socket *rds.Socket
	server rds.Addr
	log    *log.Logger
	lastID uint64
}

// do stores buf as a block or fetches a block into it, and returns who did the
// work. Whatever the outcome, nobody can touch buf once it has returned.
//
// It asks once: the request, the transfer and the reply all outlive a broken link.
func (c *client) do(ctx context.Context, op uint8, block uint32, buf []byte) (rds.Addr, error) {
	// The key opens this buffer, in one direction, for one operation.
	region := rds.Region{Data: buf, Access: rds.RemoteWrite, UseOnce: true}
	if op == opStore {
		region.Access = rds.RemoteRead
	}
	cookie, err := c.socket.Register(region)
	if err != nil {
		return rds.Addr{}, err
	}
	c.lastID++
	self := c.socket.Addr()
	from, err := c.ask(ctx, request{c.lastID, op, block, cookie, self.IP.As16(), self.Port})
	if err == nil {
		return from, nil // the reply has freed the key
	}
	// EINVAL means that the reply came just too late, and has done the same.
	if err := c.socket.Unregister(cookie); err != nil && !errors.Is(err, syscall.EINVAL) {
		return rds.Addr{}, err
	}
	return rds.Addr{}, err
}

func (c *client) ask(ctx context.Context, r request) (rds.Addr, error) {
	if err := c.socket.SendMsg(ctx, &rds.Message{Addr: c.server, Data: r.encode()}); err != nil {
		return rds.Addr{}, err
	}
	for {
		reply, from, err := receive(ctx, c.socket)
		if err != nil || reply.ID == r.ID {
			return from, err
		}
	}
}
