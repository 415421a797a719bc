package main

import (
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestGreetingArrives(t *testing.T) {
	hosts := testnet.Addrs(t, 2)
	var out strings.Builder
	if err := run(t.Context(), hosts[0].String(), hosts[1].String(), &out); err != nil {
		t.Fatal(err)
	}
	if want := "hello from " + hosts[0].String() + ":4000\n"; out.String() != want {
		t.Errorf("printed %q, want %q", &out, want)
	}
}
