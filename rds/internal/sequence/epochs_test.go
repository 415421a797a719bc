package sequence

import (
	"math"
	"testing"
)

func TestEpochsWaitOnlyForEarlierOnesAndKeepNoneThatFinished(t *testing.T) {
	e := Epochs{present: math.MaxUint32 - 5} // the numbers wrap on the way
	stuck := e.Present()
	e.Add(stuck, 1)
	first := e.Cut()
	for range 100 {
		epoch := e.Present()
		e.Add(epoch, 2)
		cut := e.Cut()
		e.Add(epoch, -2)
		if e.FinishedBefore(cut) || len(e.past) != 1 {
			t.Fatalf("behind a stuck epoch: finished is %v, and %d are kept", e.FinishedBefore(cut), len(e.past))
		}
	}
	e.Add(e.Present(), 1)
	last := e.Cut()
	e.Add(stuck, -1)
	if !e.FinishedBefore(first) || e.FinishedBefore(last) {
		t.Errorf("finished before the first cut: %v, before the last: %v", e.FinishedBefore(first), e.FinishedBefore(last))
	}
}
