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

type spending struct {
	seq   uint64
	until time.Duration
}

// withhold returns the gate of a datagram, which opens when invalidate has returned.
func (p *Path) withhold(in *inbox.Inbox, seq uint64, invalidate func()) *inbox.Gate {
	gate, now := new(inbox.Gate), p.env.Now()
	p.spending = append(p.spending, spending{seq, now + maxWithheld})
	p.watchInvalidations(now)
	p.env.Go(func() {
		invalidate()
		in.Open(gate)
		p.lock()
		i := slices.IndexFunc(p.spending, func(s spending) bool { return s.seq == seq })
		p.spending = slices.Delete(p.spending, i, i+1)
		p.deviceLags = p.deviceLags && len(p.spending) > 0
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
	case now < p.spending[0].until:
		p.scheduleAt(p.spending[0].until, now)
	default:
		p.deviceLags = true
		p.releaseAck()
	}
}

func (p *Path) releaseAck() {
	if p.link != nil {
		p.link.ackNow = true
	}
}

func (p *Path) withholds() bool { return len(p.spending) > 0 && !p.deviceLags }

// acknowledgeable returns how much of what has been received up to seq is.
func (p *Path) acknowledgeable(seq uint64) uint64 {
	if p.withholds() {
		return min(seq, p.spending[0].seq-1)
	}
	return seq
}
