//go:build linux && !gords_portable

package info

import (
	"bufio"
	"context"
	"io"
	"slices"
	"time"

	"github.com/gords/gords/internal/control"
)

const (
	// A finding matters if it is there at each of healthLooks, healthPause apart.
	// A port that is congested for a moment, or a link being dialled, is at work.
	healthLooks = 5
	healthPause = 250 * time.Millisecond
)

// Health returns a report with only the findings that matter now. If there are
// any, it takes a second to see whether they last.
func Health(ctx context.Context, q Query) (*Report, error) {
	return health(ctx, func() (*Report, error) { return Collect(ctx, q) })
}

func health(ctx context.Context, collect func() (*Report, error)) (*Report, error) {
	var lasting map[findingID]bool
	for look := 1; ; look++ {
		r, err := collect()
		if err != nil {
			return nil, err
		}
		r.Findings = slices.DeleteFunc(r.Findings, func(f Finding) bool {
			return f.isHistory() || look > 1 && !lasting[f.id()] ||
				f.lasted > 0 && f.lasted < time.Duration(look-1)*healthPause
		})
		if len(r.Findings) == 0 || look == healthLooks {
			return r, nil
		}
		lasting = map[findingID]bool{}
		for _, f := range r.Findings {
			lasting[f.id()] = true
		}
		select {
		case <-time.After(healthPause):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// WriteHealth prints the findings alone, or that there are none.
func (r *Report) WriteHealth(w io.Writer, o Options) error {
	lines := []string{"healthy: " + r.census()}
	if len(r.Findings) > 0 {
		lines = (&view{Report: r, Options: o}).findings()
	}
	out := bufio.NewWriter(w)
	for _, line := range lines {
		_, _ = out.WriteString(o.Wrap(control.Printable(line)) + "\n") // Flush reports the first error
	}
	return out.Flush()
}

func (r *Report) census() string {
	return count(len(r.Nodes), "node") + ", " + count(len(r.Sockets), "socket") + ", " + count(len(r.bundles()), "connection")
}
