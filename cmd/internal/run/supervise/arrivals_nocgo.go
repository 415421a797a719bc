//go:build !cgo

package supervise

import (
	"syscall"
	"time"
)

// catchArrivals gets only the numbers of signals, and merges those that come in a burst.
func catchArrivals() (<-chan arrival, error) {
	caught, arrivals := catchSignals(), make(chan arrival, signalBacklog)
	go func() {
		for s := range caught {
			arrivals <- arrival{signal: s.(syscall.Signal), at: time.Now()}
		}
	}()
	return arrivals, nil
}
