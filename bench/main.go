// Command bench measures gords beside its peers on this machine.
//
// Each trial is a server and a client process on loopback addresses. The trials
// take turns, round after round, so that all see the same machine, and each
// target is the median of the rounds' ratios. A peer that is not installed is
// named and left out; the command installs nothing.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"time"

	"github.com/spf13/pflag"
)

type options struct {
	rounds int
	time   time.Duration
	only   string
	chart  string
	guests int
}

func main() {
	if job, ok := os.LookupEnv(jobEnv); ok {
		exit(runJob(job))
	}
	var o options
	pflag.IntVar(&o.rounds, "rounds", 5, "how often each trial is run")
	pflag.DurationVar(&o.time, "time", 400*time.Millisecond, "how long each trial is measured")
	pflag.StringVar(&o.only, "run", "", "run only the trials whose names match this regular expression")
	pflag.StringVar(&o.chart, "chart", "", "draw the results into this SVG file")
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
	if o.rounds < 1 || o.time <= 0 {
		return fmt.Errorf("--rounds and --time must be positive, not %d and %v", o.rounds, o.time)
	}
	scratch, err := os.MkdirTemp("", "gords-bench")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()

	r := &runner{scratch: scratch, time: o.time}
	chosen := r.available(ctx, only)
	results := results{}
	for round := 0; round < o.rounds && len(chosen) > 0; round++ {
		fmt.Fprintf(os.Stderr, "round %d of %d\n", round+1, o.rounds)
		for _, t := range chosen {
			if t.Work.slow() && round > 0 {
				continue
			}
			s, err := r.measure(ctx, t)
			if err != nil {
				return fmt.Errorf("%s: %w", t.name(), err)
			}
			results[t.name()] = append(results[t.name()], s)
		}
	}
	if o.guests > 0 {
		if err := measureGuests(ctx, o.guests, results); err != nil {
			return err
		}
	}
	printResults(os.Stdout, results)
	if o.chart != "" {
		return os.WriteFile(o.chart, drawChart(results), 0o644)
	}
	return nil
}
