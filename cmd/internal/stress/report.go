//go:build linux && !gords_portable

package stress

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gords/gords/internal/control"
)

// result is one interval or a whole run. It is also a line of --json.
type result struct {
	Type    string  `json:"type"`
	Seconds float64 `json:"seconds"`
	Tasks   uint16  `json:"tasks"`

	Sent        uint64  `json:"requests_sent"`
	Received    uint64  `json:"requests_received"`
	SentRate    float64 `json:"tx_per_s"`
	ReceiveRate float64 `json:"rx_per_s"`
	ByteRate    float64 `json:"bytes_per_s"`
	RDMAInRate  float64 `json:"rdma_in_bytes_per_s"`
	RDMAOutRate float64 `json:"rdma_out_bytes_per_s"`
	SendMicros  float64 `json:"send_us"`
	RoundTrip   struct {
		Mean float64 `json:"mean"`
		P50  float64 `json:"p50"`
		P99  float64 `json:"p99"`
		P999 float64 `json:"p99_9"`
		Max  float64 `json:"max"`
	} `json:"rtt_us"`
	CPU *float64 `json:"cpu_percent,omitempty"`

	// Only a summary has the rest.
	Transport    string     `json:"transport,omitempty"`
	RegionsAlive *int       `json:"regions_alive,omitempty"`
	Additions    *uint64    `json:"atomic_additions,omitempty"`
	Keys         *keyOMeter `json:"keys,omitempty"`
	Histogram    []uint64   `json:"rtt_histogram,omitempty"`
	Error        string     `json:"error,omitempty"`
}

func micros[T time.Duration | int64](nanoseconds T) float64 { return float64(nanoseconds) / 1000 }

// reporter prints the figures of a run.
type reporter struct {
	*Config
	// counterNames are the columns of --show-perfdata, and counters their last values.
	counterNames []string
	counters     map[string]uint64
}

// progress returns where remarks go, which are not to mix with JSON.
func (c *Config) progress() io.Writer {
	if c.JSON {
		return c.Stderr
	}
	return c.Stdout
}

func (r *reporter) result(kind string, t *tally, elapsed time.Duration, cpu cpuTimes) result {
	rate := func(n uint64) float64 { return float64(n) / max(elapsed, 1).Seconds() }
	res := result{
		Type: kind, Seconds: elapsed.Seconds(), Tasks: r.Tasks, Sent: t.sent, Received: t.received,
		SentRate: rate(t.sent), ReceiveRate: rate(t.received), ByteRate: rate(t.bytes),
		RDMAInRate: rate(t.rdmaIn), RDMAOutRate: rate(t.rdmaOut),
		SendMicros: micros(t.sendTime) / float64(max(1, t.sent)),
	}
	if t.acked > 0 {
		rtt, h := &res.RoundTrip, t.roundTrips
		rtt.Mean, rtt.Max = micros(t.roundTripTime)/float64(t.acked), micros(h.Max())
		rtt.P50, rtt.P99, rtt.P999 = micros(h.ValueAtQuantile(50)), micros(h.ValueAtQuantile(99)), micros(h.ValueAtQuantile(99.9))
	}
	if r.ReportCPU {
		res.CPU = new(cpu.busyPercent())
	}
	return res
}

func (c *Config) printParams() {
	w := c.progress()
	fmt.Fprintf(w, "Options:\n  %-10s %-7d\n  %-10s %-7d\n  %-10s %-7d\n  %-10s %-7d\n",
		"Tasks", c.Tasks, "Req size", c.RequestSize, "ACK size", c.AckSize, "RDMA size", c.RDMASize)
	var words []string
	for _, option := range []struct {
		on   bool
		word string
	}{
		{c.UseOnce, "use_once"}, {c.GetMR, "use_get_mr"}, {c.Fence, "use_fence"}, {c.CacheKeys, "cache_mrs"},
		{c.Alignment != 0, fmt.Sprintf("align=%d", c.Alignment)},
	} {
		if option.on {
			words = append(words, option.word)
		}
	}
	fmt.Fprintf(w, "  %-10s %s\n\n", "RDMA opts", cmp.Or(strings.Join(words, " "), "(defaults)"))
}

// heading starts the table. Counters matter only to --show-perfdata, here and below.
func (r *reporter) heading(counters map[string]uint64) {
	switch {
	case r.JSON:
	case r.ShowPerfdata:
		r.counterNames, r.counters = slices.Sorted(maps.Keys(counters)), counters
		var line strings.Builder
		line.WriteString("::nr_tasks:count,req_size:bytes,ack_size:bytes,rdma_size:bytes,req_sent:count,thruput:kB/s," +
			"thruput_rdma:kB/s,thruput_rdma_out:kB/s,tx_delay:microseconds,rtt:microseconds,cpu:percent")
		for _, name := range r.counterNames {
			unit := "count"
			if strings.Contains(name, "_bytes") {
				unit = "bytes"
			}
			fmt.Fprintf(&line, ",%s:%s", control.Printable(name), unit)
		}
		fmt.Fprintln(r.Stdout, line.String()+",user:percent,system:percent,idle:percent,irq:percent,intr:count")
	default:
		fmt.Fprintln(r.Stdout, "tsks   tx/s   rx/s  tx+rx K/s    mbi K/s    mbo K/s tx us/c   rtt us cpu %")
	}
}

