package path

import (
	"slices"
	"time"

	"github.com/gords/gords/internal/core/inbox"
)

// A datagram that spends a device's key is not read until the device has invalidated
// that. Its acknowledgement waits too, so that a sender who has seen an operation
// complete finds the key dead. But acknowledgements are cumulative, and the peer's
// other sockets need theirs: a device that takes longer than maxWithheld is not
// waited for until it has caught up.

const maxWithheld = 100 * time.Millisecond

// invalidations lists the datagrams whose keys a device is invalidating, oldest first.
type invalidations struct {
	pending    []spending
	deviceLags bool
}

type spending struct {
	seq   uint64
	until time.Duration
}

// withhold returns the gate of a datagram, which opens when invalidate has returned.
func (p *Path) withhold(in *inbox.Inbox, seq uint64, invalidate func()) *inbox.Gate {
	gate, now := new(inbox.Gate), p.env.Now()
	p.invalidations.pending = append(p.invalidations.pending, spending{seq, now + maxWithheld})
	p.watchInvalidations(now)
	p.env.Go(func() {
		invalidate()
		in.Open(gate)
		p.lock()
		i := slices.IndexFunc(p.invalidations.pending, func(s spending) bool { return s.seq == seq })
		p.invalidations.pending = slices.Delete(p.invalidations.pending, i, i+1)
		p.invalidations.deviceLags = p.invalidations.deviceLags && len(p.invalidations.pending) > 0
		p.releaseAck()
		p.mu.Unlock()
		p.Write()
	})
	return gate
}

// watchInvalidations has Write called when the oldest is overdue, and then stops withholding.
func (p *Path) watchInvalidations(now time.Duration) {
	switch {
	case !p.withholds():
	case now < p.invalidations.pending[0].until:
		p.scheduleAt(p.invalidations.pending[0].until, now)
	default:
		p.invalidations.deviceLags = true
		p.releaseAck()
	}
}

func (p *Path) releaseAck() {
	if p.link != nil {
		p.link.shared.Acks.Due = true
	}
}

func (p *Path) withholds() bool {
	return len(p.invalidations.pending) > 0 && !p.invalidations.deviceLags
}

func (l *link) Acknowledgeable(seq uint64) uint64 {
	if p := l.path; p.withholds() {
		return min(seq, p.invalidations.pending[0].seq-1)
	}
	return seq
}
