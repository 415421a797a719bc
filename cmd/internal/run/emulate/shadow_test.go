package emulate

import (
	"bytes"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// fakeMemory is an address space that starts at 0.
type fakeMemory []byte

func (m fakeMemory) Read(buf []byte, addr uint64) error  { copy(buf, m[addr:]); return nil }
func (m fakeMemory) Write(buf []byte, addr uint64) error { copy(m[addr:], buf); return nil }
func (fakeMemory) Close() error                          { return nil }

// Program and peer take turns to own each byte, and both end up with what its
// last owner stored.
func TestShadowKeepsTheChangesOfBothSides(t *testing.T) {
	const size, first, gap = 3*pageSize + 77, 5000, 9
	random := testnet.Rand(t)
	program, want := make(fakeMemory, size+gap), make([]byte, size)
	h := &shadow{
		memory: program, spans: []span{spanOf(0, first), spanOf(first+gap, size-first)},
		data: make([]byte, size), base: make([]byte, size),
	}
	for round := range 300 {
		taken := make([]bool, size)
		for range random.IntN(8) {
			byPeer, start := random.IntN(2) == 0, random.IntN(size)
			for i := start; i < min(size, start+1<<random.IntN(14)) && !taken[i]; i++ {
				switch want[i], taken[i] = byte(random.IntN(3)), true; {
				case byPeer:
					h.data[i] = want[i]
				case i < first:
					program[i] = want[i]
				default:
					program[i+gap] = want[i]
				}
			}
		}
		if round%2 == 0 {
			h.push()
		}
		h.pull()
		h.push()
		if !bytes.Equal(h.data, want) || !bytes.Equal(program, bytes.Join([][]byte{want[:first], want[first:]}, make([]byte, gap))) {
			t.Fatalf("after round %d a side lacks a change, or has one too many", round)
		}
	}
}
