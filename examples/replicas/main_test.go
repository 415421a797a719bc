package main

import (
	"io"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) {
	becomeReplicaIfAsked()
	goleak.VerifyTestMain(m)
}

// A busy machine can hold up any call, so the bound here only shows that none waits for a
// timeout, and one run in three has to keep it. The program prints the real figure.
func TestNoCallWaitsOrRunsTwice(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	var hosts []string
	for _, ip := range testnet.Addrs(t, 3) {
		hosts = append(hosts, ip.String())
	}
	const kills = 3
	for range 3 {
		r, err := run(hosts, io.Discard)
		t.Logf("%+v", r)
		if err != nil || r.twice > 0 || r.answered == 0 || r.cutOff > kills*callers {
			t.Fatal(err)
		}
		if r.slowest < 500*time.Millisecond {
			return
		}
	}
	t.Error("a call took over half a second in each run")
}
