//go:build linux && !gords_portable

package info

import (
	"fmt"
	"slices"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/internal/report"
)

// briefFindings returns lines for at most perKind findings of each kind, so
// that a thousand peers with one symptom cannot bury its cause.
func briefFindings(findings []report.Finding, perKind int) []string {
	total, shown := map[string]int{}, map[string]int{}
	for _, f := range findings {
		total[f.Kind]++
	}
	var lines []string
	for _, f := range findings {
		shown[f.Kind]++
		switch n := shown[f.Kind]; {
		case n <= perKind:
			lines = append(lines, fmt.Sprintf("%-11s %s", f.Kind, cli.OwnNames(f.Text)))
		case n == total[f.Kind]:
			lines = append(lines, fmt.Sprintf(cli.OwnNames("%-11s and %d more, which rds-info --why -v lists"), f.Kind, n-perKind))
		}
	}
	if lines == nil {
		return []string{"none"}
	}
	return lines
}

// fitFindings returns as much of the findings as takes height rows of a terminal,
// once cli.Wrap has broken the lines. It gives up repeats of a kind first, then the
// ends of lines, and last the kinds that are symptoms.
func fitFindings(findings []report.Finding, perKind, width, height int) []string {
	for ; perKind > 0; perKind-- {
		if lines := briefFindings(findings, perKind); len(cli.Wrap(lines, width)) <= height {
			return lines
		}
	}
	firsts := slices.CompactFunc(slices.Clone(findings), func(a, b report.Finding) bool { return a.Kind == b.Kind })
	var lines []string
	room := height - 1
	for i, line := range briefFindings(firsts, 1) {
		rows := cli.Wrap([]string{line}, width)
		// Causes come first, and get what the others can spare.
		share := min(len(rows), max(room-(len(firsts)-1-i), 1))
		room -= share
		if room < 0 {
			break
		}
		lines = append(lines, rows[:share]...)
	}
	return append(lines, fmt.Sprintf(cli.OwnNames("%-11s rds-info --why -v lists all %d in full"), "...", len(findings)))
}
