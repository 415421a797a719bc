package pace

// maxPenalty is four times the most waits that rest after one vain spin.
const maxPenalty = 256

// Backoff makes more and more waits go without polling while polling finds nothing.
type Backoff struct{ rest, penalty int }

// Rest counts a wait, and reports whether it should go without polling.
func (b *Backoff) Rest() bool {
	if b.rest == 0 {
		return false
	}
	b.rest--
	return true
}

// Fail records that polling found nothing.
func (b *Backoff) Fail() {
	b.penalty = min(2*b.penalty+1, maxPenalty)
	b.rest = b.penalty / 4
}

// Forgive takes back one failure.
func (b *Backoff) Forgive() { b.penalty /= 2 }

// ease takes back much less than a failure.
func (b *Backoff) ease() { b.penalty = max(b.penalty-1, 0) }
