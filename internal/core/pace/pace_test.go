package pace

import (
	"testing"
	"time"
)

func TestRetreatGrowsUnderLoadAndIsForgotten(t *testing.T) {
	const lost = 3 * time.Millisecond
	var r retreat
	now := time.Hour
	for _, shyness := range []int{1, 5, 21, maxShyness, maxShyness} {
		r.begin(now, lost)
		if now += time.Duration(shyness) * lost; !r.active(now-1) || r.active(now) {
			t.Fatalf("the retreat did not last %d times the loss", shyness)
		}
	}
	now += time.Second
	if r.begin(now, lost); r.active(now + lost) {
		t.Error("a lone loss was punished like the earlier ones")
	}
	if r.begin(now, time.Minute); r.active(now + maxRetreat) {
		t.Error("a long stop kept polling off beyond the limit")
	}
}

func TestNegativeSpinNeverPollsAndBusyAlwaysDoes(t *testing.T) {
	never, always := New(-1, false), New(-1, true)
	if never.Begin() || !always.Begin() || !always.Yield() {
		t.Error("wrong decision")
	}
}
