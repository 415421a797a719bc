//go:build linux && !gords_portable

package ibtest

import (
	"bytes"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
)

// The commands outlast the test, so it needs no clock: traffic that waited for
// one would never advance. They pile up, each on top of those before it.
func TestSlowDeviceCommandsDelayOnlyThoseWhoNeedThem(t *testing.T) {
	nodes := plan(t, 5)
	slow, overRDMA, overTCP, reset, newcomer := nodes[0], nodes[1], nodes[2], nodes[3], nodes[4]
	overTCP.config.RDMA = nil
	start(nodes...)
	slow.Regions().Trust(overRDMA.config.Addr)
	var flows []*flow
	for _, peer := range []*node{overRDMA, overTCP, slow} {
		flows = append(flows, startFlow(slow, peer, 2000), startFlow(peer, slow, 2000))
	}
	must(t, ping(slow.ctx, slow.bind(), reset))
	slow.awaitLink(overRDMA, "rdma")
	slow.awaitLink(reset, "rdma")
	b := &blocks{t: t, client: slow, server: overRDMA, owner: slow.bind(), worker: overRDMA.bind()}
	_, freed := b.expose(1)
	block, spent := b.expose(1)
	closed := slow.bind()
	_, err := closed.Register(filled(1), mr.RemoteRead, false)
	must(t, err)
	before := slow.connection(overRDMA).ConnectedAt

	var commands atomic.Int64
	var waiting sync.WaitGroup
	slow.OnCall(func(call softdev.Call, _ netip.Addr) error {
		if call == softdev.CallRegister || call == softdev.CallDestroy || call == softdev.CallDisconnect || call == softdev.CallNewChannel {
			commands.Add(1)
		}
		return nil
	})
	slow.SetQuirks(softdev.Quirks{CommandTime: time.Hour})
	defer waiting.Wait()
	defer slow.SetQuirks(softdev.Quirks{})
	for _, c := range []struct {
		what  string
		cause func() error
	}{
		{"a registration", func() error { _, err := slow.bind().Register(filled(1), mr.RemoteRead, false); return err }},
		{"a free", func() error { return b.owner.Unregister(freed) }},
		{"a key that is spent", func() error { b.begin(mr.RemoteWrite, spent, filled(2)); return nil }},
		{"a socket that closes", func() error { _, err := closed.Close(); return err }},
		{"a link that breaks", func() error { return slow.Reset(reset.config.Addr, 0) }},
		{"a new peer", func() error { return ping(newcomer.ctx, newcomer.bind(), slow) }},
	} {
		started := commands.Load()
		waiting.Go(func() {
			if err := c.cause(); err != nil {
				t.Errorf("%s: %v", c.what, err)
			}
		})
		testnet.WaitFor(t, "the command for "+c.what, func() bool { return commands.Load() > started })
		t.Log("stuck:", c.what)
		advance(flows...)
		must(t, ping(slow.ctx, slow.bind(), overRDMA))
	}
	if c := slow.connection(overRDMA); c.Transport != "rdma" || !c.ConnectedAt.Equal(before) {
		t.Errorf("the healthy link was replaced by one over %s: %s", c.Transport, c.DropReason)
	}
	if _, err := b.owner.Recv(slow.ctx, endpoint.Payload{}, endpoint.DontWait); err == nil {
		t.Error("the owner has the datagram that spends a key while the device still honours it")
	}
	slow.SetQuirks(softdev.Quirks{})
	if b.wantOutcome(endpoint.Delivered); !bytes.Equal(block, filled(2)) {
		t.Error("the write is missing")
	}
}
