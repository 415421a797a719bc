//go:build linux && !gords_portable

package main

import (
	"errors"
	"strings"
	"testing"
)

func TestTallyHidesNoFailure(t *testing.T) {
	exit := errors.New("exit status 1")
	for name, c := range map[string]struct {
		output  string
		err     error
		summary string
		status  int
	}{
		"subtests stand for their parent": {"--- PASS: A (1s)\n    --- PASS: A/x (1s)\n    --- PASS: A/y (0s)\nPASS", nil, "2 passed, 0 failed", 0},
		"failed subtest":                  {"--- FAIL: A (1s)\n    --- PASS: A/x (1s)\n    --- FAIL: A/y (0s)\nFAIL", exit, "1 passed, 1 failed", 1},
		"failed parent":                   {"--- FAIL: A (1s)\n    --- PASS: A/x (1s)\nFAIL", exit, "1 passed, 1 failed", 1},
		"skip":                            {"--- SKIP: A (0s)\n=== RUN   B\n--- PASS: B (0s)\nPASS", nil, "1 passed, 1 failed", 1},
		"crash":                           {"--- PASS: A (0s)\n=== RUN   B\npanic: boom", exit, "1 passed, 1 failed", 1},
		"no test":                         {"PASS", nil, "0 passed, 0 failed", 1},
	} {
		var out strings.Builder
		results := &tally{out: &out}
		report := results.begin("step")
		for line := range strings.SplitSeq(c.output, "\n") {
			report.line(line)
		}
		report.end(c.err, "")
		if status := results.summarize(); status != c.status || !strings.HasSuffix(out.String(), c.summary+"\n") {
			t.Errorf("%s: status %d, want %d and %q after:\n%s", name, status, c.status, c.summary, &out)
		}
	}
}
