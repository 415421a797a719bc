package sim

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
)

// poison fills memory that the engine has given back. A late write shows as a
// hole in it, and a late read as poison in another buffer.
const poison = 0xdd

var allPoison = bytes.Repeat([]byte{poison}, 2*wire.MaxPayload)

// loaned is memory that a program has lent to the engine.
type loaned struct {
	buf     []byte
	initial []byte
	final   []byte // what it held when it came back, if it has
}

func lend(initial []byte) loaned { return loaned{buf: bytes.Clone(initial), initial: initial} }

func (l *loaned) retire() {
	if l.final == nil {
		l.final = bytes.Clone(l.buf)
		copy(l.buf, allPoison)
	}
}

func (l *loaned) content() []byte {
	if l.final != nil {
		return l.final
	}
	return l.buf
}

func (l *loaned) touchedLate() bool {
	return l.final != nil && !isPoison(l.buf)
}

func isPoison(buf []byte) bool { return bytes.Equal(buf, allPoison[:len(buf)]) }

// region is registered memory. Each operation has bytes of it to itself.
type region struct {
	loaned
	id      int
	owner   *socket
	cookie  mr.Cookie
	access  mr.Access
	useOnce bool
	used    int // bytes given to operations
	// spenders is how many datagrams name it, and deadAt when its owner knew it gone.
	spenders int
	freeing  bool
	deadAt   stamp
}

type operation struct {
	endpoint.Transfer
	region  *region
	local   loaned
	illegal bool // it is out of range, or lacks the right
	// reclaimed is its part of the region, once the owner may know that it is over.
	reclaimed loaned
	atomic    *atomicOperation // if it is one, and then Transfer is unused
}

func (op *operation) String() string {
	if op.atomic != nil {
		a := op.atomic
		return fmt.Sprintf("an atomic %#x in region %d (swap %v, if %#x, illegal %v)", a.Operand, op.region.id, a.Swap, a.Compare, op.illegal)
	}
	kind := map[mr.Access]string{mr.RemoteRead: "read", mr.RemoteWrite: "write"}[op.Op]
	return fmt.Sprintf("a %s of %d B at %d in region %d (use-once %v, silent %v, no fence %v, illegal %v)",
		kind, len(op.local.buf), op.Offset, op.region.id, op.region.useOnce, op.Silent, op.NoFence, op.illegal)
}

func (op *operation) mayBeRefused(by *process) bool {
	r := op.region
	others := r.spenders
	if !op.Silent {
		others--
	}
	// The key may be one that no device holds.
	deviceOnly := by.host.hasDevice && (!by.emulates || !r.owner.process.emulates)
	return op.illegal || deviceOnly || r.freeing || r.owner.closing || r.useOnce && others > 0
}

// remote returns the operation's part of memory that is laid out like its region.
func (op *operation) remote(memory []byte) []byte { return memory[op.Offset:][:len(op.local.buf)] }

// reclaim has the owner reuse the bytes of an operation that is over, so that a repeat shows.
func (op *operation) reclaim() {
	if g := op.region; g.final == nil && op.reclaimed.final == nil {
		op.reclaimed.buf = op.remote(g.buf)
		op.reclaimed.retire()
	}
}

// outcome returns what the operation left in its part of the region.
func (op *operation) outcome() []byte {
	if op.reclaimed.final != nil {
		return op.reclaimed.final
	}
	return op.remote(op.region.content())
}

func (w *world) register(r *rand.Rand, s *socket) *region {
	size := oneOf(r, 256, 4<<10, 20<<10, 20<<10, 128<<10)
	if w.floods > 0 && r.IntN(8) == 0 { // operations on this one go in pieces
		w.floods, size = w.floods-1, wire.MaxPayload+r.IntN(wire.MaxPayload/2)
	}
	both := mr.RemoteRead | mr.RemoteWrite
	g := w.lendRegion(s, someNoise(r, size), oneOf(r, both, both, both, mr.RemoteRead, mr.RemoteWrite), r.IntN(2) == 0)
	w.targets = append(w.targets, g)
	return g
}

func (w *world) lendRegion(s *socket, content []byte, access mr.Access, useOnce bool) *region {
	g := &region{loaned: lend(content), id: len(w.regions), owner: s, access: access, useOnce: useOnce}
	var err error
	g.cookie, err = s.port.Register(g.buf, g.access, g.useOnce)
	w.expect(err)
	w.logf("%v registers region %d of %d B, use-once %v", s.addr, g.id, len(g.buf), g.useOnce)
	s.regions, w.regions = append(s.regions, g), append(w.regions, g)
	return g
}

