package main

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestBothEndsRunTogether(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), "", "", &out); err != nil {
		t.Fatal(err)
	}
	if got, want := out.String(), "60 tickets were drawn, and they add up to 1770\n"; got != want {
		t.Errorf("printed %q, want %q", got, want)
	}
}

func TestNoUpdateIsLostOrRepeatedThroughResets(t *testing.T) {
	node, err := rds.NewNode(testnet.Addr(t).String(), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	owner, err := node.Listen(4000)
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithTimeout(t.Context(), testnet.Patience)
	defer stop()
	go serve(ctx, owner) //nolint:errcheck // the clients fail if it does
	// Without a bound, a slow machine would spend its time dialling.
	const enough = 6
	var resets atomic.Int32
	testnet.Every(t, 3*time.Millisecond, func(int) {
		for _, c := range node.State(rds.StateQuery{}).Connections {
			if resets.Load() >= enough {
				return
			}
			if err := node.Reset(c.Peer, 0); err == nil { // the link may be down already
				resets.Add(1)
			}
		}
	})

	for tickets := 60; resets.Load() < enough; tickets += 60 {
		var out strings.Builder
		if err := run(ctx, "", owner.Addr().String(), &out); err != nil {
			t.Fatal(err)
		}
		want := fmt.Sprintf("%d tickets were drawn, and they add up to %d\n", tickets, tickets*(tickets-1)/2)
		if out.String() != want {
			t.Fatalf("printed %q, want %q", &out, want)
		}
	}
}
