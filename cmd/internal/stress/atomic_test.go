//go:build linux && !gords_portable

package stress

import (
	"context"
	"strings"
	"testing"

	"github.com/gords/gords/cmd/internal/stack"
	"github.com/gords/gords/rds"
)

// misadder adds delta in place of what it is asked to.
type misadder struct {
	stack.Socket
	delta uint64
}

func (s misadder) FetchAdd(ctx context.Context, to rds.Addr, c rds.Cookie, offset, _ uint64) (uint64, error) {
	return s.Socket.FetchAdd(ctx, to, c, offset, s.delta)
}

func TestFaultyAtomicsEndTheRun(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(stack.Socket) stack.Socket
		want  string
	}{
		"lost":     {func(s stack.Socket) stack.Socket { return misadder{s, 0} }, "lost or repeated"},
		"repeated": {func(s stack.Socket) stack.Socket { return misadder{s, 2} }, "lost or repeated"},
		"peer without": {func(s stack.Socket) stack.Socket {
			return &meddler{Socket: s, meddle: func(m *rds.Message) error { m.Data[atRDMAOp] = 0; return nil }}
		}, "does no atomics"},
	} {
		t.Run(name, func(t *testing.T) {
			lone := newLoneTask(t, func(o *Options) { o.Mode = ModeFetchAdd })
			if err := stepUntil(t, lone, 50); err != nil {
				t.Fatal(err)
			}
			lone.socket = c.spoil(lone.socket)
			if err := stepUntil(t, lone, 100); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want an error with %q", err, c.want)
			}
		})
	}
}

// Two additions that overlap may find either value, so only the sum shows that both found the same.
func TestValueFoundTwiceFailsTheLastCheck(t *testing.T) {
	for second, atomic := range map[uint64]bool{0: false, 1: true} {
		var a additions
		err := a.add(func(uint64) (uint64, error) {
			return 0, a.add(func(uint64) (uint64, error) { return second, nil })
		})
		if err != nil {
			t.Fatal(err)
		}
		if err := a.check(); (err == nil) != atomic {
			t.Errorf("after 0 and %d, the check gave %v", second, err)
		}
	}
}
