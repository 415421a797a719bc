//go:build linux && !gords_portable

package shm

// The cache lines of a ring were last used by the other end's core, and each small record
// would wait for its own. So an end that has gone another step asks for a step that lies ahead.
const (
	prefetchStep = 512
	prefetchLead = 2048
)

func crossesStep(from, to int) bool { return uint(from^to) >= prefetchStep }

// stepAhead returns the one to ask for at an offset, or nil if usable ends before it does.
func stepAhead(usable []byte, offset int) *[prefetchStep]byte {
	start := offset&^(prefetchStep-1) + prefetchLead
	if start+prefetchStep > len(usable) {
		return nil
	}
	return (*[prefetchStep]byte)(usable[start:])
}

// ClaimAhead is for a producer that has filled room from one offset to another.
func ClaimAhead(room []byte, from, to int) {
	if crossesStep(from, to) {
		claimStep(room, to)
	}
}

func claimStep(room []byte, offset int) {
	if lines := stepAhead(room, offset); lines != nil {
		claim(lines)
	}
}

func (c *Consumer) fetchAhead() {
	if lines := stepAhead(c.upTo(c.seen-c.Position), c.offset); lines != nil {
		fetch(lines)
	}
}
