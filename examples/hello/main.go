// Command hello sends one datagram from one node to another.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/gords/gords/rds"
)

func main() {
	// Each loopback address is a node of its own, as a host would be.
	if err := run(context.Background(), "127.0.0.1", "127.0.0.2", os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, senderHost, receiverHost string, out io.Writer) error {
	receiver, err := rds.Listen(receiverHost + ":4000")
	if err != nil {
		return err
	}
	defer receiver.Close()
	sender, err := rds.Listen(senderHost + ":4000")
	if err != nil {
		return err
	}
	defer sender.Close()

	// There is no connection to set up. The nodes make one, and repair it.
	if err := sender.SendMsg(ctx, &rds.Message{Addr: receiver.Addr(), Data: []byte("hello")}); err != nil {
		return err
	}
	// Flush returns when the datagram is in the receiver's queue, or says why not.
	if err := sender.Flush(ctx); err != nil {
		return err
	}

	m := rds.Message{Data: make([]byte, 100)}
	if err := receiver.RecvMsg(ctx, &m); err != nil {
		return err
	}
	fmt.Fprintf(out, "%s from %v\n", m.Data[:m.N], m.Addr)
	return nil
}
