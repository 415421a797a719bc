//go:build linux && !gords_portable

package main

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/internal/version"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func startNode(t *testing.T, ip netip.Addr, config *rds.Config) {
	t.Helper()
	node, err := rds.NewNode(ip.String(), config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { node.Close() })
}

func rdsPing(t *testing.T, format string, args ...any) (status int, stdout, stderr string) {
	var out, errs strings.Builder
	status = run(t.Context(), strings.Fields(fmt.Sprintf(format, args...)), &out, &errs)
	return status, out.String(), errs.String()
}

func TestLastReplyEndsTheWait(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	startNode(t, addrs[1], nil)
	status, stdout, stderr := rdsPing(t, "-c1 -i 3600 %v -Q 1 -I %v", addrs[1], addrs[0])
	if status != 0 || !regexp.MustCompile(`^   1: \d+ usec\n$`).MatchString(stdout) {
		t.Errorf("status %d, output %q, errors %q", status, stdout, stderr)
	}
}

func TestRunningNodeKeepsItsAddressAndItsSettings(t *testing.T) {
	addrs := testnet.Addrs(t, 3)
	plain, tuned, target := addrs[0], addrs[1], addrs[2]
	startNode(t, plain, nil)
	startNode(t, tuned, &rds.Config{Transport: rds.TransportTCP, LazyInvalidation: true, Paths: 4})
	startNode(t, target, nil)
	for _, c := range []struct {
		from           netip.Addr
		flags, refusal string
	}{
		{plain, "", ""},
		{plain, "--transport tcp", ""}, // a loopback address is on no device
		{plain, "--transport rdma", "whose transport is auto; leave out --transport"},
		{plain, "--lazy-invalidation", "leave out --lazy-invalidation"},
		{tuned, "--transport tcp --lazy-invalidation", ""},
		{tuned, "--paths 4", ""},
		{plain, "--paths 4", "with --paths 1; leave out --paths"},
		{plain, "--paths 9", "from 1 to 8"},
		{tuned, "--transport rdma", "whose transport is tcp"},
	} {
		status, _, stderr := rdsPing(t, "-c1 -i 60 %s -I %v %v", c.flags, c.from, target)
		if (status == 0) != (c.refusal == "") || !strings.Contains(stderr, c.refusal) {
			t.Errorf("%q on %v: status %d, errors %q, want %q", c.flags, c.from, status, stderr, c.refusal)
		}
	}
}

// interrupter is output that ends a context after some lines.
type interrupter struct {
	lines     []string
	after     int
	interrupt context.CancelFunc
}

func (w *interrupter) Write(p []byte) (int, error) {
	if w.lines = append(w.lines, string(p)); len(w.lines) == w.after {
		w.interrupt()
	}
	return len(p), nil
}

func TestProbesGoOnUntilInterrupted(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	startNode(t, addrs[1], nil)
	ctx, interrupt := context.WithTimeout(t.Context(), testnet.Patience)
	defer interrupt()
	out := &interrupter{after: 20, interrupt: interrupt}
	status := run(ctx, []string{"-i", "100us", "-n", "3", "-I", addrs[0].String(), addrs[1].String()}, out, out)
	numbers := map[int]bool{}
	for _, line := range out.lines {
		var number, micros int
		if _, err := fmt.Sscanf(line, "%d: %d usec\n", &number, &micros); err != nil || numbers[number] {
			t.Errorf("line %q: %v", line, err)
		}
		numbers[number] = true
	}
	if status != 0 || len(numbers) < out.after {
		t.Errorf("status %d after %q", status, out.lines)
	}
}

func TestRepliesThatCeaseAreAFailure(t *testing.T) {
	for _, count := range []string{"2", "30"} {
		addrs := testnet.Addrs(t, 2)
		node, err := rds.NewNode(addrs[1].String(), nil)
		if err != nil {
			t.Fatal(err)
		}
		out, errs := &interrupter{after: 1, interrupt: func() { node.Close() }}, new(strings.Builder)
		status := run(t.Context(), []string{"-c", count, "-n", "1", "-i", "10ms", "-I", addrs[0].String(), addrs[1].String()}, out, errs)
		if node.Close(); status != 1 || !strings.Contains(errs.String(), "to probe 2") {
			t.Errorf("-c %s: status %d after %q and %q", count, status, out.lines, errs)
		}
	}
}

func TestMoreProbesThanSocketsToADeadHostStillEnd(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	status, stdout, stderr := rdsPing(t, "-c 9 -i 1ms -I %v %v", addrs[0], addrs[1])
	if status != 1 || stdout != "" || !strings.Contains(stderr, "no reply from "+addrs[1].String()) {
		t.Errorf("status %d, output %q, errors %q", status, stdout, stderr)
	}
}

func TestProbeThatCannotBeSentIsTheCause(t *testing.T) {
	status, _, stderr := rdsPing(t, "-c 1 -i 1ms -I %v 0.0.0.0", testnet.Addr(t))
	if status != 1 || !strings.Contains(stderr, "could not be sent") || !strings.Contains(stderr, "is a wildcard") {
		t.Errorf("status %d, errors %q", status, stderr)
	}
}

func TestBadArgumentsGetCauseAndRemedy(t *testing.T) {
	for args, want := range map[string]string{
		"":                 "give one destination",
		"-h":               "rds-ping version " + version.Release,
		"-x ::1":           "rds-ping -h lists the flags",
		"-i 1x ::1":        "a number with a unit",
		"-n 33 ::1":        "from 1 to 32",
		"-Q 256 ::1":       "from 0 to 255",
		"-I 127.0.0.1 ::1": "different families",
	} {
		if status, _, stderr := rdsPing(t, "%s", args); status != 1 || !strings.Contains(stderr, want) {
			t.Errorf("%s: status %d and %q; want 1 and %q", args, status, stderr, want)
		}
	}
}
