// Command echo runs a server and a client that were written for UDP. Only the
// calls of rds.Listen, in place of net.ListenPacket, know of RDS. With them no
// datagram is lost, repeated or reordered, and one may be as large as 1 MiB.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"

	"github.com/gords/gords/rds"
)

func main() {
	if err := run("127.0.0.1", "127.0.0.2", os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(clientHost, serverHost string, out io.Writer) error {
	client, err := rds.Listen(clientHost + ":0")
	if err != nil {
		return err
	}
	defer client.Close()
	server, err := rds.Listen(serverHost + ":7")
	if err != nil {
		return err
	}
	served := make(chan error)
	go func() { served <- serve(server) }()

	err = ask(client, server.LocalAddr(), out)
	return errors.Join(err, server.Close(), <-served)
}

// serve echoes datagrams until conn is closed.
func serve(conn net.PacketConn) error {
	buf := make([]byte, 1<<20)
	for {
		n, from, err := conn.ReadFrom(buf)
		if err == nil {
			_, err = conn.WriteTo(buf[:n], from)
		}
		if errors.Is(err, net.ErrClosed) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func ask(conn net.PacketConn, server net.Addr, out io.Writer) error {
	if err := conn.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		return err
	}
	for _, size := range []int{0, 64, 1 << 20} {
		request, reply := bytes.Repeat([]byte{'x'}, size), make([]byte, size)
		if _, err := conn.WriteTo(request, server); err != nil {
			return err
		}
		n, _, err := conn.ReadFrom(reply)
		if err != nil {
			return err
		}
		if !bytes.Equal(reply[:n], request) {
			return fmt.Errorf("the echo of %d bytes differs", size)
		}
		fmt.Fprintf(out, "%d bytes came back\n", n)
	}
	return nil
}
