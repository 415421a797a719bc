package sim

import (
	"encoding/binary"
	"math/rand/v2"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/mr"
)

const (
	wordSize = 8
	// Each operation on a word adds 1 to a field of its own, so that the word says
	// which have been applied, and how often.
	fieldBits  = 2
	maxAtomics = 8 * wordSize / fieldBits
)

// word is a region for atomic operations.
type word struct {
	*region
	operations []*message
}

type atomicOperation struct {
	endpoint.Atomic
	unit uint64 // the 1 of its field
	old  uint64
}

// times returns how often the operation has been applied to a value of its word.
func (a *atomicOperation) times(value uint64) uint64 { return value / a.unit % (1 << fieldBits) }

func (w *world) lendWord(s *socket) {
	g := w.lendRegion(s, make([]byte, wordSize), mr.RemoteAtomic, false)
	g.used = wordSize
	w.words = append(w.words, &word{region: g})
}

// newAtomic returns a message that is in no list but its word's.
func (w *world) newAtomic(r *rand.Rand, s *socket, target *word) *message {
	a := &atomicOperation{unit: 1 << (fieldBits * len(target.operations))}
	a.Atomic = endpoint.Atomic{To: w.nameOf(s, target.owner.addr), Cookie: target.cookie, Operand: a.unit}
	if a.Swap = r.IntN(3) == 0; a.Swap { // it succeeds if it comes after exactly those that are known to have
		for _, m := range target.operations {
			if m.applied() {
				a.Compare += m.op.atomic.unit
			}
		}
		a.Operand += a.Compare
	}
	op := &operation{region: target.region, atomic: a, illegal: r.IntN(16) == 0}
	if op.illegal {
		a.Offset = wordSize
	}
	m := &message{id: len(target.operations), flow: w.flowTo(s, a.To), op: op}
	target.operations = append(target.operations, m)
	return m
}

// applied reports whether the sender of an atomic operation was told that it changed the word.
func (m *message) applied() bool {
	a := m.op.atomic
	return m.notified && m.status == endpoint.Delivered && (!a.Swap || a.old == a.Compare)
}

func (w *world) applyAtomic(m *message, wait patience) {
	s, a := m.flow.from, m.op.atomic
	w.start(s, func() {
		ctx, cancel, _ := wait.apply()
		defer cancel()
		m.begun = w.now()
		var old uint64
		var status endpoint.Status
		var err error
		w.unlocked(func() { old, status, err = s.port.Atomic(ctx, a.Atomic) })
		w.logf("%v has found %#x: %s, %v", m, old, statusNames[status], err)
		if err != nil {
			w.expect(err, append(wait.excuses(s), w.excuses(m)...)...)
			s.process.tally.abandoned++
			return
		}
		a.old = old
		w.ended(m, status)
	})
}

// checkWord is for when all nodes have stopped.
func (w *world) checkWord(target *word) {
	final := binary.NativeEndian.Uint64(target.content())
	for _, m := range target.operations {
		a, g := m.op.atomic, target.region
		answered := m.notified && m.status == endpoint.Delivered
		switch times := a.times(final); {
		case times > 1 || a.times(a.old) > 0:
			w.failf("once: %v was applied again", m)
		case (m.op.illegal || g.deadAt != 0 && g.deadAt < m.begun) && (answered || times > 0):
			w.failf("memory: %v was carried out, though the key did not allow that", m)
		case (answered || isFinal(m.status)) && m.applied() != (times == 1) || a.old&^final != 0:
			w.failf("atomic: %v found %#x and ended as %q, but the word ends as %#x", m, a.old, statusNames[m.status], final)
		}
		for _, other := range target.operations {
			if b := other.op.atomic; other != m && m.applied() && other.applied() && a.times(b.old) == b.times(a.old) {
				w.failf("atomic: neither of %v and %v came first", m, other)
			}
		}
	}
}
