package report

import "testing"

func TestCommandNameCannotFakeTheState(t *testing.T) {
	for stat, want := range map[string]Process{
		"7 (a) T 1 (b) S 1 2": {Comm: "a) T 1 (b"},
		"7 (db) T 1 2":        {Comm: "db", Stopped: true},
		"":                    {},
	} {
		if got := parseStat(stat); got != want {
			t.Errorf("%q: got %+v", stat, got)
		}
	}
}
