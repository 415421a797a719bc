//go:build linux && !gords_portable

package stress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
)

// maxCandidates is how many connections may be awaited at once. A new one
// displaces the oldest, since a real peer sends its options at once.
const maxCandidates = 64

var errStranger = errors.New("no options of rds-stress came")

// accept waits for an active side and its options. Whatever else connects, such
// as a port check, does not end the wait.
func accept(ctx context.Context, c *Config) (*net.TCPConn, Options, error) {
	shown := netip.AddrPortFrom(cmp.Or(c.Active, netip.IPv4Unspecified()), c.Port)
	config := net.ListenConfig{KeepAlive: -1, KeepAliveConfig: c.keepAlive()}
	// Go listens on both families for 0.0.0.0.
	listener, err := config.Listen(ctx, "tcp", shown.String())
	if err != nil {
		return nil, Options{}, fmt.Errorf("no control port (-r must be an address of this host, and -p a free TCP port): %w", err)
	}
	fmt.Fprintf(c.progress(), "waiting for incoming connection on %v\n", shown)

	type result struct {
		conn    *net.TCPConn
		options Options
		err     error
	}
	results := make(chan result)
	var running sync.WaitGroup
	defer running.Wait()
	defer listener.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	offer := func(r result) (taken bool) {
		select {
		case results <- r:
			return r.err == nil
		case <-ctx.Done():
			return false
		}
	}
	running.Go(func() {
		var dismiss [maxCandidates]context.CancelFunc
		for i := 0; ; i = (i + 1) % maxCandidates {
			conn, err := listener.(*net.TCPListener).AcceptTCP()
			if err != nil {
				offer(result{err: err})
				return
			}
			if dismiss[i] != nil {
				dismiss[i]()
			}
			var waiting context.Context
			waiting, dismiss[i] = context.WithCancel(ctx)
			running.Go(func() {
				options, err := awaitOptions(waiting, conn, addrOf(conn.LocalAddr()).Addr().Is6())
				if !offer(result{conn, options, err}) {
					conn.Close()
				}
			})
		}
	})
	for noted := false; ; noted = true {
		select {
		case <-ctx.Done():
			return nil, Options{}, ctx.Err()
		case r := <-results:
			if !errors.Is(r.err, errStranger) {
				return r.conn, r.options, r.err
			}
			if !noted {
				fmt.Fprintf(c.Stderr, "ignoring %v and any other caller that is not rds-stress (%v)\n", addrOf(r.conn.RemoteAddr()), r.err)
			}
		}
	}
}

func awaitOptions(ctx context.Context, control controlConn, ipv6 bool) (Options, error) {
	defer limitHandshake(ctx, control)()
	return readBlock(control, ipv6)
}
