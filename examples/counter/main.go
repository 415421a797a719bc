// Command counter keeps a counter and a lock in one node's memory, which other
// nodes use. The owner's program does nothing but hand out the cookie.
//
// Each client draws tickets with FetchAdd. It then takes a lock with CompareSwap,
// and under that adds its ticket to a total with a plain read and write. Every
// operation happens once, even if a link breaks, so nothing here is retried.
//
// The lock stays taken if its holder dies. A real service would watch for that
// with SetPeerMonitor in the owner, and free it there with sync/atomic.
package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"github.com/gords/gords/rds"
)

// The words of the region, by offset.
const (
	counterAt, lockAt, totalAt = 0, 8, 16
	regionSize                 = 24
)

const (
	unlocked, locked = 0, 1
	clientCount      = 3
	ticketsEach      = 20
)

func main() {
	listen := flag.String("listen", "", "be only the owner, at an `address` such as :4000")
	to := flag.String("to", "", "be only the clients, with the owner at this `address`")
	flag.Parse()
	if err := run(context.Background(), *listen, *to, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, listen, to string, out io.Writer) error {
	if to != "" {
		return runClients(ctx, to, out)
	}
	owner, err := rds.Listen(cmp.Or(listen, "127.0.0.1:4000@0"))
	if err != nil {
		return err
	}
	defer owner.Close()
	if listen != "" {
		return serve(ctx, owner)
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() { stop(serve(ctx, owner)) }()
	return runClients(ctx, owner.Addr().String(), out)
}

// serve answers each datagram with the cookie of the region.
func serve(ctx context.Context, owner *rds.Socket) error {
	cookie, err := owner.Register(rds.Region{Data: make([]byte, regionSize), Access: rds.RemoteAtomic | rds.RemoteRead | rds.RemoteWrite})
	for err == nil {
		var m rds.Message
		if err = owner.RecvMsg(ctx, &m); err == nil {
			err = owner.SendMsg(ctx, &rds.Message{Addr: m.Addr, Cookie: cookie})
		}
	}
	return err
}

// runClients lets several clients work at once, on one socket, and prints the result.
func runClients(ctx context.Context, to string, out io.Writer) error {
	owner, err := rds.ResolveAddr(to)
	if err != nil {
		return err
	}
	socket, err := rds.Listen(":0")
	if err != nil {
		return err
	}
	defer socket.Close()
	var reply rds.Message
	if err := errors.Join(socket.SendMsg(ctx, &rds.Message{Addr: owner}), socket.Flush(ctx)); err != nil {
		return err
	}
	if err := socket.RecvMsg(ctx, &reply); err != nil {
		return err
	}
	c := client{socket: socket, owner: owner, cookie: reply.Cookie}

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var clients sync.WaitGroup
	for range clientCount {
		clients.Go(func() {
			if err := c.work(ctx); err != nil {
				fail(err)
			}
		})
	}
	clients.Wait()
	tickets, err := socket.FetchAdd(ctx, owner, c.cookie, counterAt, 0)
	total := c.total()
	if err := cmp.Or(context.Cause(ctx), err, socket.ReadRemote(ctx, owner, total)); err != nil {
		return err
	}
	fmt.Fprintf(out, "%d tickets were drawn, and they add up to %d\n", tickets, binary.BigEndian.Uint64(total.Local))
	return nil
}

type client struct {
	socket *rds.Socket
	owner  rds.Addr
	cookie rds.Cookie
}

func (c *client) work(ctx context.Context) error {
	for range ticketsEach {
		ticket, err := c.socket.FetchAdd(ctx, c.owner, c.cookie, counterAt, 1)
		if err != nil {
			return err
		}
		if err := c.lock(ctx); err != nil {
			return err
		}
		if err := errors.Join(c.addToTotal(ctx, ticket), c.unlock(ctx)); err != nil {
			return err
		}
	}
	return nil
}

func (c *client) lock(ctx context.Context) error {
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		if holder, err := c.socket.CompareSwap(ctx, c.owner, c.cookie, lockAt, unlocked, locked); err != nil || holder == unlocked {
			return err
		}
		time.Sleep(pause)
	}
}

func (c *client) unlock(ctx context.Context) error {
	_, err := c.socket.CompareSwap(ctx, c.owner, c.cookie, lockAt, locked, unlocked)
	return err
}

// addToTotal would lose updates without the lock.
func (c *client) addToTotal(ctx context.Context, ticket uint64) error {
	total := c.total()
	if err := c.socket.ReadRemote(ctx, c.owner, total); err != nil {
		return err
	}
	binary.BigEndian.PutUint64(total.Local, binary.BigEndian.Uint64(total.Local)+ticket)
	return c.socket.WriteRemote(ctx, c.owner, total)
}

// total pairs the owner's total with a new local buffer.
func (c *client) total() rds.Range {
	return rds.Range{Cookie: c.cookie, Offset: totalAt, Local: make([]byte, 8)}
}
