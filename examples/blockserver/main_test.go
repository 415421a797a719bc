package main

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestBlocksSurviveForwardingResetsAndARevokedKey(t *testing.T) {
	hosts := testnet.Addrs(t, 3)
	// The client's node outlives the run, to show its pool.
	node, err := rds.NewNode(hosts[0].String(), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()

	ctx, stop := context.WithTimeout(t.Context(), testnet.Patience)
	defer stop()
	testnet.Every(t, 3*time.Millisecond, func(round int) {
		_ = node.Reset(hosts[1+round%2], 0) // the link may be down already
	})

	var out strings.Builder
	if err := run(ctx, [3]string{hosts[0].String(), hosts[1].String(), hosts[2].String()}, time.Second, &out); err != nil {
		t.Fatalf("%v\n%s", err, &out)
	}
	want := []string{"no reply for block 3; revoked the key", "too late for block 3"}
	for block := range blocks {
		want = append(want, fmt.Sprintf("block %d came back from %v:4000", block, hosts[1+block%2]))
	}
	for _, line := range want {
		if !strings.Contains(out.String(), line) {
			t.Errorf("%q is missing from:\n%s", line, &out)
		}
	}
	if node.State(rds.StateQuery{}).Counters["conn_reset"] == 0 {
		t.Error("no link was reset")
	}
	if peak := node.State(rds.StateQuery{}).Pools[0].Peak; peak != 1 {
		t.Errorf("%d keys were alive at once; each must be spent or revoked before the next", peak)
	}
}
