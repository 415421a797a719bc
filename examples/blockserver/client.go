package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"syscall"
	"time"

	"github.com/gords/gords/rds"
)

const maxAttempts = 10

type client struct {
	socket  *rds.Socket
	server  rds.Addr
	timeout time.Duration
	log     *log.Logger
	lastID  uint64
}

// do stores buf as a block or fetches a block into it, and returns who did the
// work. Whatever the outcome, nobody can touch buf once it has returned.
func (c *client) do(ctx context.Context, op uint8, block uint32, buf []byte) (rds.Addr, error) {
	// The key opens this buffer, in one direction, for one operation.
	region := rds.Region{Data: buf, Access: rds.RemoteWrite, UseOnce: true}
	if op == opStore {
		region.Access = rds.RemoteRead
	}
	for range maxAttempts {
		cookie, err := c.socket.Register(region)
		if err != nil {
			return rds.Addr{}, err
		}
		c.lastID++
		self := c.socket.Addr()
		from, err := c.attempt(ctx, request{c.lastID, op, block, cookie, self.IP.As16(), self.Port})
		if err == nil {
			return from, nil // the reply has freed the key
		}
		// EINVAL means that the reply came just too late, and has done the same.
		if err := c.socket.Unregister(cookie); err != nil && !errors.Is(err, syscall.EINVAL) {
			return rds.Addr{}, err
		}
		if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			return rds.Addr{}, err
		}
		c.log.Printf("client: no reply for block %d; revoked the key, asking again", block)
	}
	return rds.Addr{}, fmt.Errorf("no reply for block %d in %d attempts", block, maxAttempts)
}

func (c *client) attempt(ctx context.Context, r request) (rds.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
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
