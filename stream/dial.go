package stream

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
)

// fallbackDelay is how long an address of a name is dialled alone, as in package net.
const fallbackDelay = 300 * time.Millisecond

// Dial opens a stream to the listener at an address such as "10.0.0.1:4000" or
// "host:4000". It tries each address of a name. The context governs only the dial.
func (e *Endpoint) Dial(ctx context.Context, remote string) (net.Conn, error) {
	return dialAny(ctx, remote, e.dial)
}

// lookup is [rds.ResolveAddr] for all addresses of a name, those of IPv4 first.
func lookup(ctx context.Context, address string) ([]rds.Addr, error) {
	host, rest, err := net.SplitHostPort(strings.TrimSpace(address))
	if _, literal := hostaddr.Parse(host); err != nil || literal {
		addr, err := rds.ResolveAddr(address)
		return []rds.Addr{addr}, err
	}
	addr, err := rds.ResolveAddr("127.0.0.1:" + rest)
	if err != nil {
		return nil, err
	}
	ips, err := hostaddr.LookupContext(ctx, host)
	if err != nil {
		return nil, &net.OpError{Op: "resolve", Net: network, Err: cmp.Or(ctx.Err(), err)}
	}
	var first, last []rds.Addr
	for _, addr.IP = range ips {
		if addr.IP.Is4() {
			first = append(first, addr)
		} else {
			last = append(last, addr)
		}
	}
	return append(first, last...), nil
}

type dialResult struct {
	conn net.Conn
	err  error
}

// dialAny goes on to the next address when one fails or is slow. If all fail, it returns
// the error of the first.
func dialAny(ctx context.Context, remote string, dial func(context.Context, rds.Addr) (net.Conn, error)) (net.Conn, error) {
	addrs, err := lookup(ctx, withHost(remote))
	if err != nil {
		return nil, err
	}
	if addrs[0].IP.IsUnspecified() { // which means this host, as to package net
		addrs[0].IP = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	if len(addrs) == 1 {
		return dial(ctx, addrs[0])
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results, returned := make(chan dialResult), make(chan struct{})
	defer close(returned)
	var firstErr error
	attempt := func(i int) {
		c, err := dial(ctx, addrs[i])
		if i == 0 {
			firstErr = err
		}
		select {
		case results <- dialResult{c, err}:
		case <-returned:
			if err == nil {
				_ = c.Close() // nothing was written
			}
		}
	}
	for begun, failed := 0, 0; failed < len(addrs); {
		var slow <-chan time.Time
		if begun < len(addrs) {
			go attempt(begun)
			begun, slow = begun+1, time.After(fallbackDelay)
		}
		select {
		case r := <-results:
			if r.err == nil {
				return r.conn, nil
			}
			failed++
		case <-slow:
		}
	}
	return nil, firstErr
}

func (e *Endpoint) dial(ctx context.Context, to rds.Addr) (net.Conn, error) {
	for {
		c := newConn(e, nil)
		err := c.connect(ctx, to)
		if errors.Is(err, session.ErrNotOpened) {
			continue
		}
		e.counts.noteDial(err)
		if err != nil {
			return nil, &net.OpError{Op: "dial", Net: network, Source: e.Addr(), Addr: to, Err: err}
		}
		return c, nil
	}
}

func (c *conn) connect(ctx context.Context, to rds.Addr) (err error) {
	err = c.endpoint.mux.Open(ctx, to, &c.reading.waiter, func(s *session.Session, id uint64) session.Exchange {
		c.session, c.id = s, id
		return c
	})
	if err != nil {
		return err
	}
	c.post(kindOpen, 0)

	c.mu.Lock()
	for !c.established && !c.gone && ctx.Err() == nil {
		c.wait(ctx, &c.reading)
	}
	established, err := c.established, c.readErr
	c.mu.Unlock()
	switch {
	case established:
		return nil
	case err == nil:
		c.abort(ctx.Err())
		return ctx.Err()
	}
	return err
}
