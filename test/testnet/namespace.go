package testnet

import (
	"flag"
	"os"
	"os/exec"
	"strings"
	"testing"
)

const isolatedEnv = "GORDS_ISOLATED_TEST"

// Isolated runs a top-level test again, as root of new network and mount
// namespaces that have only loopback. It reports true there. In the first
// process it reports false when that run has ended, and the test must return.
// The test is skipped if the host lacks namespaces, IPv6 or one of the programs.
func Isolated(t *testing.T, programs ...string) bool {
	t.Helper()
	if os.Getenv(isolatedEnv) == t.Name() {
		for _, program := range append(programs, "ip") {
			if _, err := exec.LookPath(program); err != nil {
				Skip(t, "it needs %s: %v", program, err)
			}
		}
		if output, err := exec.Command("sh", "-c", "ip link set lo up && ip -6 route get ::1").CombinedOutput(); err != nil {
			Skip(t, "the namespace has no loopback with IPv6: %v: %s", err, output)
		}
		return true
	}
	t.Parallel()
	args := []string{"-test.v", "-test.run=^" + t.Name() + "$"}
	flag.Visit(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") {
			args = append(args, "-"+f.Name+"="+f.Value.String())
		}
	})
	cmd := exec.CommandContext(t.Context(), os.Args[0], args...)
	cmd.Env = append(os.Environ(), isolatedEnv+"="+t.Name(), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin", "GORACE=atexit_sleep_ms=0")
	cmd.SysProcAttr = isolation(t)
	switch output, err := cmd.CombinedOutput(); {
	case cmd.ProcessState == nil:
		Skip(t, "this host gives no namespaces: %v", err)
	case err != nil:
		t.Fatalf("%v:\n%s", err, output)
	case strings.Contains(string(output), "--- SKIP"):
		Skip(t, "%s", output)
	default:
		t.Logf("%s", output)
	}
	return false
}

// Shell runs commands that must succeed, to set up an [Isolated] test.
func Shell(tb testing.TB, script string) {
	tb.Helper()
	if output, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		tb.Fatalf("%s: %v: %s", script, err, output)
	}
}
