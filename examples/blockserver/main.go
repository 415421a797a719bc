// Command blockserver stores blocks of 8 KiB by RDMA, as a database's cache
// servers do. It runs unchanged with an RDMA device and without one.
//
// The client opens its buffer with a use-once key and sends the key to a server.
// The server reads or writes the buffer, and its reply frees the key. Three
// things are shown:
//
//   - The first server keeps the even blocks. For an odd one it passes the key
//     on to a second server, which deals with the client directly.
//   - A client that tires of waiting revokes its key.
//   - The late operation then fails, and cannot touch the buffer.
package main

import (
	"bytes"
	"context"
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

const (
	blocks = 4
	// slowBlock's first fetch sits in its server until the client has given up.
	slowBlock = 3
)

func main() {
	hosts := [3]string{"127.0.0.1", "127.0.0.2", "127.0.0.3"}
	flag.StringVar(&hosts[0], "client", hosts[0], "the local `IP` address of the client")
	flag.StringVar(&hosts[1], "even", hosts[1], "the local `IP` address of the server of the even blocks")
	flag.StringVar(&hosts[2], "odd", hosts[2], "the local `IP` address of the server of the odd blocks")
	flag.Parse()
	if err := run(context.Background(), hosts, 500*time.Millisecond, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

// run starts the client on the first host and the servers on the others.
func run(ctx context.Context, hosts [3]string, timeout time.Duration, out io.Writer) error {
	logger := log.New(out, "", 0)
	var sockets [3]*rds.Socket
	for i, host := range hosts {
		s, err := rds.Listen(host + ":4000")
		if err != nil {
			return err
		}
		defer s.Close()
		sockets[i] = s
	}

	var servers sync.WaitGroup
	defer servers.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	for _, s := range []*server{
		{socket: sockets[1], oddBlocks: sockets[2].Addr(), log: logger},
		{socket: sockets[2], log: logger},
	} {
		servers.Go(func() { stop(s.serve(ctx)) })
	}
	c := &client{socket: sockets[0], server: sockets[1].Addr(), log: logger}
	if err := storeAndFetch(ctx, c, timeout); err != nil {
		return errors.Join(err, context.Cause(ctx))
	}
	return nil
}

func storeAndFetch(ctx context.Context, c *client, timeout time.Duration) error {
	buf, err := rds.Alloc(blockSize)
	if err != nil {
		return err
	}
	defer rds.Free(buf) //nolint:errcheck // it is from Alloc

	content := func(block uint32) []byte { return bytes.Repeat([]byte{'a' + byte(block)}, blockSize) }
	for block := range uint32(blocks) {
		copy(buf, content(block))
		if _, err := c.do(ctx, opStore, block, buf); err != nil {
			return err
		}
	}
	impatient, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if _, err := c.do(impatient, opFetch, slowBlock, buf); errors.Is(err, context.DeadlineExceeded) {
		c.log.Printf("client: no reply for block %d; revoked the key", slowBlock)
	} else if err != nil {
		return err
	}
	for block := range uint32(blocks) {
		from, err := c.do(ctx, opFetch, block, buf)
		if err != nil {
			return err
		}
		if !bytes.Equal(buf, content(block)) {
			return fmt.Errorf("block %d came back changed", block)
		}
		c.log.Printf("client: block %d came back from %v", block, from)
	}
	return nil
}
