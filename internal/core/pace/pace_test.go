package pace

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

var noQuota = math.Inf(1)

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

// grants marks with s each of n waits, gap apart, that spins.
func grants(b *Pace, n int, gap time.Duration) string {
	marks := make([]byte, n)
	for i := range marks {
		if marks[i] = '-'; b.Grant(time.Duration(i) * gap) {
			marks[i] = 's'
		}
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
		b := ForLinks(c.spin, c.cpus, c.procs, noQuota)
		if got := grants(&b, len(c.want), soleTurn/2); got != c.want || b.Limit != c.wantLimit {
			t.Errorf("%s: spins are %s and take up to %v, want %s and %v", name, got, b.Limit, c.want, c.wantLimit)
		}
	}
}

func TestSpinsThatFindNothingBecomeRareUntilOnePays(t *testing.T) {
	b := ForLinks(time.Second, 2, 2, noQuota)
	restAfterFailure := func() (waits int) {
		for b.Failed(); !b.Grant(0); {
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
		b.Found(time.Millisecond)
	}
	if got := restAfterFailure(); got != 0 {
		t.Errorf("after spins that paid, one failure stopped %d spins, want none", got)
	}
}

func TestSpinsThatEndNearTheLimitBecomeRare(t *testing.T) {
	b, spins := ForLinks(DefaultSpin, 2, 2, noQuota), 0
	for range 1000 {
		if b.Grant(0) {
			spins++
			b.Found(DefaultSpin * 9 / 10)
		}
	}
	if spins > 30 {
		t.Errorf("%d of 1000 waits spun", spins)
	}
}

// spinsAtRandom returns the share of waits that spin, if requests come at the given rate.
func spinsAtRandom(p Pace, perSecond float64) float64 {
	const waits = 10_000
	random, spins := rand.New(rand.NewPCG(1, 2)), 0.0
	for range waits {
		gap := time.Duration(random.ExpFloat64() * float64(time.Second) / perSecond)
		if p.Grant(0) {
			spins++
			p.Found(gap)
		}
		p.Waited(gap)
	}
	return spins / waits
}

func TestWaitsSpinWhereRequestsAreOftenCloseAndTheQuotaAllows(t *testing.T) {
	for _, c := range []struct{ perSecond, quota, least, most float64 }{
		{2_000, noQuota, 0, 0.05},
		{20_000, noQuota, 0.95, 1},
		{20_000, 1, 0, 0.1},
		{200_000, 1, 0.95, 1},
	} {
		share := spinsAtRandom(ForLinks(DefaultSpin, 2, 2, c.quota), c.perSecond)
		if share < c.least || share > c.most {
			t.Errorf("%+v: a share of %.2f spun", c, share)
		}
	}
}
