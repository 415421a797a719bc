package main

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func readLines(t *testing.T, file string) []string {
	page, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	return strings.Split(string(page), "\n")
}

func readPage(t *testing.T) []string { return readLines(t, "../docs/performance.md") }

func updated(t *testing.T, lines []string, r results) []string {
	file := filepath.Join(t.TempDir(), "page.md")
	if err := os.WriteFile(file, []byte(strings.Join(lines, "\n")), 0o644); err != nil {
		t.Fatal(err)
	}
	if err := r.updatePage(file); err != nil {
		t.Fatal(err)
	}
	return readLines(t, file)
}

// figureRows returns the rows of the tables that have figures.
func figureRows(t *testing.T, lines []string) (rows []string) {
	inFigures := false
	for _, line := range lines {
		isHeading := strings.HasPrefix(line, "| Work |")
		inFigures = isHeading || inFigures && strings.HasPrefix(line, "|")
		if inFigures && !isHeading && !strings.HasPrefix(line, "|-") {
			rows = append(rows, line)
		}
	}
	if len(rows) == 0 {
		t.Fatal("the page has no table of figures")
	}
	return rows
}

// A row whose name no figure has would keep its old values through every update.
func TestEveryRowOfThePageIsUpdated(t *testing.T) {
	update := func(value float64) []string {
		r := results{}
		for i, trial := range allTrials() {
			v := value * float64(1+i)
			r[trial.name()] = []sample{{
				Micros: v, P50: v, P99: v * v, Rate: v, Allocations: v, PeakMemory: v, CoreShare: v, PeerMemory: v, CPU: v, LeastShare: v,
			}}
		}
		return figureRows(t, updated(t, readPage(t), r))
	}
	first, second := update(1), update(2)
	for i, row := range figureRows(t, readPage(t)) {
		if first[i] == second[i] {
			t.Errorf("no figure fills %q", row)
		}
	}
}

func TestThePageSaysWhereAPeerIsAhead(t *testing.T) {
	page := readPage(t)
	if !slices.Contains(page, aheadHeading) || !slices.Equal(page, updated(t, page, results{})) {
		t.Error("the table of the peers that are ahead is out of date; go run . --run none --update ../docs/performance.md")
	}
}

func TestAPeerIsAheadWithLessTimeOrMoreRate(t *testing.T) {
	r := results{
		smallTrip.name():                   {{Micros: 2, P99: 3}},
		smallTrip.with(plainTCP).name():    {{Micros: 1, P99: 4}},
		smallTrip.with(gordsClient).name(): {{Micros: 3}},
		smallStream.name():                 {{Rate: 2e6}},
		smallStream.with(plainTCP).name():  {{Rate: 4e6}},
		smallStream.with(zeroMQ).name():    {{Rate: 1e6}},
	}
	got := updated(t, []string{
		"| 64 B round trip | net.TCPConn |", "| 64 B round trip, p99 | net.TCPConn |", "| 64 B round trip of a client | a node with an address |",
		"| 64 B one way | net.TCPConn |", "| 64 B one way | ZeroMQ |", "", aheadHeading, "|---|---|", "| ZeroMQ | 64 B one way |", "",
	}, r)
	want := []string{aheadHeading, "|---|---|", "| net.TCPConn | 64 B round trip; 64 B one way |", ""}
	if !slices.Equal(got[6:], want) {
		t.Errorf("the page is %q, and should end in %q", got, want)
	}
}

func TestEveryRatioIsThatOfItsColumns(t *testing.T) {
	const rounding = 0.016 // of three figures with three digits each
	for _, row := range figureRows(t, readPage(t)) {
		cells := strings.Split(strings.Trim(row, "| "), " | ")
		if len(cells) != 5 {
			continue
		}
		figure := func(cell int) float64 {
			value, err := strconv.ParseFloat(strings.Fields(cells[cell])[0], 64)
			if err != nil {
				t.Fatalf("%s: %v", row, err)
			}
			return value
		}
		if math.Abs(figure(2)/figure(3)/figure(4)-1) > rounding {
			t.Errorf("the ratio contradicts the columns in %q", row)
		}
	}
}
