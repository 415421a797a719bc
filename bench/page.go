package main

import (
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
)

// aheadHeading begins the table that sums up the rows in which a peer has the better figure.
const aheadHeading = "| Peer | Is ahead in |"

// updatePage rewrites the rows of a Markdown file's tables that name a measured figure:
// a ratio in their first two cells, and any other figure in the first. It then rewrites
// the table under aheadHeading. The rest stays.
func (r results) updatePage(file string) error {
	page, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	lines, targets := strings.Split(string(page), "\n"), r.targets()
	for _, t := range targets {
		if i := slices.IndexFunc(lines, t.isRow); i >= 0 && !math.IsNaN(t.value) {
			lines[i] = t.row()
		}
	}
	if i := slices.Index(lines, aheadHeading); i >= 0 {
		rows := slices.IndexFunc(lines[i:], func(line string) bool { return !strings.HasPrefix(line, "|") })
		lines = slices.Replace(lines, i+1, i+rows, append([]string{"|---|---|"}, aheadRows(lines, targets)...)...)
	}
	return os.WriteFile(file, []byte(strings.Join(lines, "\n")), 0o644)
}

func (t target) isRow(line string) bool {
	if t.against == "" {
		return strings.HasPrefix(line, tableRow(t.work))
	}
	return strings.HasPrefix(line, tableRow(t.work, t.against))
}

func (t target) row() string {
	if t.against == "" {
		return tableRow(t.work, threeDigits(t.value))
	}
	return tableRow(t.work, t.against, t.ours, t.theirs, threeDigits(t.value))
}

// aheadRows goes by the ratios on the page, since a run need not have measured them all.
func aheadRows(lines []string, targets []target) (rows []string) {
	var peers []string
	works := map[string][]string{}
	for _, line := range lines {
		i := slices.IndexFunc(targets, func(t target) bool { return t.rival && t.isRow(line) })
		if i < 0 {
			continue
		}
		t, words := targets[i], strings.Fields(line)
		ratio, err := strconv.ParseFloat(words[len(words)-2], 64)
		if err != nil || t.atMost && ratio <= 1 || !t.atMost && ratio >= 1 {
			continue
		}
		if works[t.against] == nil {
			peers = append(peers, t.against)
		}
		works[t.against] = append(works[t.against], t.work)
	}
	for _, p := range peers {
		rows = append(rows, tableRow(p, strings.Join(works[p], "; ")))
	}
	return rows
}

func tableRow(cells ...string) string { return "| " + strings.Join(cells, " | ") + " |" }
