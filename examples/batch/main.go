// Command batch streams numbered datagrams, many for each call, and checks that
// they arrive in order. A sender that is too fast simply waits.
package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"sync"

	"github.com/gords/gords/rds"
)

const (
	batchSize    = 128
	datagramSize = 64
)

func main() {
	listen := flag.String("listen", "", "be only the receiver, at an `address` such as :4000")
	to := flag.String("to", "", "be only the sender, with the receiver at this `address`")
	flag.Parse()
	if err := run(context.Background(), *listen, *to, 1_000_000, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, listen, to string, count int, out io.Writer) error {
	if to != "" {
		return send(ctx, to, count)
	}
	receiver, err := rds.Listen(cmp.Or(listen, "127.0.0.1:4000@0"))
	if err != nil {
		return err
	}
	defer receiver.Close()

	// The first side to fail stops the other.
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var sender sync.WaitGroup
	if listen == "" {
		sender.Go(func() {
			if err := send(ctx, receiver.Addr().String(), count); err != nil {
				stop(err)
			}
		})
	}
	if err := receive(ctx, receiver, count); err != nil {
		stop(err)
	}
	sender.Wait()
	if err := context.Cause(ctx); err != nil {
		return err
	}
	fmt.Fprintf(out, "%d datagrams arrived in order\n", count)
	return nil
}

// newBatch returns messages to use again and again, so that no call allocates.
func newBatch(to rds.Addr) []rds.Message {
	batch := make([]rds.Message, batchSize)
	for i := range batch {
		batch[i] = rds.Message{Addr: to, Data: make([]byte, datagramSize)}
	}
	return batch
}

func send(ctx context.Context, to string, count int) error {
	receiver, err := rds.ResolveAddr(to)
	if err != nil {
		return err
	}
	s, err := rds.Listen(":0")
	if err != nil {
		return err
	}
	defer s.Close()
	batch := newBatch(receiver)
	for sent := 0; sent < count; {
		part := batch[:min(batchSize, count-sent)]
		for i := range part {
			binary.BigEndian.PutUint64(part[i].Data, uint64(sent+i))
		}
		// The buffers are ours again as soon as this returns.
		n, err := s.SendBatch(ctx, part)
		if err != nil {
			return err
		}
		sent += n
	}
	return s.Flush(ctx)
}

func receive(ctx context.Context, s *rds.Socket, count int) error {
	batch := newBatch(rds.Addr{})
	for next := 0; next < count; {
		// This waits for one datagram, and takes any more that are there.
		n, err := s.RecvBatch(ctx, batch)
		if err != nil {
			return err
		}
		for i := range n {
			if got := binary.BigEndian.Uint64(batch[i].Data); got != uint64(next) {
				return fmt.Errorf("datagram %d came in place of %d", got, next)
			}
			next++
		}
	}
	return nil
}
