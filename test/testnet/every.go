package testnet

import (
	"sync"
	"testing"
	"time"
)

// Every calls f in the background, with the number of the round and a pause after
// each, until the test ends.
func Every(tb testing.TB, pause time.Duration, f func(round int)) {
	var running sync.WaitGroup
	tb.Cleanup(running.Wait)
	running.Go(func() {
		for round := 0; tb.Context().Err() == nil; round++ {
			f(round)
			time.Sleep(pause)
		}
	})
}
