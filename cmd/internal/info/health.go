//go:build linux && !gords_portable

package info

import (
	"bufio"
	"context"
	"io"
	"slices"
	"time"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/report"
)

const (
	// A finding matters if it is there at each of healthLooks, healthPause apart.
	// A port that is congested for a moment, or a link being dialled, is at work.
	healthLooks = 5
	healthPause = 250 * time.Millisecond
)

// Health returns a report with only the findings that matter now. If there are
// any, it takes a second to see whether they last.
func Health(ctx context.Context, q report.Query) (*report.Report, error) {
	return health(ctx, func() (*report.Report, error) { return Collect(ctx, q) })
}

func health(ctx context.Context, collect func() (*report.Report, error)) (*report.Report, error) {
	var lasting map[report.FindingID]bool
	for look := 1; ; look++ {
		r, err := collect()
		if err != nil {
			return nil, err
		}
		r.Findings = slices.DeleteFunc(r.Findings, func(f report.Finding) bool {
			return f.IsHistory() || look > 1 && !lasting[f.ID()] ||
				f.Lasted > 0 && f.Lasted < time.Duration(look-1)*healthPause
		})
		if len(r.Findings) == 0 || look == healthLooks {
			return r, nil
		}
		lasting = map[report.FindingID]bool{}
		for _, f := range r.Findings {
			lasting[f.ID()] = true
		}
		select {
		case <-time.After(healthPause):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// WriteHealth prints the findings alone, or that there are none.
func WriteHealth(w io.Writer, r *report.Report, o Options) error {
	v := view{Report: r, Options: o}
	lines := []string{"healthy: " + v.census()}
	if len(r.Findings) > 0 {
		lines = v.findings()
	}
	out := bufio.NewWriter(w)
	for _, line := range lines {
		_, _ = out.WriteString(o.Wrap(control.Printable(line)) + "\n") // Flush reports the first error
	}
	return out.Flush()
}

func (v *view) census() string {
	return report.Count(len(v.Nodes), "node") + ", " + report.Count(len(v.Sockets), "socket") + ", " + report.Count(len(v.Bundles()), "connection")
}
