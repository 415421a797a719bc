//go:build linux && !gords_portable

package rds_test

import (
	"bytes"
	"context"
	"net/netip"
	"testing"

	"github.com/gords/gords/call"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

// largeCalls is a client and a server on RDMA that reuse their buffers.
type largeCalls struct {
	t              *testing.T
	near, far      *rds.Node
	client, server *call.Endpoint
	request        call.Request
	made           int
}

func startLargeCalls(t *testing.T, a, b netip.Addr, size int) *largeCalls {
	config := rds.Config{Transport: rds.TransportRDMA}
	c := &largeCalls{t: t, near: sessiontest.NodeAt(t, a, config), far: sessiontest.NodeAt(t, b, config)}
	c.request = call.Request{Body: memory(t, make([]byte, size)), ReplyBuffer: memory(t, make([]byte, size))}
	echo := func(_ context.Context, _ string, request []byte) ([]byte, error) { return request, nil }
	start := func(node *rds.Node, config call.Config) *call.Endpoint {
		e := call.New(sessiontest.Socket(t, node, 0), config)
		t.Cleanup(func() { e.Close() })
		return e
	}
	c.client, c.server = start(c.near, call.Config{}), start(c.far, call.Config{Handler: echo, ReuseRequests: true})
	return c
}

func (c *largeCalls) call() {
	c.made++
	for i := 0; i < len(c.request.Body); i += 4093 {
		c.request.Body[i] = byte(c.made + i)
	}
	reply, err := c.client.Do(patient(c.t), c.server.Addr(), c.request)
	must(c.t, err)
	if !bytes.Equal(reply, c.request.Body) {
		c.t.Fatalf("call %d has a wrong reply", c.made)
	}
}

func TestSteadyLargeCallRegistersAndCopiesNothing(t *testing.T) {
	fabric, addresses := verbstest.NewFabric(t), testnet.Addrs(t, 2)
	near, far := fabric.Attach(addresses[0]), fabric.Attach(addresses[1])
	rds.UseProvider(t, fabric)
	c := startLargeCalls(t, addresses[0], addresses[1], 4<<20)
	testnet.WaitFor(t, "a call with no registration, whose 16 pieces the device moves in place", func() bool {
		client, server := near.Stats(), far.Stats()
		c.call()
		return near.Stats().Registrations == client.Registrations && far.Stats().Registrations == server.Registrations &&
			near.Stats().Binds == client.Binds+2*16 && far.Stats().Transfers == server.Transfers+16
	})
}

func TestGuestLargeCallsUseWindows(t *testing.T) {
	rig := verbstest.Guest(t)
	c := startLargeCalls(t, rig.A, rig.B, 1<<20)
	c.call() // the first use of a key has the owner open its device
	before := sessiontest.Counter(c.near, "recv_rdma_bytes")
	testnet.WaitFor(t, "keys of windows", func() bool {
		c.call()
		return sessiontest.Counter(c.near, "ib_mr_window_keys") >= 12
	})
	if byOwner, resets := sessiontest.Counter(c.near, "recv_rdma_bytes")-before, sessiontest.Counter(c.near, "conn_reset"); byOwner+resets > 0 {
		t.Errorf("%d bytes went past the device, and the link broke %d times", byOwner, resets)
	}
}
