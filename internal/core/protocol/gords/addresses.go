package gords

import (
	"net/netip"

	"github.com/gords/gords/internal/core/wire"
)

// addresses is what a link has carried of the two nodes' lists.
type addresses struct {
	// exchanged means that the peer knows of such lists.
	exchanged bool
	told      *[]netip.Addr
	partial   []netip.Addr
}

// tellAddresses adds this node's list to the batch, unless the link has carried it.
func (s *session) tellAddresses() {
	list := s.OwnAddresses.Load()
	if list == s.addresses.told || !s.addresses.exchanged {
		return
	}
	s.addresses.told = list
	for _, frame := range wire.AddressFrames(*list) {
		s.addControl(frame)
	}
}

// takeAddress collects the peer's list, and passes it on when it is whole.
func (s *session) takeAddress(c *wire.Control) {
	a := &s.addresses
	if c.Length > wire.MaxAddresses || c.Offset != uint64(len(a.partial)) {
		s.Violate("address %d of %d came after %d others", c.Offset, c.Length, len(a.partial))
		return
	}
	if c.Length > 0 {
		a.partial = append(a.partial, c.Address())
	}
	if len(a.partial) >= c.Length {
		list := a.partial
		s.History.Addresses, a.partial = &list, nil
		s.Changed()
	}
}
