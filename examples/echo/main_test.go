package main

import (
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEverySizeComesBack(t *testing.T) {
	var out strings.Builder
	if err := run("", "", &out); err != nil {
		t.Fatal(err)
	}
	if want := "0 bytes came back\n64 bytes came back\n1048576 bytes came back\n"; out.String() != want {
		t.Errorf("printed %q, want %q", &out, want)
	}
}
