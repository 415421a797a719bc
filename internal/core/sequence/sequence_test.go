package sequence

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestARingIsAQueue(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var ring Ring[int]
		var model []int
		next := 0
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				for range rapid.IntRange(1, 20).Draw(t, "count") {
					slot := ring.Push()
					if *slot != 0 {
						t.Fatalf("a new element holds %d", *slot)
					}
					next++
					*slot, model = next, append(model, next)
				}
			},
			"pop": func(t *rapid.T) {
				for range rapid.IntRange(0, len(model)).Draw(t, "count") {
					ring.Pop()
					model = model[1:]
				}
			},
			"filter": func(t *rapid.T) {
				divisor := rapid.IntRange(1, 5).Draw(t, "divisor")
				ring.Filter(func(x *int) bool { return *x%divisor != 0 })
				model = slices.DeleteFunc(model, func(x int) bool { return x%divisor == 0 })
			},
			"shrink": func(*rapid.T) { ring.Shrink() },
			"": func(t *rapid.T) {
				var got []int
				for i := range ring.Len() {
					got = append(got, *ring.At(i))
				}
				if !slices.Equal(got, model) {
					t.Fatalf("the ring holds %v, want %v", got, model)
				}
			},
		})
	})
}

func TestBackoffDoublesWithJitterUpToItsCap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		b := Backoff{Min: 100 * time.Millisecond, Max: time.Second}
		for range 2 {
			waits := map[time.Duration]bool{}
			for _, ceiling := range []int{0, 100, 200, 400, 800, 1000, 1000, 1000, 1000} {
				wait, most := b.Next(random), time.Duration(ceiling)*time.Millisecond
				if waits[wait] = true; wait < most/2 || wait > most {
					t.Fatalf("waited %v under a ceiling of %v", wait, most)
				}
			}
			if len(waits) < 8 {
				t.Fatalf("the waits %v have no jitter", waits)
			}
			b.Reset()
		}
	})
}

func TestOnlyWhatMayRepeatIsFiltered(t *testing.T) {
	var r Receiver
	for _, step := range []struct {
		seq              uint64
		mayRepeat, fresh bool
	}{{5, true, true}, {5, true, false}, {4, true, false}, {9, true, true}, {1, false, true}, {2, true, true}} {
		if r.Accept(step.seq, step.mayRepeat) != step.fresh || step.fresh && r.Last() != step.seq {
			t.Errorf("the last number is %d after %+v", r.Last(), step)
		}
	}
}

func TestUnconfirmedVerdictsAreBounded(t *testing.T) {
	var r Receiver
	for seq := uint64(1); seq <= MaxVerdicts; seq++ {
		if r.Saturated() {
			t.Fatalf("saturated before verdict %d", seq)
		}
		r.Accept(seq, true)
		r.Reject(Reason(1 + seq%2))
	}
	if !r.Saturated() {
		t.Error("not saturated")
	}
	if r.Confirm(1); r.Saturated() {
		t.Error("still saturated after a confirmation")
	}
}

// checkVerdicts takes each byte for a step of a receiver. Whenever it could
// acknowledge, what it has told on this link must give each unconfirmed number
// its own verdict, and none to a number that it never saw.
func checkVerdicts(fatalf func(string, ...any), steps []byte) {
	var r Receiver
	var confirmed, acked uint64
	passed, told := map[uint64]Reason{}, map[uint64]Reason{}
	for _, step := range steps {
		switch step % 8 {
		case 0:
			r.Relink()
			clear(told)
		case 1:
			confirmed = acked
			r.Confirm(confirmed)
		case 2:
			for _, v := range r.Tell() {
				for seq := v.First; seq <= v.Last; seq++ {
					told[seq] = v.Reason
				}
			}
			acked = r.Last()
			for seq := confirmed + 1; seq <= acked; seq++ {
				if told[seq] != passed[seq] {
					fatalf("number %d was told verdict %d, want %d", seq, told[seq], passed[seq])
				}
			}
		default:
			r.Accept(r.Last()+1+uint64(step>>3&1), true)
			if reason := Reason(step >> 4 & 3); reason != 0 {
				r.Reject(reason)
				passed[r.Last()] = reason
			}
		}
	}
}

func TestEachLinkIsToldExactlyTheUnconfirmedVerdicts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) { checkVerdicts(t.Fatalf, rapid.SliceOfN(rapid.Byte(), 50, 200).Draw(t, "steps")) })
}

func FuzzVerdicts(f *testing.F) {
	f.Add([]byte{0x13, 0x1b, 2})
	f.Add([]byte{0x13, 0x13, 2, 0x23, 0, 1, 0x23, 3, 2})
	f.Fuzz(func(t *testing.T, steps []byte) { checkVerdicts(t.Fatalf, steps[:min(len(steps), 1000)]) })
}
