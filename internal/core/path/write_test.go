package path

import (
	"errors"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/sendq"
)

type unsentLimit int

func (u *unsentLimit) LimitUnsent(bytes int) { *u = unsentLimit(bytes) }

func TestLittleWaitsInASlowLink(t *testing.T) {
	var unsent unsentLimit
	limit := batchLimit{limiter: &unsent}
	now := time.Minute
	for _, step := range []struct {
		name          string
		wait          time.Duration
		full          bool
		batch, unsent int
	}{
		{"a short wait for room", slowBatch, true, maxBatch, 0},
		{"a long wait", 100 * time.Millisecond, true, sendq.Piece, maxUnsent},
		{"soon after", 300 * time.Millisecond, false, sendq.Piece, maxUnsent},
		{"later", 100 * time.Millisecond, false, maxBatch, 0},
		{"a stall", time.Hour, true, sendq.Piece, maxUnsent},
		{"seconds after it", slowHold * time.Second, false, maxBatch, 0},
	} {
		if step.full {
			limit.foundFull(now)
		}
		now += step.wait
		if batch := limit.next(false, now); batch != step.batch || int(unsent) != step.unsent {
			t.Errorf("%s: batches of %d and %d unsent, want %d and %d", step.name, batch, unsent, step.batch, step.unsent)
		}
	}
}

func TestAStopDuringAWriteStillSaysFarewell(t *testing.T) {
	w := newPair(t).connect(asGords)
	w.a.pipe.onWrite = w.a.Stop
	w.send(w.a.flow, nil)
	w.settle()
	if reason := w.b.Status().DropReason; !errors.Is(reason, ErrPeerStopped) {
		t.Errorf("the peer's link ended with %v", reason)
	}
}
