package stream_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/stream"
)

// A real server would listen on ":4000". With "@0" its node takes a free TCP
// port, so that many examples and tests can run at once.
func Example() {
	listener, err := stream.Listen("127.0.0.1:4000@0")
	orPanic(err)
	defer listener.Close()
	go func() {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		fmt.Fprint(conn, "hello")
	}()

	conn, err := stream.Dial(context.Background(), "", listener.Addr().String())
	orPanic(err)
	defer conn.Close()
	greeting, err := io.ReadAll(conn)
	fmt.Printf("%s %v\n", greeting, err)
	// Output: hello <nil>
}

// An endpoint runs streams on a socket that you have set up. Here it dials for net/http.
func ExampleNew() {
	listener, err := stream.Listen("127.0.0.1:4000@0")
	orPanic(err)
	server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "you asked for ", r.URL.Path)
	})}
	go server.Serve(listener) //nolint:errcheck // it ends with Close
	defer server.Close()

	socket, err := rds.Listen(":0")
	orPanic(err)
	endpoint := stream.New(socket, stream.Config{})
	defer endpoint.Close()
	client := http.Client{Transport: &http.Transport{
		// A URL cannot hold the "@" of a link port, so this dials the listener's own address.
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return endpoint.Dial(ctx, listener.Addr().String())
		},
	}}

	response, err := client.Get("http://store/books")
	orPanic(err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	fmt.Printf("%s %v\n", body, err)
	// Output: you asked for /books <nil>
}

// orPanic keeps the examples short. A real program handles its errors.
func orPanic(err error) {
	if err != nil {
		panic(err)
	}
}
