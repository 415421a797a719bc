//go:build linux && !gords_portable

package stress

import (
	"context"
	"strings"
	"testing"

	"github.com/gords/gords/cmd/internal/stack"
	"github.com/gords/gords/rds"
)

// skipper leaves out the last range of each write.
type skipper struct{ stack.Socket }

func (s skipper) WriteRemote(ctx context.Context, owner rds.Addr, ranges ...rds.Range) error {
	return s.Socket.WriteRemote(ctx, owner, ranges[:len(ranges)-1]...)
}

func TestRangeThatIsLostEndsTheRun(t *testing.T) {
	lone := newLoneTask(t, func(o *Options) { o.Mode, o.RDMASize, o.Vector = ModeRanges, 100, 1000 })
	if err := stepUntil(t, lone, 10); err != nil {
		t.Fatal(err)
	}
	lone.socket = skipper{lone.socket}
	if err := stepUntil(t, lone, 20); err == nil || !strings.Contains(err.Error(), "range 999: corrupt") {
		t.Errorf("got %v", err)
	}
}
