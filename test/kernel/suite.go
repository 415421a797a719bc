//go:build linux && !gords_portable

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gords/gords/test/kernel/internal/vm"
)

const resetTimeout = 30 * time.Second

func stepNames() string {
	var names []string
	for _, s := range steps {
		names = append(names, s.name)
	}
	return strings.Join(names, ", ")
}

func chooseSteps(names []string) ([]step, error) {
	if len(names) == 0 {
		return steps, nil
	}
	var chosen []step
	for _, name := range names {
		i := slices.IndexFunc(steps, func(s step) bool { return s.name == name })
		if i < 0 {
			return nil, fmt.Errorf("no step %q; choose from %s", name, stepNames())
		}
		chosen = append(chosen, steps[i])
	}
	return chosen, nil
}

// runSuite runs the steps on all kernels at once: a pair of guests mostly
// waits for one of the two.
func runSuite(ctx context.Context, o options, w workspace, kernels []vm.Kernel) (status int, err error) {
	chosen, err := chooseSteps(o.steps)
	if err != nil {
		return 0, err
	}
	var packages []string
	for _, s := range chosen {
		packages = append(packages, s.pkg)
	}
	if err := w.build(ctx, packages); err != nil {
		return 0, err
	}
	for _, s := range chosen {
		if err := w.prepare(ctx, s); err != nil {
			return 0, err
		}
	}
	results := &tally{out: os.Stdout, verbose: o.verbose}
	runnerOf := func(i int) *runner {
		return &runner{options: o, workspace: w, kernel: kernels[i], results: results, last: i == len(kernels)-1}
	}
	// The first kernel has fewer steps. When it is through, another guest of the
	// last kernel takes its core, for those of the rest that need no peer.
	last := len(kernels) - 1
	var early, late []step
	for _, s := range chosen {
		if s.peer == "" && !runnerOf(0).runs(s) {
			late = append(late, s)
		} else {
			early = append(early, s)
		}
	}
	var running sync.WaitGroup
	for i := range kernels {
		running.Go(func() {
			runnerOf(i).runSteps(ctx, early)
			if i == 0 {
				runnerOf(last).runSteps(ctx, late)
			}
		})
	}
	running.Wait()
	return results.summarize(), ctx.Err()
}

// runner takes one kernel through the steps.
type runner struct {
	options   options
	workspace workspace
	kernel    vm.Kernel
	results   *tally
	last      bool // of the kernels
	cluster   *vm.Cluster
	hasRDMA   bool // the last step has left rds_rdma loaded
}

func (r *runner) runSteps(ctx context.Context, chosen []step) {
	defer r.shutDown()
	for _, s := range chosen {
		if ctx.Err() != nil {
			return
		}
		if !r.runs(s) {
			continue
		}
		if r.hasRDMA && !s.loadsRDMA {
			r.shutDown()
		}
		r.hasRDMA = s.loadsRDMA
		report := r.results.begin(r.kernel.Series + " " + s.name)
		err := r.prepare(ctx, slices.ContainsFunc(chosen, func(s step) bool { return s.peer != "" }))
		if err != nil {
			report.end(err, "")
			return
		}
		err = r.runStep(ctx, s, report)
		if err == nil && report.empty() && r.options.run == "" {
			err = errors.New("the step ran no test")
		}
		if errors.Is(err, vm.ErrLost) {
			r.shutDown()
		}
		report.end(err, r.consoles())
	}
}

// prepare resets the guests, or boots new ones if there are none fit for use.
func (r *runner) prepare(ctx context.Context, pair bool) (err error) {
	if r.cluster != nil {
		if err = r.reset(ctx); err == nil {
			return nil
		}
		r.results.print("%s needs new guests: %v", r.kernel.Series, err)
		r.shutDown()
	}
	began := time.Now()
	guests := r.options.guests(r.workspace, r.kernel, pair)
	guests.OneThread = true
	if r.cluster, err = vm.Boot(ctx, guests); err != nil {
		return err
	}
	engine := "KVM"
	if r.options.emulate {
		engine = "emulation"
	}
	r.results.print("booted Linux %s under %s in %.0f s", r.kernel.Release, engine, time.Since(began).Seconds())
	return nil
}

func (r *runner) reset(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, resetTimeout)
	defer cancel()
	for _, guest := range r.cluster.Guests {
		if err := succeed(guest.Run(ctx, reset, func(string) {})); err != nil {
			return fmt.Errorf("reset: %w", err)
		}
	}
	return nil
}

func (r *runner) runStep(ctx context.Context, s step, report *stepReport) error {
	// The margin lets a test binary that timed out print its goroutines.
	ctx, cancel := context.WithTimeout(ctx, r.options.timeout+30*time.Second)
	defer cancel()
	prelude := enterStep + "export GORDS_REQUIRE=all GORDS_SEED=" + vm.Quote(os.Getenv("GORDS_SEED")) +
		"\ncd " + vm.Quote(filepath.Join(r.workspace.root, s.pkg)) + "\n"
	if s.peer != "" {
		err := succeed(r.cluster.Guests[1].Run(ctx, prelude+s.peer, func(line string) { report.line("peer| " + line) }))
		if err != nil {
			return fmt.Errorf("second guest: %w", err)
		}
	}
	pattern := s.run
	if r.options.run != "" {
		pattern = r.options.run
	}
	tests := fmt.Sprintf("%s.test -test.v -test.run %s -test.count %d -test.timeout %v",
		path.Base(s.pkg), vm.Quote(pattern), r.options.count, r.options.timeout)
	if skipped := r.leftOut(s); len(skipped) > 0 {
		tests += " -test.skip " + vm.Quote(strings.Join(skipped, "|"))
	}
	return succeed(r.cluster.Guests[0].Run(ctx, prelude+s.setup+"\n"+tests, report.line))
}

func (r *runner) runs(s step) bool { return !slices.Contains(r.leftOut(s), wholeStep) }

// leftOut returns the patterns of the step's tests that this runner does not run.
func (r *runner) leftOut(s step) (patterns []string) {
	if s.newest != "" && r.kernel.Series != vm.Newest {
		patterns = append(patterns, s.newest)
	}
	if s.elsewhere != "" && r.options.run == "" {
		patterns = append(patterns, s.elsewhere)
	}
	if r.options.full || r.options.run != "" {
		return patterns
	}
	if s.extra != "" {
		patterns = append(patterns, s.extra)
	}
	if s.once != "" && !r.last {
		patterns = append(patterns, s.once)
	}
	if slices.Contains(r.options.steps, s.name) {
		return slices.DeleteFunc(patterns, func(pattern string) bool { return pattern == wholeStep })
	}
	return patterns
}

func succeed(status int, err error) error {
	if err == nil && status != 0 {
		return fmt.Errorf("exit status %d", status)
	}
	return err
}

func (r *runner) consoles() (text string) {
	if r.cluster != nil {
		for i, guest := range r.cluster.Guests {
			if console := guest.Console(); console != "" {
				text += fmt.Sprintf("console of guest %d:\n%s\n", i+1, console)
			}
		}
	}
	return text
}

func (r *runner) shutDown() {
	if r.cluster != nil {
		r.cluster.Close()
		r.cluster = nil
	}
}
