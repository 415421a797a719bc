//go:build linux && !gords_portable

package info

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// The size of the smallest terminal in use.
const screenWidth, screenHeight = 80, 24

// briefFindings returns lines for at most perKind findings of each kind, so
// that a thousand peers with one symptom cannot bury its cause.
func briefFindings(findings []Finding, perKind int) []string {
	total, shown := map[string]int{}, map[string]int{}
	for _, f := range findings {
		total[f.Kind]++
	}
	var lines []string
	for _, f := range findings {
		shown[f.Kind]++
		switch n := shown[f.Kind]; {
		case n <= perKind:
			lines = append(lines, fmt.Sprintf("%-11s %s", f.Kind, f.Text))
		case n == total[f.Kind]:
			lines = append(lines, fmt.Sprintf("%-11s and %d more, which rds-info --why -v lists", f.Kind, n-perKind))
		}
	}
	if lines == nil {
		return []string{"none"}
	}
	return lines
}

// fitFindings returns as much of the findings as takes height rows of a terminal,
// once wrap has broken the lines. It gives up repeats of a kind first, then the
// ends of lines, and last the kinds that are symptoms.
func fitFindings(findings []Finding, perKind, width, height int) []string {
	for ; perKind > 0; perKind-- {
		if lines := briefFindings(findings, perKind); len(wrap(lines, width)) <= height {
			return lines
		}
	}
	firsts := slices.CompactFunc(slices.Clone(findings), func(a, b Finding) bool { return a.Kind == b.Kind })
	var lines []string
	room := height - 1
	for i, line := range briefFindings(firsts, 1) {
		rows := wrap([]string{line}, width)
		// Causes come first, and get what the others can spare.
		share := min(len(rows), max(room-(len(firsts)-1-i), 1))
		room -= share
		if room < 0 {
			break
		}
		lines = append(lines, rows[:share]...)
	}
	return append(lines, fmt.Sprintf("%-11s rds-info --why -v lists all %d in full", "...", len(findings)))
}

// wrap breaks lines at spaces, and keeps a command in one piece so that it can be copied.
// A width of 0 has no limit.
func wrap(long []string, width int) []string {
	const indent = "            "
	var lines []string
	for _, rest := range long {
		for width > 2*len(indent) && len(rest) > width {
			cut := strings.LastIndexByte(rest[:width+1], ' ')
			for _, span := range commandForm.FindAllStringIndex(rest, -1) {
				if len(indent) < span[0] && span[0] < cut && cut < span[1] {
					cut = span[0] - 1
				}
			}
			if cut <= len(indent) {
				break
			}
			lines, rest = append(lines, strings.TrimRight(rest[:cut], " ")), indent+strings.TrimLeft(rest[cut:], " ")
		}
		lines = append(lines, rest)
	}
	return lines
}

// commandForm matches what is in quotes, and a word with its flags, such as "kill -CONT 1111" or "rds-info --why -v".
var commandForm = regexp.MustCompile(`"[^"]*"\S*|\S+( --?[a-zA-Z]\S*( \d+)?)+`)
