package tcp_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func TestPathsAreDialledFromPortsThatTheOperatorAllows(t *testing.T) {
	if !testnet.Isolated(t) {
		return
	}
	testnet.Shell(t, `echo 20000 20063 >/proc/sys/net/ipv4/ip_local_port_range
		echo 20000-20039,20051 >/proc/sys/net/ipv4/ip_local_reserved_ports`)
	addrs := testnet.Addrs(t, 2)
	dialer, _ := listen(t, addrs[0])
	_, accepted := listen(t, addrs[1])
	var ports []uint16
	for range 3 {
		near, err := dialer.(transport.PathDialer).DialPath(t.Context(), routeTo(addrs[1]), 3)
		must(t, err)
		far := <-accepted.links
		t.Cleanup(func() { must(t, errors.Join(near.Close(), far.Close())) })
		ports = append(ports, near.State().LocalPort)
	}
	// Only two name the path, so that the third is Linux's choice.
	if !slices.Contains(ports[:2], 20043) || !slices.Contains(ports[:2], 20059) || ports[2] < 20040 || ports[2] > 20063 || ports[2] == 20051 {
		t.Errorf("the links came from the ports %v", ports)
	}
}

func connectSecurely(t *testing.T) (ctx context.Context, near, far transport.Link) {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	addrs, accepted := testnet.Addrs(t, 2), inbox{links: make(chan transport.Link, 1)}
	config := testcert.New(t).Config(addrs...)
	var dialer transport.Transport
	for _, addr := range slices.Backward(addrs) {
		listener, err := tcp.Listen(tcp.Config{Addr: addr, CurrentTLS: func() *tls.Config { return config }}, accepted)
		must(t, err)
		t.Cleanup(func() { must(t, listener.Close()) })
		dialer = listener
	}
	heard := make(chan error, 1)
	go func() {
		var err error
		far, err = (<-accepted.links).(transport.Pending).Handshake(ctx)
		heard <- err
	}()
	near, err := dialer.Dial(ctx, routeTo(addrs[1]), 0)
	must(t, err)
	must(t, <-heard)
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return ctx, near, far
}

// The reader keeps count too, for a writer of a release that does not.
func TestALinkEndsBeforeItsKeyIsWornOut(t *testing.T) {
	const left, plenty, size = 10_000, 1 << 30, 1000
	for _, c := range []struct{ toWrite, toRead int64 }{{left, plenty}, {plenty, left}} {
		ctx, near, far := connectSecurely(t)
		tcp.WearKeys(near, c.toWrite, plenty)
		tcp.WearKeys(far, plenty, c.toRead)
		var err error
		moved, buf := 0, [][]byte{make([]byte, size)}
		for ; err == nil && moved < 2*left; moved += size {
			if _, err = near.Write(buf); err == nil {
				must(t, far.Wait(ctx, false))
				_, err = far.Read(buf)
			}
		}
		if err == nil || !strings.Contains(err.Error(), "TLS key") || moved < left || moved > left+2*size {
			t.Errorf("%+v: after %d bytes came the error %v", c, moved, err)
		}
	}
}

func routeTo(peer netip.Addr) transport.Route {
	return transport.Route{Remote: netip.AddrPortFrom(peer, 0)}
}
