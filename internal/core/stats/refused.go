package stats

import (
	"slices"
	"sync"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/snapshot"
)

const (
	maxRefusedPorts = 32
	// refusalGap without a refusal starts a port's count anew.
	refusalGap = time.Minute
)

// RefusedPorts remembers the last few ports that took no datagram. It is safe for
// concurrent use, and its lock is a leaf.
type RefusedPorts struct {
	mu    sync.Mutex
	ports []snapshot.RefusedPort // oldest first
}

// NoteOwn records that a port of this node has refused a peer's datagram.
func (r *RefusedPorts) NoteOwn(port uint16, from address.Node) {
	r.note(snapshot.RefusedPort{Port: port, Peer: from.IP, PeerID: from.ID, Count: 1})
}

// NoteRemote records that a destination has refused datagrams of this node.
func (r *RefusedPorts) NoteRemote(to address.Socket, count int) {
	r.note(snapshot.RefusedPort{Port: to.Port, Peer: to.IP, PeerID: to.ID, Outgoing: true, Count: uint64(count)})
}

func (r *RefusedPorts) note(latest snapshot.RefusedPort) {
	now := time.Now()
	latest.FirstAt, latest.RefusedAt = now, now
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.IndexFunc(r.ports, func(p snapshot.RefusedPort) bool {
		return p.Port == latest.Port && p.Outgoing == latest.Outgoing && (!p.Outgoing || p.Peer == latest.Peer && p.PeerID == latest.PeerID)
	})
	switch {
	case i >= 0:
		if earlier := r.ports[i]; now.Sub(earlier.RefusedAt) < refusalGap {
			latest.FirstAt, latest.Count = earlier.FirstAt, earlier.Count+latest.Count
		}
		r.ports = slices.Delete(r.ports, i, i+1)
	case len(r.ports) == maxRefusedPorts:
		r.ports = slices.Delete(r.ports, 0, 1)
	}
	r.ports = append(r.ports, latest)
}

// Snapshot returns them, oldest first.
func (r *RefusedPorts) Snapshot() []snapshot.RefusedPort {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.ports)
}
