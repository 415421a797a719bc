package main

import (
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestValueComesBack(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), "", "", &out); err != nil {
		t.Fatal(err)
	}
	if got := out.String(); !strings.HasPrefix(got, "film: 5242880 bytes, error: <nil>\n") || !strings.HasSuffix(got, "no key \"book\"\n") {
		t.Errorf("printed %q", got)
	}
}
