package path

import (
	"testing"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/wire"
)

func TestKernelsFurtherPathDoesNotOvertakeItsFirst(t *testing.T) {
	first, further := newPair(t).connect(asLinux), newPair(t)
	receiver := first.b
	further.b.Path = New(&receiver.env, receiver, address.Peer{Node: address.Node{IP: addrA}}, Key{Index: 1}, 2)
	further.connect(func(h *host, hello *wire.Header) protocol.Protocol {
		if h == further.b {
			h = receiver
		}
		return asLinux(h, hello)
	})

	first.send(first.a.flow, payload(1, wire.MaxPayload))
	first.a.Write()
	further.send(further.a.flow, payload(2, 7))
	further.settle() // which gives the first path no turn of its own
	first.expect(receiver, payload(1, wire.MaxPayload))
	first.expect(receiver, payload(2, 7))
}
