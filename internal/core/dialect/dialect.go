// Package dialect says what the other end of a link understands. A dialect is
// chosen once, at the greeting, and the rest of the engine asks it what to do
// instead of asking who the peer is.
package dialect

import (
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/wire"
)

// Dialect is a set of abilities. The zero value is that of a peer not yet heard.
type Dialect struct {
	// Stack is the peer's software, as operators see it.
	Stack     string
	Agreement ext.Agreement
	// MaxPayload is the size of the largest frame that the peer may send.
	MaxPayload uint32

	// Acks means that headers carry acknowledgements. A peer without them counts
	// a frame as delivered once the transport has it, so its old link is read to
	// the end before a new one, and it confirms ours only by answering pings.
	Acks bool
	// Controls means control frames: verdicts, heartbeats and incarnations. One
	// sequence space then spans all transports.
	Controls bool
	// SharesTOS means that one path serves all types of service.
	SharesTOS bool
	// Device means that a device may carry out RDMA operations, and OwnerRDMA
	// that the owner's software may, which lets one go in pieces and outlive its link.
	Device, OwnerRDMA bool
	// Postpones means that the owner may hand an operation back for later.
	Postpones bool
}

// MaxPayload is the most in any dialect: Oracle's kernel admits a little over 1 MiB.
const MaxPayload = wire.MaxPayload + 64<<10

var (
	gords        = Dialect{Stack: "gords", MaxPayload: wire.MaxPayload, Acks: true, Controls: true}
	kernelOnTCP  = Dialect{Stack: "kernel", MaxPayload: MaxPayload, SharesTOS: true}
	kernelOnRDMA = Dialect{Stack: "kernel", MaxPayload: MaxPayload, Acks: true}
)

// Offer is what this release announces.
var Offer = ext.Offer{Version: 0x0301, Revision: 2, Features: ext.FeatureReliable | ext.FeatureRDMA | ext.FeaturePostpone}

// Loopback is that of a node with itself.
var Loopback = Choose(ext.Agreement{Revision: Offer.Revision, Features: Offer.Features}, false)

// Choose returns the dialect of a link, which may be a queue pair. The agreement
// is the zero value if either end made no offer.
func Choose(agreed ext.Agreement, queuePair bool) Dialect {
	d := kernelOnTCP
	if agreed.Features&ext.FeatureReliable != 0 {
		d = gords
		d.Postpones = agreed.Features&ext.FeaturePostpone != 0
		d.OwnerRDMA = agreed.Features&ext.FeatureRDMA != 0
	} else if queuePair {
		d = kernelOnRDMA
	}
	d.Agreement, d.Device = agreed, queuePair
	return d
}

// Known reports whether the peer has been heard.
func (d *Dialect) Known() bool { return d.Stack != "" }

// Features names the agreed ones.
func (d *Dialect) Features() (names []string) {
	if d.Controls {
		names = append(names, "reliable")
	}
	if d.OwnerRDMA {
		names = append(names, "rdma")
	}
	return names
}