func (r *reporter) interval(res *result, cpu cpuTimes, counters map[string]uint64) {
	switch {
	case r.SummaryOnly:
	case r.JSON:
		r.printJSON(res)
	case r.ShowPerfdata:
		r.printPerfdata(res, cpu, counters)
	default:
		r.printRow(res, "")
	}
}

func (r *reporter) printJSON(res *result) {
	_ = json.NewEncoder(r.Stdout).Encode(res) // like Fprintf's, its error has nowhere to go
}

// rdmaKiB converts a rate for the tables, which count one buffer of each operation.
func (r *reporter) rdmaKiB(rate float64) float64 {
	if r.Mode == ModeRanges { // which the C tool does not have
		return rate / 1024
	}
	return rate / 1024 / float64(max(1, r.Vector))
}

func (r *reporter) printRow(res *result, tail string) {
	cpu := -1.0
	if res.CPU != nil {
		cpu = *res.CPU
	}
	fmt.Fprintf(r.Stdout, "%4d %6.0f %6.0f %10.2f %10.2f %10.2f %7.2f %8.2f %5.2f%s\n",
		res.Tasks, res.SentRate, res.ReceiveRate, res.ByteRate/1024, r.rdmaKiB(res.RDMAInRate), r.rdmaKiB(res.RDMAOutRate),
		res.SendMicros, res.RoundTrip.Mean, cpu, tail)
}

func (r *reporter) printPerfdata(res *result, cpu cpuTimes, counters map[string]uint64) {
	var line strings.Builder
	fmt.Fprintf(&line, "::%d,%d,%d,%d,%.0f,%f,%f,%f,%f,%f,%f", r.Tasks, r.RequestSize, r.AckSize, r.RDMASize,
		res.SentRate, res.ByteRate/1024, r.rdmaKiB(res.RDMAInRate), r.rdmaKiB(res.RDMAOutRate),
		res.SendMicros, res.RoundTrip.Mean, *cmp.Or(res.CPU, new(0.0)))
	for _, name := range r.counterNames {
		fmt.Fprintf(&line, ",%f", (float64(counters[name])-float64(r.counters[name]))/res.Seconds)
	}
	r.counters = counters
	fmt.Fprintf(r.Stdout, "%s,%f,%f,%f,%f,%d\n", &line,
		cpu.percent(cpu.user), cpu.percent(cpu.system), cpu.percent(cpu.idle), cpu.percent(cpu.irq), cpu.interrupts)
}

func (r *reporter) summary(res *result) {
	if r.JSON {
		r.printJSON(res)
		return
	}
	if !r.SummaryOnly {
		fmt.Fprintln(r.Stdout, strings.Repeat("-", 45))
	}
	r.printRow(res, "  (average)")
	if rtt := res.RoundTrip; rtt.Max > 0 {
		fmt.Fprintf(r.Stdout, "rtt us: p50 %.2f, p99 %.2f, p99.9 %.2f, max %.2f\n", rtt.P50, rtt.P99, rtt.P999, rtt.Max)
	}
	if res.Transport != "" {
		fmt.Fprintf(r.Stdout, "transport: %s\n", res.Transport)
	}
	if res.RegionsAlive != nil {
		fmt.Fprintf(r.Stdout, "memory regions alive: %d\n", *res.RegionsAlive)
	}
	if res.Additions != nil {
		fmt.Fprintf(r.Stdout, "atomic additions: %d\n", *res.Additions)
	}
	if k := res.Keys; k != nil && k.Reused == 0 {
		fmt.Fprintf(r.Stdout, "R_Keys: %d issued, none reused\n", k.Issued)
	} else if k != nil {
		fmt.Fprintf(r.Stdout, "R_Keys: %d issued, %d reused, the soonest after %v\n", k.Issued, k.Reused, k.Soonest)
	}
	if res.Histogram != nil {
		r.printHistogram(res.Histogram)
	}
}

func (r *reporter) printHistogram(rows []uint64) {
	var total uint64
	for _, n := range rows {
		total += n
	}
	fmt.Fprintf(r.Stdout, "\nRTT histogram\n%-16s\t\t %8s\n", "RTT (us)", "Count")
	for i, n := range rows {
		fmt.Fprintf(r.Stdout, "[%6d - %6d] \t\t %8d \t\t (%.2f%%)\n", 1<<i, 2<<i, n, 100*float64(n)/float64(max(1, total)))
	}
}
