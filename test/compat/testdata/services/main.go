// Command services serves calls and streams on its first address, and tries those of
// its second. It uses only what the release has, and is built with both versions.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/gords/gords/call"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/stream"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	own, peer, ctx := os.Args[1], os.Args[2], context.Background()
	calls := call.New(must(rds.Listen(own+":4000")), call.Config{Handler: func(_ context.Context, method string, request []byte) ([]byte, error) {
		if method == "slow" { // for several heartbeats
			time.Sleep(3 * time.Second)
			return nil, errors.New("as expected")
		}
		return request, nil
	}})
	listener := must(stream.Listen(own + ":4001"))
	go func() {
		c := must(listener.Accept())
		must(io.Copy(c, c))
		c.Close()
	}()

	to := must(rds.ResolveAddr(peer + ":4000"))
	for _, err := calls.Call(ctx, to, "echo", nil); err != nil; _, err = calls.Call(ctx, to, "echo", nil) {
		time.Sleep(10 * time.Millisecond)
	}
	body := bytes.Repeat([]byte("0123456"), 300_000)
	for _, size := range []int{1, 128 << 10, 200 << 10, len(body)} {
		if !bytes.Equal(must(calls.Call(ctx, to, "echo", body[:size])), body[:size]) {
			log.Fatal("a reply differs")
		}
	}
	if _, err := calls.Call(ctx, to, "slow", nil); !errors.Is(err, call.HandlerError("as expected")) {
		log.Fatal(err)
	}
	c := must(stream.Dial(ctx, own, peer+":4001"))
	go func() {
		must(c.Write(body))
		must(0, c.(interface{ CloseWrite() error }).CloseWrite())
	}()
	if !bytes.Equal(must(io.ReadAll(c)), body) {
		log.Fatal("the stream differs")
	}
	fmt.Println("done")
	time.Sleep(time.Hour)
}
