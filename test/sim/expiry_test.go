package sim

import (
	"math/rand/v2"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/wire"
)

func someLifetime(r *rand.Rand) time.Duration {
	return oneOf(r, -1, time.Duration(1+spread(r, 5000))*time.Microsecond, time.Duration(1+spread(r, 5000))*time.Millisecond)
}

func (m *message) expiry() time.Time { return m.begunAt.Add(m.lifetime) }

func (m *message) expired() bool { return m.lifetime != 0 && !time.Now().Before(m.expiry()) }

// checkInTime is for a datagram that has arrived. It must have had a way out before it expired.
func (w *world) checkInTime(m *message) {
	from, to := m.flow.from.addr.IP, m.flow.peer.addr
	if m.lifetime < 0 || m.lifetime > 0 && from != to && !w.network.hadLink(from, to, period{m.begunAt, m.expiry()}) {
		w.failf("expiry: %v arrived, though it cannot have left in time", m)
	}
}

// checkNoneOverdue looks for datagrams that have expired and still wait to leave. Those
// with an operation or in fragments may have begun to, without having a number.
func (w *world) checkNoneOverdue(s *socket) {
	const slack = 5 * time.Millisecond
	if !w.expiring {
		return
	}
	w.settle()
	for _, d := range s.process.node.State(true).Datagrams {
		unlabelled := d.Size == 0 || d.Size == wire.OperandsLen // it may be a silent or an atomic operation
		if d.Queue != "send" || d.Port != s.addr.Port || d.Seq != 0 || unlabelled || d.Size >= sendq.Piece/2 {
			continue
		}
		m := w.labels[w.labelOf(s.addr, address.Socket{IP: d.Remote.Addr(), Port: d.Remote.Port(), ID: d.PeerID}, d.Size)]
		if m != nil && m.op == nil && m.lifetime != 0 && time.Since(m.expiry()) > slack {
			w.failf("expiry: %v still waits to leave", m)
		}
	}
}
