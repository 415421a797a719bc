package engine_test

import (
	"context"
	"encoding/binary"
	"testing"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// deafOwner never notices that its allowance is revoked.
type deafOwner struct{}

func (deafOwner) Put(*inbox.Arrived)              {}
func (deafOwner) Collect() (datagrams, bytes int) { return 0, 0 }
func (deafOwner) Bypassed() int                   { return 0 }
func (deafOwner) Deliver(int, bool)               {}
func (deafOwner) Revoke()                         {}
func (deafOwner) Defer(wait.Ticket, bool)         {}

func TestDatagramsSentOnAllowanceWaitForGrants(t *testing.T) {
	const counter = "send_grant_requested"
	check := func(err error) {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
	}
	var nodes [2]*engine.Node
	var ports [2]*engine.Port
	for i, ip := range testnet.Addrs(t, 2) {
		node, err := enginetest.New(enginetest.Config{Addr: ip, TCP: func(h transport.Handler) (transport.Transport, error) {
			return tcp.Listen(tcp.Config{Addr: ip}, h)
		}})
		check(err)
		defer node.Close()
		check(node.Start())
		nodes[i] = node
		ports[i], err = node.Bind(0)
		check(err)
	}
	sender, receiver := ports[0].Proxy(deafOwner{}), ports[1]
	check(sender.Set(endpoint.WriteBuffer, 1<<30))
	check(receiver.Set(endpoint.ReadBuffer, 1))
	_, err := sender.Admit(receiver.Addr(), 0, 0)
	check(err)

	// Each datagram that is read is replaced at once, with more under way than the port can hold.
	const window, total = 50, 400
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()
	payload := make([]byte, 100_000)
	buf, sent := make([]byte, 8), uint64(0)
	for want := range uint64(total) {
		for ; sent < min(want+window, total); sent++ {
			binary.BigEndian.PutUint64(payload, sent)
			sender.SendOnAllowance(receiver.Addr(), [][]byte{payload})
			sender.Push()
		}
		if want == 0 {
			testnet.WaitFor(t, counter, func() bool { return nodes[0].State(false).Counters[counter] > 0 })
		}
		_, err := receiver.Recv(ctx, endpoint.Payload{Data: buf}, 0)
		if check(err); binary.BigEndian.Uint64(buf) != want {
			t.Fatalf("got datagram %d, want %d", binary.BigEndian.Uint64(buf), want)
		}
	}
}
