package rds_test

import (
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func listen(t *testing.T, config *rds.Config, ip netip.Addr, port uint16) *rds.Socket {
	t.Helper()
	s, err := config.Listen(rds.Addr{IP: ip, Port: port}.String())
	must(t, err)
	t.Cleanup(func() { _, _ = s.SetLinger(0), s.Close() })
	return s
}

func TestDatagramsWaitForANodeThatStartsLater(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 3)
	s := listen(t, nil, ips[1], 0)
	for _, ip := range []netip.Addr{ips[0], ips[2]} {
		send(t, s, rds.Addr{IP: ip, Port: 4000}, []byte("early"))
		late := listen(t, nil, ip, 4000)
		expect(t, late, s.Addr(), []byte("early"))
		// The node stops with its socket, and still acknowledges.
		must(t, late.Close())
		must(t, s.Flush(patient(t)))
	}
}

func TestNodeLivesAsLongAsItsSockets(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	holdPort := func() (net.Listener, error) {
		return net.Listen("tcp", netip.AddrPortFrom(ip, rds.DefaultPort).String())
	}
	a, b := listen(t, nil, ip, 0), listen(t, nil, ip, 0)
	must(t, a.Close())
	_, err := holdPort()
	wantError(t, err, syscall.EADDRINUSE)
	must(t, b.Close())

	other, err := holdPort()
	must(t, err)
	defer other.Close()
	_, err = rds.Listen(a.Addr().String())
	if wantError(t, err, syscall.EADDRINUSE); !strings.Contains(err.Error(), "another process") {
		t.Errorf("the error does not name the cause: %v", err)
	}
	listen(t, &rds.Config{Port: 16386}, ip, 0)
}

func TestListenExplainsBadAddresses(t *testing.T) {
	t.Parallel()
	for address, want := range map[string]syscall.Errno{
		"127.0.0.1:4000@": syscall.EINVAL, "127.0.0.1:4000@65536": syscall.EINVAL, "127.0.0.1@20001:4000": syscall.EINVAL,
		"127.0.0.1:4000@x9c41d07be2a6f358": syscall.EINVAL, "203.0.113.9:4000@0": syscall.EADDRNOTAVAIL,
		"127.0.0.1": syscall.EINVAL, "127.0.0.1:65536": syscall.EINVAL, "127.0.0.1:http": syscall.EINVAL,
		"224.0.0.1:4000": syscall.EINVAL, "[fe80::1]:4000": syscall.EINVAL, "203.0.113.9:4000": syscall.EADDRNOTAVAIL,
	} {
		_, err := rds.Listen(address)
		wantError(t, err, want)
	}
	for _, config := range []rds.Config{{Transport: "udp"}, {MaxPeers: -1}, {Allow: []netip.Prefix{{}}}, {RDMASendSlots: 3}, {RDMARecvSlots: 4097}} {
		_, err := rds.NewNode(testnet.Addr(t).String(), &config)
		wantError(t, err, syscall.EINVAL)
	}
}

func TestDemandedRDMAFailsWithoutADevice(t *testing.T) {
	testnet.NeedLinux(t, "looking for a device")
	t.Parallel()
	_, err := rds.NewNode(testnet.Addr(t).String(), &rds.Config{Transport: rds.TransportRDMA})
	if err == nil || !strings.Contains(err.Error(), "RDMA was demanded") {
		t.Fatalf("got %v", err)
	}
}

func TestStateNamesTransportAndDropReason(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	low, high := embeddedHost(t, ips[0], nil), embeddedHost(t, ips[1], nil)
	wantError(t, low.node.Reset(ips[1], 0), syscall.ENOTCONN)
	a, b := low.socket(), high.socket()
	for range 2 {
		_ = low.node.Reset(ips[1], 0)
		send(t, a, b.Addr(), nil)
		must(t, a.Flush(patient(t)))
	}
	c := low.node.State(rds.StateQuery{}).Connections[0]
	if c.State != "up" || c.Transport != "tcp" || c.TransportReason == "" || c.Stack != "gords" || c.Version != "3.1" ||
		c.DropReason != "reset on request" || c.RoundTrip <= 0 || c.Link.RemotePort != rds.DefaultPort {
		t.Errorf("connection state is %+v", c)
	}
	if queued := high.node.State(rds.StateQuery{Datagrams: true}).Datagrams; len(queued) != 2 || queued[0].Queue != "receive" {
		t.Errorf("queued datagrams are %+v", queued)
	}
}

func TestFullPoolCanBeRetried(t *testing.T) {
	t.Parallel()
	for _, newHost := range hostKinds {
		s := newHost(t, testnet.Addr(t), &rds.Config{MaxRegions: 1}).socket()
		region := rds.Region{Data: make([]byte, 10), Access: readWrite}
		cookie := register(t, s, region)
		_, err := s.Register(region)
		wantError(t, err, rds.ErrPoolFull)
		must(t, s.Unregister(cookie))
		register(t, s, region)
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	for kind, newHost := range hostKinds {
		t.Run(kind, func(t *testing.T) {
			ips := testnet.Addrs(t, 2)
			testAllocations(t, newHost(t, ips[0], &rds.Config{}).socket(), newHost(t, ips[1], &rds.Config{}).socket())
		})
	}
}

// testAllocations has the sockets take turns. AllocsPerRun leaves one CPU, so a socket that only sent
// might not get to read its acknowledgements, and its queue would still be growing.
func testAllocations(t *testing.T, a, b *rds.Socket) {
	ctx, buf := patient(t), make([]byte, 64)
	addrs := map[*rds.Socket]net.Addr{a: a.LocalAddr(), b: b.LocalAddr()}
	for name, pass := range map[string]func(from, to *rds.Socket){
		"SendMsg and RecvMsg": func(from, to *rds.Socket) {
			must(t, from.SendMsg(ctx, &rds.Message{Addr: to.Addr(), Data: buf}))
			must(t, to.RecvMsg(ctx, &rds.Message{Data: buf}))
		},
		"WriteTo and ReadFrom": func(from, to *rds.Socket) {
			_, err := from.WriteTo(buf, addrs[to])
			must(t, err)
			_, _, err = to.ReadFrom(buf)
			must(t, err)
		},
	} {
		turn := func() {
			pass(a, b)
			a, b = b, a
		}
		turn()
		if allocs := testing.AllocsPerRun(2000, turn); allocs != 0 {
			t.Errorf("%s make %v allocations for each datagram", name, allocs)
		}
	}
}
