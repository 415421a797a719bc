package main

import (
	"math"
	"os"
	"strings"
)

// updatePage rewrites the rows of a Markdown file's tables that name a measured figure:
// a ratio in their first two cells, and any other figure in the first. The rest stays.
func (r results) updatePage(file string) error {
	page, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	lines := strings.Split(string(page), "\n")
	for _, t := range r.targets() {
		if math.IsNaN(t.value) {
			continue
		}
		head, figures := tableRow(t.work), threeDigits(t.value)
		if t.against != "" {
			head, figures = tableRow(t.work, t.against), t.ours+" | "+t.theirs+" | "+figures
		}
		for i, line := range lines {
			if strings.HasPrefix(line, head) {
				lines[i] = head + " " + figures + " |"
			}
		}
	}
	return os.WriteFile(file, []byte(strings.Join(lines, "\n")), 0o644)
}

func tableRow(cells ...string) string { return "| " + strings.Join(cells, " | ") + " |" }
