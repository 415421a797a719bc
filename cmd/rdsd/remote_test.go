//go:build linux && !gords_portable

package main

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"syscall"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestRangesComeBackFromAStoppedRdsd(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	daemon := startDaemon(t, ips[0])
	node, err := rds.NewNode(ips[1].String(), nil)
	check(t, err)
	defer node.Close()
	owner, err := node.Listen(0)
	check(t, err)
	const size = 1 << 20
	cookie, err := owner.Register(rds.Region{Data: bytes.Repeat([]byte{1}, size), Access: rds.RemoteRead})
	check(t, err)
	allocated, err := rds.Alloc(size)
	check(t, err)
	s, heap := listen(t, ips[0], 0), make([]byte, size)
	endless := slices.Repeat([]rds.Range{{Cookie: cookie, Local: allocated}, {Cookie: cookie, Local: heap}}, 1<<18)

	ctx, cancel := context.WithCancel(patient(t))
	failed := make(chan error)
	go func() { failed <- s.ReadRemote(ctx, owner.Addr(), endless...) }()
	testnet.WaitFor(t, "bytes to move", func() bool { return node.State(rds.StateQuery{}).Counters["recv_rdma_bytes"] > 20*size })
	daemon.freeze(t)
	cancel()
	if err := <-failed; !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	clear(allocated)
	clear(heap)

	daemon.signal(t, syscall.SIGCONT)
	check(t, s.ReadRemote(patient(t), owner.Addr(), rds.Range{Cookie: cookie, Local: make([]byte, size)}))
	check(t, s.Close())
	if slices.Max(allocated) != 0 || slices.Max(heap) != 0 {
		t.Error("memory was written after the call had returned")
	}
	check(t, rds.Free(allocated))
}
