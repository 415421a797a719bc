package engine

import (
	"testing"
	"time"
)

// grants marks with s each of n waits, gap apart, that spins.
func grants(b *spinBudget, n int, gap time.Duration) string {
	marks := make([]byte, n)
	for i := range marks {
		marks[i] = pick[byte](b.grant(time.Duration(i)*gap), 's', '-')
	}
	return string(marks)
}

func TestWaitsSpinOnlyWhereOthersCanStillRun(t *testing.T) {
	for name, c := range map[string]struct {
		spin, wantLimit time.Duration
		cpus, procs     int
		want            string
	}{
		"several Ps": {time.Second, time.Second, 2, 2, "ssssssss"},
		"a sole P":   {time.Second, soleTurn, 2, 1, "sss-sss-"},
		"one CPU":    {time.Second, 0, 1, 2, "--------"},
		"turned off": {-1, 0, 2, 2, "--------"},
	} {
		b := newSpinBudget(c.spin, c.cpus, c.procs)
		if got := grants(&b, len(c.want), soleTurn/2); got != c.want || b.limit != c.wantLimit {
			t.Errorf("%s: spins are %s and take up to %v, want %s and %v", name, got, b.limit, c.want, c.wantLimit)
		}
	}
}

func TestSpinsThatFindNothingBecomeRareUntilOnePays(t *testing.T) {
	b := newSpinBudget(time.Second, 2, 2)
	restAfterFailure := func() (waits int) {
		for b.failed(); !b.grant(0); {
			waits++
		}
		return waits
	}
	for i, want := range []int{0, 0, 1, 3, 7, 15, 31, 63, 64, 64} {
		if got := restAfterFailure(); got != want {
			t.Fatalf("after failure %d, %d waits did not spin, want %d", i+1, got, want)
		}
	}
	for range 9 {
		b.paid()
	}
	if got := restAfterFailure(); got != 0 {
		t.Errorf("after spins that paid, one failure stopped %d spins, want none", got)
	}
}
