// Command hello sends one datagram from one node to another.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/gords/gords/rds"
)

func main() {
	listen := flag.String("listen", "", "be only the receiver, at an `address` such as :4000")
	to := flag.String("to", "", "be only the sender, with the receiver at this `address`")
	flag.Parse()
	if err := run(context.Background(), *listen, *to, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, listen, to string, out io.Writer) error {
	if to != "" {
		return send(ctx, to)
	}
	// With "@0", the node takes a free TCP port, and so is in nobody's way.
	receiver, err := rds.Listen(cmp.Or(listen, "127.0.0.1:4000@0"))
	if err != nil {
		return err
	}
	defer receiver.Close()
	if listen == "" {
		if err := send(ctx, receiver.Addr().String()); err != nil {
			return err
		}
	}

	m := rds.Message{Data: make([]byte, 100)}
	if err := receiver.RecvMsg(ctx, &m); err != nil {
		return err
	}
	fmt.Fprintf(out, "%s from %v\n", m.Data[:m.N], m.Addr)
	return nil
}

func send(ctx context.Context, to string) error {
	receiver, err := rds.ResolveAddr(to)
	if err != nil {
		return err
	}
	sender, err := rds.Listen(":0")
	if err != nil {
		return err
	}
	defer sender.Close()
	// There is no connection to set up. The nodes make one, and repair it.
	if err := sender.SendMsg(ctx, &rds.Message{Addr: receiver, Data: []byte("hello")}); err != nil {
		return err
	}
	// Flush returns when the datagram is in the receiver's queue, or says why not.
	return sender.Flush(ctx)
}
