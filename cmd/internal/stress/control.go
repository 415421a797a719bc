//go:build linux && !gords_portable

package stress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"
)

// handshakeTimeout bounds each side's wait for the other to bind its sockets.
const handshakeTimeout = time.Minute

// hostTimeout is how long it takes to find a peer whose host died, and so closed nothing.
const hostTimeout = 15 * time.Second

// keepAlive does that, except for a wildcard node. Its run outlives the network of the
// control connection, so it goes by the silence of the tasks.
func (c *Config) keepAlive() net.KeepAliveConfig {
	return net.KeepAliveConfig{Enable: !c.wildcard.IsValid(), Idle: hostTimeout / 3, Interval: 2 * time.Second, Count: 5}
}

// controlConn is the control connection: TCP, or a Unix stream for --local.
//
// After the options, each side sends a zero byte when its sockets are bound.
// The C tool sends no more, and stops at any data or the end of the stream. We
// send another zero at an orderly end, so that a peer can tell it from a death.
type controlConn interface {
	net.Conn
	CloseWrite() error
}

func addrOf(addr net.Addr) netip.AddrPort {
	a := addr.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(a.Addr().Unmap(), a.Port())
}

func runActive(ctx context.Context, c *Config) error {
	if err := c.prepare(); err != nil {
		return err
	}
	control, err := connect(ctx, c)
	if err != nil {
		return err
	}
	defer control.Close()
	c.Active = addrOf(control.LocalAddr()).Addr()
	if c.Active.WithZone("") == c.Passive.WithZone("") && c.LinkPort == 0 {
		return fmt.Errorf("both sides would bind the same ports of %v; give this side another address with -r, or use --local", c.Active)
	}
	return lead(ctx, c, control)
}

func connect(ctx context.Context, c *Config) (*net.TCPConn, error) {
	to := netip.AddrPortFrom(c.Passive, c.Port)
	dialer := net.Dialer{KeepAlive: -1, KeepAliveConfig: c.keepAlive()}
	if c.Active.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(c.Active, 0))
	}
	fmt.Fprintf(c.progress(), "connecting to %v\n", to)
	for retries := c.ConnectRetries; ; retries-- {
		conn, err := dialer.DialContext(ctx, "tcp", to.String())
		if err == nil {
			return conn.(*net.TCPConn), nil
		}
		if errors.Is(err, syscall.EADDRNOTAVAIL) {
			return nil, fmt.Errorf("-r must be an address of this host: %w", err)
		}
		absent := errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH)
		if !absent || retries == 0 || !sleep(ctx, c.pace.second) {
			return nil, fmt.Errorf("no passive side (start rds-stress there first, with the same -p): %w", err)
		}
	}
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// lead plays the active side on an open control connection.
func lead(ctx context.Context, c *Config, control controlConn) error {
	unlimit := limitHandshake(ctx, control)
	defer unlimit()
	// The C tool needs the start of the block in one read.
	if _, err := control.Write(encodeBlock(&c.Options, c.PeerVersion)); err != nil {
		return handshakeError(ctx, err)
	}
	s, err := openSession(c, control, true)
	if err != nil {
		return err
	}
	defer s.close()
	if _, err = control.Write([]byte{0}); err == nil {
		_, err = io.ReadFull(control, []byte{0})
	}
	if err != nil {
		return handshakeError(ctx, err)
	}
	unlimit()
	return s.run(ctx)
}

func runPassive(ctx context.Context, c *Config) error {
	local := c.Active
	control, options, err := accept(ctx, c)
	if err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	defer control.Close()
	near, far := addrOf(control.LocalAddr()), addrOf(control.RemoteAddr())
	if local.IsValid() {
		fmt.Fprintf(c.progress(), "accepted connection from %v\n", far)
	} else {
		fmt.Fprintf(c.progress(), "accepted connection from %v on %v\n", far, near)
	}
	c.Options = options
	return follow(ctx, c, control, near.Addr())
}

// follow plays the passive side once c has the options. Its address is
// local or, if that is the zero value, the one in the options.
func follow(ctx context.Context, c *Config, control controlConn, local netip.Addr) (err error) {
	unlimit := limitHandshake(ctx, control)
	defer unlimit()
	c.Passive = cmp.Or(local, c.Passive)
	if c.Active.IsLinkLocalUnicast() {
		c.Active = c.Active.WithZone(local.Zone())
	}
	s, err := openSession(c, control, false)
	if err != nil {
		return err
	}
	defer s.close()
	if _, err = io.ReadFull(control, []byte{0}); err == nil {
		_, err = control.Write([]byte{0})
	}
	if err != nil {
		return handshakeError(ctx, err)
	}
	unlimit()
	return s.run(ctx)
}

// limitHandshake makes a timeout or the end of ctx fail reads of control, until
// unlimit is called.
func limitHandshake(ctx context.Context, control controlConn) (unlimit func()) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	fired := make(chan struct{})
	// Setting a deadline fails only on a closed connection, as the next read does.
	stop := context.AfterFunc(ctx, func() {
		_ = control.SetReadDeadline(time.Now())
		close(fired)
	})
	return sync.OnceFunc(func() {
		if !stop() {
			<-fired
			_ = control.SetReadDeadline(time.Time{})
		}
		cancel()
	})
}

func handshakeError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return errors.New("interrupted before the run began")
	}
	return fmt.Errorf("the peer did not start the run (its output should say why; a C tool may need --peer-version): %w", err)
}
