package path

// pulse is what [Path.Pulse] has seen of a link since that last read.
type pulse struct {
	proofs    uint32
	silent    int // calls
	asked     bool
	confirmed int64 // bytes that the peer's host had acknowledged
}

// Liveness is what [Path.Pulse] finds.
type Liveness uint8

// The findings.
const (
	// Quiet means that there is no news either way, or no link.
	Quiet Liveness = iota
	Heard
	// Unanswered means that the link was asked for a sign of life, and has given none.
	Unanswered
)

// Pulse finds a dead link much sooner than Tick does, and leaves it to the caller what to
// do about it. It is called at short intervals. A link that has read nothing since the
// last call is asked for a sign of life: at once if it has frames in flight, and otherwise
// after idleCalls.
func (p *Path) Pulse(idleCalls int) (found Liveness) {
	p.withLink(func(l *link) { found = l.takePulse(idleCalls) })
	return found
}

func (l *link) takePulse(idleCalls int) Liveness {
	p, b := l.path, &l.pulse
	if b.proofs != p.history.Proofs {
		l.useful = l.useful || b.asked // being asked keeps it from ever being quiet for a tick
		*b = pulse{proofs: p.history.Proofs}
		return Heard
	}
	b.silent++
	if l.state != Up || l.reader.paused || !b.asked && !p.queue.InFlight() && b.silent < idleCalls {
		return Quiet
	}
	before, asked := b.confirmed, b.asked
	if state := l.io.State(); state.Measured {
		b.confirmed = int64(l.shared.Written) - int64(state.Unconfirmed)
	}
	if !asked {
		b.asked, l.shared.Acks.Wanted = true, true
		p.schedule()
	}
	// On a slow network, the question may wait long behind a large frame.
	if !asked || b.confirmed > before {
		return Quiet
	}
	return Unanswered
}
