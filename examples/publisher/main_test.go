package main

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestClientsThatLeaveAreDropped(t *testing.T) {
	hosts := testnet.Addrs(t, 3)
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()
	var out strings.Builder
	if err := run(ctx, [3]string{hosts[0].String(), hosts[1].String(), hosts[2].String()}, &out); err != nil {
		t.Fatalf("%v\n%s", err, &out)
	}
	for _, line := range []string{
		fmt.Sprintf("dropped %v:5001: its socket is closed", hosts[1]),
		fmt.Sprintf("dropped %v:5002: its ", hosts[2]), // its socket closes before its node stops
		fmt.Sprintf("%v:5004 still gets updates", hosts[1]),
	} {
		if !strings.Contains(out.String(), line) {
			t.Errorf("%q is missing from:\n%s", line, &out)
		}
	}
}
