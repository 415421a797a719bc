package peer

import (
	"errors"
	"time"

	"github.com/gords/gords/internal/core/path"
)

// A node that was killed is found out by a dial that its host refuses, but a client is
// never dialled. One that lives makes a new link at once when its link is closed. So one
// that does not is reported as gone, though it is kept for a while in case it returns.
const (
	relinkTime = 500 * time.Millisecond
	// relinkRoundTrips covers the handshakes of TCP, TLS and the token.
	relinkRoundTrips = 8
)

// reviewHangUp is for a client that has no link.
func (p *Peer) reviewHangUp() {
	why := p.lossReason
	if p.absence.Down || !errors.Is(why, path.ErrPeerClosed) && !isAbort(why) {
		return
	}
	var due time.Duration
	for m := range p.members() {
		due = max(due, m.endedAt+relinkTime+relinkRoundTrips*m.status.RoundTrip)
	}
	if left := due - p.env.Now(); left <= 0 {
		p.setAbsence(path.Absence{Down: true, Gone: true})
	} else if due != p.relinkDue {
		p.relinkDue = due
		p.table.scheduler.After(left, p.changed)
	}
}
