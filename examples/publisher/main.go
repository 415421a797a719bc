// Command publisher sends updates to clients that leave or stall without a word.
// server.go has all that a server needs to do about that.
//
// Of four clients, one closes its socket, one stops its node, and one stops reading.
// The server drops the first two, and the fourth gets its updates throughout.
package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"github.com/gords/gords/rds"
)

const updateSize = 16 << 10

func main() {
	// Each loopback address is a node of its own, as a host would be.
	hosts := [3]string{"127.0.0.1", "127.0.0.2", "127.0.0.3"}
	flag.StringVar(&hosts[0], "server", hosts[0], "the local `IP` address of the server")
	flag.StringVar(&hosts[1], "clients", hosts[1], "the local `IP` address of three of the clients")
	flag.StringVar(&hosts[2], "leaver", hosts[2], "the local `IP` address of the client that stops its node")
	flag.Parse()
	if err := run(context.Background(), hosts, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

// run starts the server on the first host and the clients on the others.
func run(ctx context.Context, hosts [3]string, out io.Writer) error {
	socket, err := rds.Listen(hosts[0] + ":4000")
	if err != nil {
		return err
	}
	defer socket.Close()
	// Close need not wait for updates that nobody reads.
	if err := errors.Join(socket.SetPeerMonitor(true), socket.SetLinger(0)); err != nil {
		return err
	}
	s := &server{socket: socket, log: log.New(out, "", 0), clients: map[rds.Addr]bool{}}

	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	tasks.Go(func() { stop(s.admit(ctx)) })
	tasks.Go(func() { stop(s.watch(ctx)) })
	tasks.Go(func() {
		for update := make([]byte, updateSize); ctx.Err() == nil; time.Sleep(time.Millisecond) {
			if err := s.publish(ctx, update); err != nil {
				stop(err)
			}
		}
	})
	if err := playClients(ctx, s, hosts[1], hosts[2]); err != nil {
		return errors.Join(err, context.Cause(ctx))
	}
	return nil
}

func playClients(ctx context.Context, s *server, sharedHost, ownHost string) error {
	var clients []*rds.Socket
	for _, address := range []string{sharedHost + ":5001", ownHost + ":5002", sharedHost + ":5003", sharedHost + ":5004"} {
		c, err := rds.Listen(address)
		if err != nil {
			return err
		}
		defer c.Close()
		err = errors.Join(c.SetReadBuffer(4*updateSize), c.SendMsg(ctx, &rds.Message{Addr: s.socket.Addr()}))
		if err := errors.Join(err, c.RecvMsg(ctx, &rds.Message{})); err != nil {
			return err
		}
		clients = append(clients, c)
	}

	// A node that Listen has started stops with its last socket.
	if err := errors.Join(clients[0].Close(), clients[1].Close()); err != nil {
		return err
	}
	reader := clients[3]
	for updates := 0; updates < 100 || len(s.subscribers()) > 2; updates++ {
		if err := reader.RecvMsg(ctx, &rds.Message{}); err != nil {
			return err
		}
	}
	s.log.Printf("%v still gets updates, beside %v, which reads none", reader.Addr(), clients[2].Addr())
	return nil
}
