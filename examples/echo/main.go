// Command echo runs a server and a client that were written for UDP. Only the
// calls of rds.Listen and rds.ResolveAddr know of RDS. With them no datagram is
// lost, repeated or reordered, and one may be as large as 1 MiB.
package main

import (
	"bytes"
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"

	"github.com/gords/gords/rds"
)

func main() {
	listen := flag.String("listen", "", "be only the server, at an `address` such as :4000")
	to := flag.String("to", "", "be only the client, with the server at this `address`")
	flag.Parse()
	if err := run(*listen, *to, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(listen, to string, out io.Writer) error {
	if to != "" {
		return ask(to, out)
	}
	server, err := rds.Listen(cmp.Or(listen, "127.0.0.1:4000@0"))
	if err != nil {
		return err
	}
	defer server.Close()
	if listen != "" {
		return serve(server)
	}
	served := make(chan error)
	go func() { served <- serve(server) }()
	err = ask(server.LocalAddr().String(), out)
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

func ask(to string, out io.Writer) error {
	server, err := rds.ResolveAddr(to)
	if err != nil {
		return err
	}
	conn, err := rds.Listen(":0")
	if err != nil {
		return err
	}
	defer conn.Close()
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
