//go:build linux && !gords_portable

package ibtest

import (
	"bytes"
	"testing"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

// party is a socket, and the name by which the other party knows it.
type party struct {
	*node
	port *engine.Port
	name address.Socket
}

// lend has the other party's device write a block of p's, read it and add to it.
func (p party) lend(to party, fill byte) {
	t := p.t
	block, word := filled(0), make([]byte, 8)
	cookie, err := p.port.Register(block, mr.RemoteRead|mr.RemoteWrite, false)
	must(t, err)
	wordCookie, err := p.port.Register(word, mr.RemoteAtomic, false)
	must(t, err)
	must(t, p.port.Send(p.ctx, endpoint.Outgoing{To: to.name, Cookie: cookie}))
	_, err = to.port.Recv(to.ctx, endpoint.Payload{}, 0)
	must(t, err)

	local := filled(fill)
	for _, op := range []mr.Access{mr.RemoteWrite, mr.RemoteRead} {
		transfer := &endpoint.Transfer{Op: op, Cookie: cookie, Local: [][]byte{local}}
		must(t, to.port.Send(to.ctx, endpoint.Outgoing{To: p.name, Flags: endpoint.Notify, Transfer: transfer}))
		note, err := to.port.RecvNotification(to.ctx, 0)
		must(t, err)
		r, err := p.port.Recv(p.ctx, endpoint.Payload{}, 0)
		must(t, err)
		if note.Status != endpoint.Delivered || r.From != to.name || !bytes.Equal(local, filled(fill)) {
			t.Fatalf("operation %d of %v on %v ended with status %d, and its datagram came from %v", op, to.name, p.name, note.Status, r.From)
		}
		clear(local)
	}
	for want := range uint64(2) {
		old, status, err := to.port.Atomic(to.ctx, endpoint.Atomic{To: p.name, Cookie: wordCookie, Operand: 1})
		if err != nil || status != endpoint.Delivered || old != want {
			t.Fatalf("addition %d found %d, with status %d: %v", want, old, status, err)
		}
	}
}

func TestClientsUseTheDeviceInBothDirections(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		nodes := planOn(t, rig.Provider, rig.A, rig.B, rig.B)
		for _, n := range nodes[1:] {
			n.config.Client, n.ib.DialOnly = true, true
		}
		startWithoutTCP(nodes...)
		server := party{node: nodes[0], port: nodes[0].bind()}
		server.name = server.port.Addr()
		var clients []party
		for _, n := range nodes[1:] {
			port := n.bind()
			must(t, port.Send(n.ctx, datagram(server.port, nil)))
			r, err := server.port.Recv(server.ctx, endpoint.Payload{}, 0)
			must(t, err)
			clients = append(clients, party{n, port, r.From})
		}
		for round := range byte(3) {
			for _, c := range clients {
				c.lend(server, 1+round)
				server.lend(c, 101+round)
			}
			must(t, server.Reset(rig.B, 0))
			testnet.WaitFor(t, "both clients to be back", func() bool { return server.counter("conn_up") >= uint64(2*round+4) })
		}
		for _, n := range nodes {
			if moved, restarts := n.counter("recv_rdma_bytes"), n.counter("conn_peer_restarted"); moved > 0 || restarts > 0 {
				t.Errorf("the software of %v moved %d bytes, and it saw %d restarts", n.config.Addr, moved, restarts)
			}
		}
		if all := server.State(false).Connections; len(all) != len(clients) {
			t.Errorf("the server's connections are %+v", all)
		}
	})
}