func (w *world) free(g *region) {
	s := g.owner
	g.freeing = true
	w.start(s, func() {
		var err error
		w.unlocked(func() { err = s.port.Unregister(g.cookie) })
		w.logf("%v has freed region %d: %v", s.addr, g.id, err == nil) // an error names the key, which is random
		w.expect(err, append(patience(0).excuses(s), syscall.EINVAL)...)
		if err == nil {
			w.retire(g)
		}
	})
}

func (w *world) retire(g *region) {
	if g.retire(); g.deadAt == 0 {
		g.deadAt = w.now()
	}
}

// retire takes back the memory that went with m.
func (m *message) retire() {
	if m.op != nil {
		m.op.local.retire()
	}
	copy(m.borrowed, allPoison)
}

// released takes back all the memory of a socket that is gone.
func (w *world) released(s *socket) {
	for _, g := range s.regions {
		w.retire(g)
	}
	for _, f := range s.flows {
		for _, m := range f.messages {
			m.retire()
		}
	}
}

func newOperation(r *rand.Rand, g *region) *operation {
	// A length of 8,192 needs padding on the wire.
	size := oneOf(r, 1+spread(r, len(g.buf)), 1+r.IntN(len(g.buf)/2), 1+r.IntN(len(g.buf)/2), min(8192, len(g.buf)), len(g.buf))
	if left := len(g.buf) - g.used; left > 0 && r.IntN(8) > 0 {
		size = min(size, left)
	}
	op := &operation{region: g, local: lend(someNoise(r, size))}
	split := r.IntN(size)
	op.Transfer = endpoint.Transfer{
		Op: oneOf(r, mr.RemoteRead, mr.RemoteWrite), Cookie: g.cookie, Offset: uint64(g.used),
		Local: [][]byte{op.local.buf[:split], op.local.buf[split:]}, NoFence: r.IntN(3) == 0, Silent: r.IntN(4) == 0,
	}
	if op.illegal = g.used+size > len(g.buf) || g.access&op.Op == 0; !op.illegal {
		g.used += size
	}
	if !op.Silent {
		g.spenders++
	}
	return op
}

// operationArrived is for when the datagram of an operation has reached the owner.
func (w *world) operationArrived(m *message) {
	op, g := m.op, m.op.region
	switch {
	case op.illegal || g.deadAt != 0 && g.deadAt < m.begun:
		w.failf("memory: %v arrived, though the key did not allow that", m)
	case op.Op == mr.RemoteWrite && !bytes.Equal(op.outcome(), op.local.initial):
		w.failf("memory: %v arrived before its data", m)
	default:
		op.reclaim()
	}
	if g.useOnce && !g.owner.closing {
		w.retire(g)
	}
}

// mixes reports whether got is the start of source, followed by the rest of initial.
func mixes(got, source, initial []byte) bool {
	if bytes.Equal(got, source) {
		return true
	}
	same := 0
	for got[same] == source[same] {
		same++
	}
	return bytes.Equal(got[same:], initial[same:])
}

// checkMemory is for when all nodes have stopped.
func (w *world) checkMemory() {
	for _, m := range w.messages {
		if m.op != nil {
			w.checkOperation(m)
		}
	}
	for _, word := range w.words {
		w.checkWord(word)
	}
	for _, g := range w.regions {
		if g.touchedLate() {
			w.failf("memory: region %d was written after it was freed or spent", g.id)
		}
		if !bytes.Equal(g.content()[g.used:], g.initial[g.used:]) {
			w.failf("memory: region %d was written where no operation was allowed", g.id)
		}
	}
}

func (w *world) checkOperation(m *message) {
	op, g := m.op, m.op.region
	done := m.notified && m.status == endpoint.Delivered
	if op.local.touchedLate() {
		w.failf("memory: the buffer of %v was written after its completion", m)
	}
	if op.illegal || g.deadAt != 0 && g.deadAt < m.begun {
		if done || !bytes.Equal(op.local.content(), op.local.initial) {
			w.failf("memory: %v was carried out, though the key did not allow that", m)
		}
		return
	}
	source, target := op.local, loaned{buf: op.outcome(), initial: op.remote(g.initial)}
	if op.Op == mr.RemoteRead {
		source, target = target, source
	}
	switch {
	case op.reclaimed.final != nil && (!isPoison(op.remote(g.content())) || !isPoison(op.remote(g.buf))):
		w.failf("once: %v was carried out again after it was over", m)
	case !bytes.Equal(source.content(), source.initial):
		w.failf("memory: %v changed its source", m)
	case !mixes(target.content(), source.initial, target.initial):
		w.failf("memory: %v moved wrong bytes, as it would from a source that was given back", m)
	case done && !bytes.Equal(target.content(), source.initial):
		w.failf("memory: %v completed without its data", m)
	}
}
