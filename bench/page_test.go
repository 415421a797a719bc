package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A row whose name no figure has would keep its old values through every update.
func TestEveryRowOfThePageIsUpdated(t *testing.T) {
	page, err := os.ReadFile("../docs/performance.md")
	if err != nil {
		t.Fatal(err)
	}
	update := func(value float64) []string {
		r, file := results{}, filepath.Join(t.TempDir(), "page.md")
		for i, trial := range allTrials() {
			v := value * float64(1+i)
			r[trial.name()] = []sample{{
				Micros: v, P99: v * v, Rate: v, Allocations: v, PeakMemory: v, CoreShare: v, PeerMemory: v, CPU: v, LeastShare: v,
			}}
		}
		if err := os.WriteFile(file, page, 0o644); err != nil {
			t.Fatal(err)
		}
		if err := r.updatePage(file); err != nil {
			t.Fatal(err)
		}
		updated, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		return strings.Split(string(updated), "\n")
	}
	first, second, rows, inFigures := update(1), update(2), 0, false
	for i, line := range strings.Split(string(page), "\n") {
		isHeading := strings.HasPrefix(line, "| Work |")
		inFigures = isHeading || inFigures && strings.HasPrefix(line, "|")
		if !inFigures || isHeading || strings.HasPrefix(line, "|-") {
			if first[i] != line {
				t.Errorf("%q became %q", line, first[i])
			}
		} else if rows++; first[i] == second[i] {
			t.Errorf("no figure fills %q", line)
		}
	}
	if rows == 0 {
		t.Error("the page has no table of figures")
	}
}
