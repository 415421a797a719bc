package main

import (
	"testing"
	"time"
)

func TestSendLoopBuildsAndRuns(t *testing.T) {
	r := &runner{programs: t.TempDir(), time: 50 * time.Millisecond}
	if err := cPeers[sendLoop].build(t.Context(), r.programs); err != nil {
		t.Fatal(err)
	}
	s, err := r.measure(t.Context(), largeStream.with(sendLoop))
	if err != nil || s.Rate <= 0 {
		t.Fatalf("the trial gave %+v, %v", s, err)
	}
}
