package sequence

import (
	"math/rand/v2"
	"time"
)

// Backoff spaces the attempts to open a link. The first is immediate, and each
// later one waits between half and all of a ceiling that doubles from Min to Max.
type Backoff struct {
	Min, Max time.Duration
	ceiling  time.Duration
}

// Next returns the wait before the next attempt.
func (b *Backoff) Next(random *rand.Rand) time.Duration {
	ceiling := b.ceiling
	b.ceiling = min(max(2*ceiling, b.Min), b.Max)
	if ceiling == 0 {
		return 0
	}
	return ceiling - time.Duration(random.Int64N(int64(ceiling/2)+1))
}

// Reset makes the next attempt immediate.
func (b *Backoff) Reset() { b.ceiling = 0 }
