// Command counter keeps a counter and a lock in one node's memory, which other
// nodes use while its program does nothing.
//
// Each client draws tickets with FetchAdd. It then takes a lock with CompareSwap,
// and under that adds its ticket to a total with a plain read and write. Every
// operation happens once, even if a link breaks, so nothing here is retried.
//
// The lock stays taken if its holder dies. A real service would watch for that
// with SetPeerMonitor in the owner, and free it there with sync/atomic.
package main

import (
	"context"
	"encoding/binary"
	"errors"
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
	unlocked    = 0
	ticketsEach = 20
)

func main() {
	// Each loopback address is a node of its own, as a host would be.
	if err := run(context.Background(), "127.0.0.1", []string{"127.0.0.2", "127.0.0.3", "127.0.0.4"}, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, ownerHost string, clientHosts []string, out io.Writer) error {
	owner, err := rds.Listen(ownerHost + ":4000")
	if err != nil {
		return err
	}
	defer owner.Close()
	memory := make([]byte, regionSize)
	cookie, err := owner.Register(rds.Region{Data: memory, Access: rds.RemoteAtomic | rds.RemoteRead | rds.RemoteWrite})
	if err != nil {
		return err
	}

	// A cookie is a plain number, which a real owner would send in a datagram.
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var clients sync.WaitGroup
	for i, host := range clientHosts {
		clients.Go(func() {
			c := client{id: uint64(i + 1), owner: owner.Addr(), cookie: cookie}
			if err := c.work(ctx, host); err != nil {
				fail(err)
			}
		})
	}
	clients.Wait()
	if err := errors.Join(context.Cause(ctx), owner.Unregister(cookie)); err != nil {
		return err
	}
	// Atomic operations use the owner's byte order.
	fmt.Fprintf(out, "%d tickets were drawn, and they add up to %d\n",
		binary.NativeEndian.Uint64(memory[counterAt:]), binary.BigEndian.Uint64(memory[totalAt:]))
	return nil
}

type client struct {
	id     uint64
	socket *rds.Socket
	owner  rds.Addr
	cookie rds.Cookie
}

func (c *client) work(ctx context.Context, host string) (err error) {
	if c.socket, err = rds.Listen(host + ":0"); err != nil {
		return err
	}
	defer c.socket.Close()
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
		if holder, err := c.socket.CompareSwap(ctx, c.owner, c.cookie, lockAt, unlocked, c.id); err != nil || holder == unlocked {
			return err
		}
		time.Sleep(pause)
	}
}

func (c *client) unlock(ctx context.Context) error {
	_, err := c.socket.CompareSwap(ctx, c.owner, c.cookie, lockAt, c.id, unlocked)
	return err
}

// addToTotal would lose updates without the lock.
func (c *client) addToTotal(ctx context.Context, ticket uint64) error {
	total := make([]byte, 8)
	if err := c.move(ctx, rds.RemoteRead, total); err != nil {
		return err
	}
	binary.BigEndian.PutUint64(total, binary.BigEndian.Uint64(total)+ticket)
	return c.move(ctx, rds.RemoteWrite, total)
}

// move reads or writes the total, and waits for that. The owner gets no datagram.
func (c *client) move(ctx context.Context, direction rds.Access, total []byte) error {
	op := rds.RDMA{Op: direction, Cookie: c.cookie, Offset: totalAt, Local: [][]byte{total}, Silent: true}
	if err := c.socket.SendMsg(ctx, &rds.Message{Addr: c.owner, RDMA: &op}); err != nil {
		return err
	}
	return c.socket.Flush(ctx)
}
