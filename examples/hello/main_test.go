package main

import (
	"context"
	"errors"
	"io"
	"regexp"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var greeting = regexp.MustCompile(`^hello from 127\.[\d.]+:\d+@x[0-9a-f]+\n$`)

func TestGreetingArrives(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), "", "", &out); err != nil {
		t.Fatal(err)
	}
	if !greeting.MatchString(out.String()) {
		t.Errorf("printed %q, want %v", &out, greeting)
	}
}

func TestEachEndRunsAlone(t *testing.T) {
	address := testnet.Addr(t).String() + ":4000"
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()
	var out strings.Builder
	received := make(chan error)
	go func() { received <- run(ctx, address, "", &out) }()
	if err := errors.Join(run(ctx, "", address, io.Discard), <-received); err != nil {
		t.Fatal(err)
	}
	if !greeting.MatchString(out.String()) {
		t.Errorf("printed %q, want %v", &out, greeting)
	}
}
