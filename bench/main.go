// Command bench measures gords beside its peers on this machine.
//
// Each trial is a server and a client process on loopback addresses, or in network
// namespaces of its own. The trials take turns, round after round, so that all see
// the same machine, and each target is a ratio of two medians. A peer that
// is not installed is named and left out; the command installs nothing. It runs in
// the folder bench.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"time"

	"github.com/spf13/pflag"
)

type options struct {
	rounds   int
	time     time.Duration
	only     string
	chart    string
	guests   int
	limit    time.Duration
	page     string
	plot     string
	base     string
	list     bool
	programs string
}

func main() {
	if job, ok := os.LookupEnv(jobEnv); ok {
		exit(runJob(job))
	}
	var o options
	pflag.IntVar(&o.rounds, "rounds", 5, "how often each trial is run; 0 only builds")
	pflag.DurationVar(&o.time, "time", 400*time.Millisecond, "how long each trial is measured")
	pflag.DurationVar(&o.limit, "limit", 0, "leave out the rounds that would end later than this after the first began")
	pflag.StringVar(&o.page, "update", "", "write the results into the tables of this Markdown file")
	pflag.StringVar(&o.only, "run", "", "run only the trials whose names match this regular expression")
	pflag.StringVar(&o.chart, "chart", "", "draw the results into this SVG file")
	pflag.StringVar(&o.plot, "load-chart", "", "draw the open loop's latency against its load into this SVG file")
	pflag.StringVar(&o.base, "base", "", "run each trial of gords also with the library of this commit, and compare")
	pflag.StringVar(&o.programs, "programs", "", "keep rdsd and the C peers in this folder, and build only those that it lacks")
	pflag.BoolVar(&o.list, "list", false, "print the names of the trials that would run")
	pflag.IntVar(&o.guests, "guest-rounds", 0, "rounds against the kernel's RDS between two QEMU guests, of about a minute each")
	pflag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, o)
	stop()
	exit(err)
}

func exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func run(ctx context.Context, o options) error {
	only, err := regexp.Compile(o.only)
	if err != nil {
		return fmt.Errorf("--run: %w", err)
	}
	if o.rounds < 0 || o.time <= 0 {
		return fmt.Errorf("--rounds must be 0 or more and --time positive, not %d and %v", o.rounds, o.time)
	}
	if o.programs == "" {
		if o.programs, err = os.MkdirTemp("", "gords-bench"); err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(o.programs) }()
	}
	programs, err := filepath.Abs(o.programs)
	if err = errors.Join(err, os.MkdirAll(programs, 0o755)); err != nil {
		return err
	}

	r := &runner{programs: programs, time: o.time, networks: map[condition]*network{}}
	defer r.close()
	chosen := r.available(ctx, only, o.base != "")
	if o.list {
		for _, t := range chosen {
			fmt.Println(t.name())
		}
		return nil
	}
	if err := r.build(ctx, chosen, o.base); err != nil {
		return err
	}
	results, err := r.measureRounds(ctx, chosen, o)
	if o.guests > 0 && ctx.Err() == nil {
		err = errors.Join(err, measureGuests(ctx, o.guests, results))
	}
	printResults(os.Stdout, results)
	for file, draw := range map[string]func() []byte{o.chart: results.drawChart, o.plot: results.drawLoadChart} {
		if file != "" {
			err = errors.Join(err, os.WriteFile(file, draw(), 0o644))
		}
	}
	if o.page != "" {
		err = errors.Join(err, results.updatePage(o.page))
	}
	return err
}

// measureRounds returns what it has measured even with an error. A trial that fails is
// left out of the later rounds.
func (r *runner) measureRounds(ctx context.Context, trials []trial, o options) (results, error) {
	all, start := results{}, time.Now()
	var failures error
	for round := 1; round <= o.rounds && len(trials) > 0; round++ {
		fmt.Fprintf(os.Stderr, "round %d of %d, after %v\n", round, o.rounds, time.Since(start).Round(time.Second))
		var again []trial
		var nextRound time.Duration
		for _, t := range trials {
			began := time.Now()
			s, err := r.measure(ctx, t)
			switch {
			case ctx.Err() != nil:
				return all, errors.Join(failures, context.Cause(ctx))
			case err != nil:
				fmt.Fprintf(os.Stderr, "%s has failed\n", t.name())
				failures = errors.Join(failures, fmt.Errorf("%s: %w", t.name(), err))
				continue
			case !t.Work.slow():
				again, nextRound = append(again, t), nextRound+time.Since(began)
			}
			all[t.name()] = append(all[t.name()], s)
		}
		if trials = again; o.limit > 0 && time.Since(start)+nextRound > o.limit {
			break
		}
	}
	return all, failures
}
