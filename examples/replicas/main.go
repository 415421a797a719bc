// Command replicas keeps a service of three processes under load while it stops, kills
// and restarts each in turn. The client goes on to the next replica whenever a call surely
// did not run, so none waits for a replica that is down, and none runs twice.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/call"
	"github.com/gords/gords/rds"
)

const callers = 8

func main() {
	becomeReplicaIfAsked()
	hosts := flag.String("hosts", "127.0.0.1,127.0.0.2,127.0.0.3", "a `list` of local IP addresses, one for each replica")
	flag.Parse()
	r, err := run(strings.Split(*hosts, ","), os.Stdout)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d calls were answered, %d were cut off by a kill, and %d ran twice. The slowest took %v.\n",
		r.answered, r.cutOff, r.twice, r.slowest.Round(time.Millisecond))
}

// client is all that a service needs to use its replicas.
type client struct {
	*call.Endpoint
	replicas []rds.Addr
}

// do returns an error that does not match call.ErrNotRun if the request may have run.
// Repeating that is safe only for a request that does no harm twice.
func (c client) do(ctx context.Context, first int, request []byte) (err error) {
	for i := range c.replicas {
		_, err = c.Call(ctx, c.replicas[(first+i)%len(c.replicas)], "work", request)
		if !errors.Is(err, call.ErrNotRun) {
			break
		}
	}
	return err
}

type report struct {
	answered, cutOff, twice int
	slowest                 time.Duration
}

// load makes calls, each with a number of its own, until ctx ends.
func (c client) load(ctx context.Context) (r report, failure error) {
	var mu sync.Mutex
	var last atomic.Int64
	var running sync.WaitGroup
	for range callers {
		running.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
				number, start := int(last.Add(1)), time.Now()
				callCtx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
				err := c.do(callCtx, number, []byte(strconv.Itoa(number)))
				cancel()
				took := time.Since(start)

				mu.Lock()
				r.slowest = max(r.slowest, took)
				switch {
				case err == nil:
					r.answered++
				case errors.Is(err, syscall.ECONNRESET):
					r.cutOff++
				default:
					failure = err
				}
				mu.Unlock()
			}
		})
	}
	running.Wait()
	return r, failure
}

func run(hosts []string, out io.Writer) (r report, err error) {
	socket, err := rds.Listen(":0")
	if err != nil {
		return r, err
	}
	c := client{Endpoint: call.New(socket, call.Config{})}
	defer c.Close()

	runs := &ledger{seen: map[string]bool{}}
	var replicas []*replica
	for _, host := range hosts {
		addr, err := rds.ResolveAddr(host + ":4000")
		if err != nil {
			return r, err
		}
		next := &replica{addr: addr, ledger: runs}
		if err := next.start(); err != nil {
			return r, err
		}
		defer next.end(syscall.SIGKILL)
		replicas, c.replicas = append(replicas, next), append(c.replicas, addr)
	}

	ctx, stop := context.WithCancel(context.Background())
	var faultErr error
	go func() {
		defer stop()
		faultErr = disturb(replicas, out)
	}()
	r, err = c.load(ctx)
	for _, each := range replicas {
		each.end(syscall.SIGTERM) // and so the ledger is whole
	}
	r.twice = runs.twice
	return r, errors.Join(err, faultErr)
}

func disturb(replicas []*replica, out io.Writer) error {
	const callsBetween = 300
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		for _, r := range replicas {
			r.ledger.awaitMore(callsBetween)
			r.end(signal)
			r.ledger.awaitMore(callsBetween)
			if err := r.start(); err != nil {
				return err
			}
			select {
			case <-r.serving:
				fmt.Fprintf(out, "%v was %v, and serves again\n", r.addr, signal)
			case <-time.After(10 * time.Second):
				return fmt.Errorf("%v gets no calls after its restart", r.addr)
			}
		}
	}
	return nil
}
