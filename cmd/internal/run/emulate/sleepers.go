//go:build linux && !gords_portable

package emulate

import (
	"sync"
	"time"

	"github.com/gords/gords/cmd/internal/run/seccomp"
)

// sleepers are the calls that have waited long. One timer serves them all, and a
// call is looked at again only when its process has run.
type sleepers struct {
	mu sync.Mutex
	// all goes by the timer that has the call looked at.
	all      map[*time.Timer]sleeper
	sweeping bool
}

type sleeper struct {
	pid int
	ran int64
}

func (z *sleepers) add(look *time.Timer, pid int) {
	z.mu.Lock()
	defer z.mu.Unlock()
	if z.all == nil {
		z.all = map[*time.Timer]sleeper{}
	}
	z.all[look] = sleeper{pid, seccomp.ProcessTime(pid)}
	if !z.sweeping {
		z.sweeping = true
		go z.run()
	}
}

func (z *sleepers) remove(look *time.Timer) {
	z.mu.Lock()
	defer z.mu.Unlock()
	delete(z.all, look)
}

func (z *sleepers) run() {
	for pause := latestLook; pause > 0; pause = z.sweep() {
		time.Sleep(pause)
	}
}

// sweep returns the pause before the next one, or 0 if there is to be none.
func (z *sleepers) sweep() time.Duration {
	z.mu.Lock()
	defer z.mu.Unlock()
	if z.sweeping = len(z.all) > 0; !z.sweeping {
		return 0
	}
	pause := max(latestLook, time.Duration(len(z.all))*lookSpacing)
	for look, s := range z.all {
		if ran := seccomp.ProcessTime(s.pid); ran != s.ran || ran < 0 {
			delete(z.all, look)
			look.Reset(0)
		}
	}
	return pause
}
