package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"text/tabwriter"
)

// results holds the samples of each trial, by name.
type results map[string][]sample

// metric picks one number out of a sample.
type metric func(sample) float64

func meanTime(s sample) float64   { return s.Micros }
func p50Time(s sample) float64    { return s.P50 }
func cpuCost(s sample) float64    { return s.CPU }
func peerMemory(s sample) float64 { return s.PeerMemory / 1024 }
func p99Time(s sample) float64    { return s.P99 }
func leastShare(s sample) float64 { return s.LeastShare }
func linkShare(s sample) float64  { return s.Rate * medium * 8 / shapedRate }

// spread returns the lowest, median and highest value, or NaN if t did not run.
func (r results) spread(t trial, m metric) (low, median, high float64) {
	var values []float64
	for _, s := range r[t.name()] {
		values = append(values, m(s))
	}
	return spread(values)
}

func spread(values []float64) (low, median, high float64) {
	n := len(values)
	if n == 0 {
		return math.NaN(), math.NaN(), math.NaN()
	}
	slices.Sort(values)
	return values[0], (values[(n-1)/2] + values[n/2]) / 2, values[n-1]
}

func (r results) median(t trial, m metric) float64 {
	_, median, _ := r.spread(t, m)
	return median
}

// headline returns the number that stands for a trial, and its unit.
func (t trial) headline() (metric, string) {
	switch {
	case t.Work == roundTrip || t.Work == timedCall:
		return meanTime, "µs"
	case t.Work == openLoop:
		return p50Time, "µs"
	case t.Work.costsCPU():
		return cpuCost, "µs"
	case t.Work == idle || t.Work == idleStreams:
		return peerMemory, "KiB each"
	case t.Work == stress || t.Work == timedCalls:
		return func(s sample) float64 { return s.Rate / 1e3 }, "k requests/s"
	case t.Size == small:
		return func(s sample) float64 { return s.Rate / 1e6 }, "M/s"
	}
	return func(s sample) float64 { return s.Rate * float64(t.Size) / 1e9 }, "GB/s"
}

func printResults(w io.Writer, r results) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "TRIAL\tMEDIAN\tLOWEST\tHIGHEST\tP99")
	for _, present := range allTrials() {
		for _, t := range []trial{present, present.atBase()} {
			m, unit := t.headline()
			if low, median, high := r.spread(t, m); !math.IsNaN(median) {
				fmt.Fprintf(table, "%s\t%.4g %s\t%.4g\t%.4g\t", t.name(), median, unit, low, high)
				if p99 := r.median(t, p99Time); p99 > 0 {
					fmt.Fprintf(table, "%.4g µs", p99)
				}
				fmt.Fprintln(table)
			}
		}
	}
	_ = table.Flush() // there is nowhere else to say that output failed

	fmt.Fprintln(table, "\nTARGET\tMEASURED\tWANTED\t")
	for _, t := range r.targets() {
		if !math.IsNaN(t.value) {
			fmt.Fprintf(table, "%s\t%s\t%s\n", t.name(), threeDigits(t.value), t.verdict())
		}
	}
	_ = table.Flush()
}
