package path

import "github.com/gords/gords/mr"

// keyAccess is which keys the peer of a link may use through the device.
type keyAccess struct {
	domain  uint8 // 0 for none. On a stream it only says whether there is a device.
	offered bool  // the peer has shown a cookie
}

func (l *link) reviewKeyAccess() {
	if table := l.path.env.Regions.Table; l.verbs == nil {
		l.keys.domain = min(table.Domain(), 1)
	} else {
		l.keys.domain = table.DomainFor(l.path.source.Addr.IP)
	}
}

// offerDevice lets a peer that has shown a cookie use the device for its next operations.
func (l *link) offerDevice(shown mr.Cookie) {
	if l.verbs == nil || l.keys.domain != 0 || l.keys.offered || shown.Domain() == 0 {
		return
	}
	l.keys.offered = true
	p := l.path
	p.env.Go(func() {
		p.env.Regions.Table.Trust(p.source.Addr.IP)
		p.withLink(func(l *link) {
			l.reviewKeyAccess()
			p.schedule()
		})
	})
}
