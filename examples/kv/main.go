// Command kv is a key-value service, and a client of it, on package call.
package main

import (
	"bytes"
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"github.com/gords/gords/call"
	"github.com/gords/gords/rds"
)

type store struct{ values sync.Map }

// handle serves "get" with a key, and "put" with a key, a zero byte and a value.
func (s *store) handle(_ context.Context, method string, request []byte) ([]byte, error) {
	key, value, _ := bytes.Cut(request, []byte{0})
	switch method {
	case "put":
		s.values.Store(string(key), value)
		return nil, nil
	case "get":
		if value, ok := s.values.Load(string(key)); ok {
			return value.([]byte), nil
		}
		return nil, fmt.Errorf("no key %q", key)
	}
	return nil, fmt.Errorf("no method %q", method)
}

func main() {
	listen := flag.String("listen", "", "be only the server, at an `address` such as :4000")
	to := flag.String("to", "", "be only the client, with the server at this `address`")
	flag.Parse()
	if err := run(context.Background(), *listen, *to, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, listen, to string, out io.Writer) error {
	if to != "" {
		return ask(ctx, to, out)
	}
	socket, err := rds.Listen(cmp.Or(listen, "127.0.0.1:4000@0"))
	if err != nil {
		return err
	}
	server := call.New(socket, call.Config{Handler: new(store).handle})
	defer server.Close()
	if listen != "" {
		return server.Wait()
	}
	if err := ask(ctx, server.Addr().String(), out); err != nil {
		return err
	}
	return server.Shutdown(ctx)
}

func ask(ctx context.Context, to string, out io.Writer) error {
	server, err := rds.ResolveAddr(to)
	if err != nil {
		return err
	}
	socket, err := rds.Listen(":0")
	if err != nil {
		return err
	}
	client := call.New(socket, call.Config{})
	defer client.Close()

	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	// A value this large goes by RDMA.
	put := append([]byte("film\x00"), make([]byte, 5<<20)...)
	if _, err := client.Call(ctx, server, "put", put); err != nil {
		return err
	}
	for _, key := range []string{"film", "book"} {
		value, err := client.Call(ctx, server, "get", []byte(key))
		fmt.Fprintf(out, "%s: %d bytes, error: %v\n", key, len(value), err)
	}
	return nil
}
