//go:build linux && !gords_portable

package main

import (
	"os"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// loadKernelPeer runs against the second guest of the kernel suite, where the
// passive side waits with --transport kernel. So one run tests both back ends.
func loadKernelPeer(t *testing.T, flags, row string, lines ...string) {
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "it needs the kernel suite: go run ./test/kernel tools-tcp tools-rdma")
	}
	p := start(t, "-s 192.0.2.2 --connect-retries 60 -v -t 2 -d 2 "+flags)
	p.expect(t, row)
	if err := p.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	for _, line := range lines {
		p.expect(t, line)
	}
	p.expectExit(t, 0)
}

func TestKernelPeerOverTCP(t *testing.T) {
	loadKernelPeer(t, "-q 9k", busyRow, average, `^transport: tcp$`)
}

func TestKernelPeerOverRDMA(t *testing.T) {
	const rowWithRDMA = `^ +2( +[1-9][\d.]*){7} -1\.00$`
	loadKernelPeer(t, "-D 16k -I 2 --rdma-use-once 1", rowWithRDMA, `^transport: rdma$`, `^memory regions alive: 0$`)
}
