package ib_test

import (
	"net/netip"
	"testing"

	"github.com/gords/gords/internal/testnet"
	"github.com/gords/gords/internal/verbs/verbstest"
	"github.com/gords/gords/rds"
)

func TestNodeGivesItsLinksTheConfiguredSlots(t *testing.T) {
	rig := verbstest.Real(t)
	var nodes []*rds.Node
	for _, address := range []netip.Addr{rig.A, rig.B} {
		node, err := rds.NewNode(address.String(), &rds.Config{Transport: rds.TransportRDMA, RDMASendSlots: 16, RDMARecvSlots: 300})
		if err != nil {
			t.Fatal(err)
		}
		defer node.Close()
		nodes = append(nodes, node)
	}
	socket, err := nodes[0].Listen(0)
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	if _, err := socket.WriteTo(nil, rds.Addr{IP: rig.B}); err != nil {
		t.Fatal(err)
	}
	var state rds.NodeState
	testnet.WaitFor(t, "the link", func() bool {
		state = nodes[0].State(rds.StateQuery{})
		return len(state.Connections) > 0 && state.Connections[0].State == "up"
	})
	if link := state.Connections[0].Link; link.SendSlots != 16 || link.RecvSlots != 300 {
		t.Errorf("%d sends and %d receives, want 16 and 300", link.SendSlots, link.RecvSlots)
	}
}
