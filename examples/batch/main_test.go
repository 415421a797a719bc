package main

import (
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestStreamArrivesInOrder(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), "", "", 100_001, &out); err != nil {
		t.Fatal(err)
	}
	if want := "100001 datagrams arrived in order\n"; out.String() != want {
		t.Errorf("printed %q, want %q", &out, want)
	}
}
