//go:build linux && !gords_portable

package info

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/gords/gords/internal/report"
)

// column is a heading and a width. As in printf, a negative width aligns left,
// and a longer cell pushes the rest of its row aside.
type column struct {
	heading string
	width   int
}

// Columns with these widths are as wide as their longest cell.
const right, left = 1, -1

// grid is a table of text.
type grid struct {
	columns []column
	rows    [][]string
}

func (g *grid) add(cells ...string) { g.rows = append(g.rows, cells) }

// within leaves out the spare columns, in that order, until the rest fit width. A last
// column of free text counts as freeText wide, so that its cells do not decide. A width
// of 0 has no limit.
func (g *grid) within(width int, spare ...string) *grid {
	const freeText = 15
	for _, heading := range spare {
		_, widths := g.layout()
		needed := len(widths) - 1
		for _, w := range widths {
			needed += cmp.Or(max(w, -w), freeText)
		}
		if width == 0 || needed <= width {
			break
		}
		i := slices.IndexFunc(g.columns, func(c column) bool { return c.heading == heading })
		g.columns = slices.Delete(g.columns, i, i+1)
		for r := range g.rows {
			g.rows[r] = slices.Delete(g.rows[r], i, i+1)
		}
	}
	return g
}

func (g *grid) layout() (headings []string, widths []int) {
	headings, widths = make([]string, len(g.columns)), make([]int, len(g.columns))
	for i, c := range g.columns {
		headings[i], widths[i] = c.heading, c.width
		if c.width == right || c.width == left {
			longest := len(c.heading)
			for _, row := range g.rows {
				longest = max(longest, utf8.RuneCountInString(row[i]))
			}
			widths[i] *= longest
		}
	}
	return headings, widths
}

// lines returns the heading and the rows.
func (g *grid) lines() []string {
	headings, widths := g.layout()
	lines := append(make([]string, 0, 1+len(g.rows)), join(headings, widths))
	for _, row := range g.rows {
		lines = append(lines, join(row, widths))
	}
	return lines
}

func join(cells []string, widths []int) string {
	line := make([]byte, 0, 160)
	pad := func(n int) {
		for range n {
			line = append(line, ' ')
		}
	}
	for i, cell := range cells {
		length := utf8.RuneCountInString(cell)
		pad(min(i, 1))
		pad(widths[i] - length)
		line = append(line, cell...)
		pad(-widths[i] - length)
	}
	return strings.TrimRight(string(line), " ")
}

type integer interface {
	~int | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64
}

func number[N integer](n N) string {
	if n < 0 {
		return strconv.FormatInt(int64(n), 10)
	}
	return strconv.FormatUint(uint64(n), 10)
}

// word keeps an empty cell visible to scripts that split on spaces.
func word(text string) string { return cmp.Or(text, "-") }

func yesNo(b bool) string {
	if b {
		return "yes"
	}
	return "no"
}

// measured is for durations whose zero means that there is none.
func measured(d time.Duration) string {
	if d == 0 {
		return "-"
	}
	return report.Duration(d)
}
