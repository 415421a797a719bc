package sim

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

// history is what happened in a run, and what was wrong with it. Its lock is
// taken last of all.
type history struct {
	start    time.Time
	detailed bool
	logger   *zap.Logger
	logs     *observer.ObservedLogs

	mu         sync.Mutex
	events     []event
	violations []string
}

// event is formatted only if it is shown, so its arguments must not change.
type event struct {
	at     time.Duration
	format string
	args   []any
}

// nonZero is counters, of which it prints those that have moved.
type nonZero map[string]uint64

func (c nonZero) String() string {
	moved := maps.Clone(map[string]uint64(c))
	maps.DeleteFunc(moved, func(_ string, n uint64) bool { return n == 0 })
	return fmt.Sprint(moved)
}

// newHistory returns one that keeps only violations, unless it is detailed.
func newHistory(detailed bool) *history {
	h := &history{start: time.Now(), detailed: detailed, logger: zap.NewNop(), logs: new(observer.ObservedLogs)}
	if detailed {
		core, logs := observer.New(zap.InfoLevel)
		h.logger, h.logs = zap.New(core), logs
	}
	return h
}

func (h *history) logf(format string, args ...any) {
	if !h.detailed {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.events = append(h.events, event{time.Since(h.start), format, args})
}

// failf records a violation. Its text starts with the name of the rule.
func (h *history) failf(format string, args ...any) {
	text := fmt.Sprintf(format, args...)
	h.logf("VIOLATION %s", text)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.violations = append(h.violations, text)
}

func (h *history) failed() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.violations) > 0
}

// String returns the events, merged with the nodes' logs.
func (h *history) String() string {
	h.mu.Lock()
	events := slices.Clone(h.events)
	h.mu.Unlock()
	for _, line := range h.logs.All() {
		fields := line.ContextMap()
		node := fields["node"]
		delete(fields, "node")
		events = append(events, event{line.Time.Sub(h.start), "%v logs %q %v", []any{node, line.Message, fields}})
	}
	slices.SortStableFunc(events, func(a, b event) int { return int(a.at - b.at) })
	var text strings.Builder
	for _, e := range events {
		fmt.Fprintf(&text, "%11.6f  %s\n", e.at.Seconds(), fmt.Sprintf(e.format, e.args...))
	}
	return text.String()
}

// report returns the history, followed by the first violations.
func (h *history) report() string {
	const shown = 10
	text := h.String()
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, violation := range h.violations[:min(shown, len(h.violations))] {
		text += "\nviolation: " + violation
	}
	return text
}
