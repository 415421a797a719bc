package call_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/gords/gords/call"
	"github.com/gords/gords/rds"
)

// A real server would bind ":4000". With "@0" its node takes a free TCP port,
// so that many examples and tests can run at once.
func Example() {
	socket, err := rds.Listen("127.0.0.1:4000@0")
	orPanic(err)
	server := call.New(socket, call.Config{
		Handler: func(_ context.Context, method string, request []byte) ([]byte, error) {
			if method != "upper" {
				return nil, fmt.Errorf("no method %q", method)
			}
			return bytes.ToUpper(request), nil
		},
	})
	defer server.Close() // closes the socket too

	socket, err = rds.Listen(":0")
	orPanic(err)
	client := call.New(socket, call.Config{})
	defer client.Close()

	reply, err := client.Call(context.Background(), server.Addr(), "upper", []byte("hello"))
	fmt.Printf("%s %v\n", reply, err)
	// Output: HELLO <nil>
}

func ExampleEndpoint_Do() {
	server := endpointAt("127.0.0.1:4000@0", func(ctx context.Context, _ string, request []byte) ([]byte, error) {
		return fmt.Appendf(nil, "%s for %s", request, call.Metadata(ctx)["user"]), nil
	})
	defer server.Close()
	client := endpointAt(":0", nil)
	defer client.Close()

	reply, err := client.Do(context.Background(), server.Addr(), call.Request{
		Method:      "order",
		Body:        []byte("tea"),
		Metadata:    map[string]string{"user": "guest"},
		ReplyBuffer: make([]byte, 100),
	})
	fmt.Printf("%s %v\n", reply, err)
	// Output: tea for guest <nil>
}

func ExampleError() {
	const notFound = 404
	server := endpointAt("127.0.0.1:4000@0", func(context.Context, string, []byte) ([]byte, error) {
		return nil, &call.Error{Code: notFound, Text: "no such key"}
	})
	defer server.Close()
	client := endpointAt(":0", nil)
	defer client.Close()

	_, err := client.Call(context.Background(), server.Addr(), "get", []byte("key"))
	if failure, ok := errors.AsType[*call.Error](err); ok {
		fmt.Println(failure.Code, failure.Text)
	}
	// Output: 404 no such key
}

// A request that surely did not run can go to the next replica.
func ExampleEndpoint_Call_replicas() {
	ctx := context.Background()
	work := func(context.Context, string, []byte) ([]byte, error) { return []byte("done"), nil }
	first, second := endpointAt("127.0.0.1:4000@0", work), endpointAt("127.0.0.1:4000@0", work)
	defer second.Close()
	client := endpointAt(":0", nil)
	defer client.Close()
	orPanic(first.Shutdown(ctx))

	for i, replica := range []rds.Addr{first.Addr(), second.Addr()} {
		reply, err := client.Call(ctx, replica, "work", nil)
		if !errors.Is(err, call.ErrNotRun) {
			fmt.Printf("replica %d: %s %v\n", i, reply, err)
			break
		}
	}
	// Output: replica 1: done <nil>
}

func endpointAt(address string, handler call.Handler) *call.Endpoint {
	socket, err := rds.Listen(address)
	orPanic(err)
	return call.New(socket, call.Config{Handler: handler})
}

// orPanic keeps the examples short. A real program handles its errors.
func orPanic(err error) {
	if err != nil {
		panic(err)
	}
}
