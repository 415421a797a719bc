//go:build linux && !gords_portable

package main

import (
	"fmt"
	"io"
	"regexp"
	"strings"
	"sync"
)

var verdictLine = regexp.MustCompile(`^\s*--- (PASS|FAIL|SKIP): (\S+) (\(.*\))$`)

// tally counts and prints the results of all kernels. A test with subtests
// counts as those subtests, and a skip as a failure.
type tally struct {
	out     io.Writer
	verbose bool

	mu       sync.Mutex // also guards each stepReport
	passed   int
	failures []string
}

// stepReport follows the output of one test binary run with -test.v.
type stepReport struct {
	tally    *tally
	label    string
	output   []string // since the last verdicts
	verdicts []verdict
	counted  int
	failed   bool
	// interleaved is set once tests run in parallel, when output may belong to any of them.
	interleaved bool
}

type verdict struct {
	test, took string
	passed     bool
}

func (t *tally) begin(label string) *stepReport { return &stepReport{tally: t, label: label} }

func (t *tally) print(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	fmt.Fprintf(t.out, format+"\n", args...)
}

// summarize prints the closing lines and returns the exit status.
func (t *tally) summarize() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, name := range t.failures {
		fmt.Fprintln(t.out, "failed:", name)
	}
	fmt.Fprintf(t.out, "%d passed, %d failed\n", t.passed, len(t.failures))
	if len(t.failures) > 0 || t.passed == 0 {
		return 1
	}
	return 0
}

func (r *stepReport) line(text string) {
	r.tally.mu.Lock()
	defer r.tally.mu.Unlock()
	// Verdicts come as a block, parents first, which the next test ends.
	if strings.HasPrefix(text, "=== ") || text == "PASS" || text == "FAIL" {
		r.count()
	}
	r.interleaved = r.interleaved || strings.HasPrefix(text, "=== PAUSE")
	if r.tally.verbose {
		fmt.Fprintf(r.tally.out, "%s| %s\n", r.label, text)
	} else {
		r.output = append(r.output, text)
	}
	if match := verdictLine.FindStringSubmatch(text); match != nil {
		r.verdicts = append(r.verdicts, verdict{match[2], match[3], match[1] == "PASS"})
	}
}

// count settles the verdicts that have gathered, and shows the output that led
// to them if one is bad.
func (r *stepReport) count() {
	if len(r.verdicts) == 0 {
		return
	}
	bad := false
	for i, v := range r.verdicts {
		if v.coveredBy(r.verdicts[i+1:]) {
			continue
		}
		r.counted++
		if v.passed {
			r.tally.passed++
			fmt.Fprintf(r.tally.out, "ok    %s %s %s\n", r.label, v.test, v.took)
		} else {
			bad = true
			r.fail(v.test + " " + v.took)
		}
	}
	if bad {
		r.showOutput()
	} else if !r.interleaved {
		r.output = nil
	}
	r.verdicts = nil
}

// coveredBy reports whether subtests tell all there is to tell of v.
func (v verdict) coveredBy(later []verdict) bool {
	for _, sub := range later {
		if strings.HasPrefix(sub.test, v.test+"/") && (v.passed || !sub.passed) {
			return true
		}
	}
	return false
}

func (r *stepReport) fail(what string) {
	r.failed = true
	r.tally.failures = append(r.tally.failures, r.label+" "+what)
	fmt.Fprintf(r.tally.out, "FAIL  %s %s\n", r.label, what)
}

func (r *stepReport) showOutput() {
	for _, text := range r.output {
		fmt.Fprintf(r.tally.out, "%s| %s\n", r.label, text)
	}
	r.output = nil
}

func (r *stepReport) empty() bool {
	r.tally.mu.Lock()
	defer r.tally.mu.Unlock()
	return r.counted == 0 && len(r.verdicts) == 0
}

// end closes the step. An error that no failed test explains, such as a crash
// or a lost guest, is a failure of its own.
func (r *stepReport) end(err error, consoles string) {
	r.tally.mu.Lock()
	defer r.tally.mu.Unlock()
	r.count()
	if err != nil {
		if !r.failed {
			r.fail("as a whole")
		}
		r.showOutput()
		fmt.Fprintf(r.tally.out, "%s: %v\n%s", r.label, err, consoles)
	}
}
