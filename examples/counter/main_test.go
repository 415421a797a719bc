package main

import (
	"context"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestNoUpdateIsLostOrRepeatedThroughResets(t *testing.T) {
	hosts := testnet.Addrs(t, 4)
	owner, err := rds.NewNode(hosts[0].String(), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer owner.Close()
	ctx, stop := context.WithTimeout(t.Context(), testnet.Patience)
	defer stop()
	testnet.Every(t, 3*time.Millisecond, func(round int) {
		_ = owner.Reset(hosts[1+round%3], 0) // the link may be down already
	})

	var out strings.Builder
	if err := run(ctx, hosts[0].String(), []string{hosts[1].String(), hosts[2].String(), hosts[3].String()}, &out); err != nil {
		t.Fatal(err)
	}
	if got, want := out.String(), "60 tickets were drawn, and they add up to 1770\n"; got != want {
		t.Errorf("printed %q, want %q", got, want)
	}
	if owner.State(rds.StateQuery{}).Counters["conn_reset"] == 0 {
		t.Error("no link was reset")
	}
}
