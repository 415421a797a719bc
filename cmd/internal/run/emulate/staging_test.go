package emulate

import (
	"bytes"
	"testing"
)

func TestOnlyWhatThePeerWroteIsCopiedBack(t *testing.T) {
	const size = 1000
	for _, c := range []struct{ from, to int }{{0, 1}, {0, size}, {size - 1, size}, {63, 65}, {100, 900}} {
		r := stagedRegion{copy: make([]byte, size), lent: make([]byte, size)}
		if part, _ := r.written(); len(part) != 0 {
			t.Fatalf("%d bytes of an untouched region count as written", len(part))
		}
		r.copy[c.from], r.copy[c.to-1] = 1, 1 // those between are written as they were
		if part, offset := r.written(); offset != c.from || !bytes.Equal(part, r.copy[c.from:c.to]) {
			t.Errorf("a write from %d to %d counts as %d bytes at %d", c.from, c.to, len(part), offset)
		}
	}
}
