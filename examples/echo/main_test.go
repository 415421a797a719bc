package main

import (
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEverySizeComesBack(t *testing.T) {
	hosts := testnet.Addrs(t, 2)
	var out strings.Builder
	if err := run(hosts[0].String(), hosts[1].String(), &out); err != nil {
		t.Fatal(err)
	}
	if want := "0 bytes came back\n64 bytes came back\n1048576 bytes came back\n"; out.String() != want {
		t.Errorf("printed %q, want %q", &out, want)
	}
}
