package sim

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gords/gords/test/testnet"
)

const sabotageEnv = "GORDS_SABOTAGE"

// patch is a statement at the top of a method, in a copy of its package that exists
// only for this test.
type patch struct{ folder, method, statement string }

// forgetfulSender takes nothing for acknowledged when a link comes up.
var forgetfulSender = patch{"../../internal/core/path", "link.classify", "if h.Flags == wire.FlagMap && wire.Op(h.Ext[0]) == wire.OpSync { h.Ack = 0 }"}

// sabotages are bugs that the checker must catch, with the start of what it must say.
var sabotages = []struct {
	name, violation string
	patches         []patch
}{
	{"DuplicateFilter", "once:", []patch{{"../../internal/core/sequence", "Receiver.Accept", "mayRepeat = false"}}},
	{"EarlyAcknowledgement", "silent loss:", []patch{{"../../internal/core/sendq", "Queue.Acknowledge", "ack = q.started"}}},
	{"NoAcknowledgement", "drain:", []patch{{"../../internal/core/path", "link.Acknowledged", "return"}}},
	{"CongestionWakeUp", "drain:", []patch{{"../../cong", "Waiters.Wake", "return"}}},
	{"Refusals", "silent loss:", []patch{{"../../internal/core/sequence", "Receiver.Reject", "if reason == Refused { return }"}}},
	{"RefusalsOnNewLink", "silent loss:", []patch{{"../../internal/core/sequence", "Receiver.Relink", "return"}}},
	{"RestartDetection", "once:", []patch{{"../../internal/core/sendq", "Queue.Restart", "return"}}},
	{"OrderAfterDeferral", "order:", []patch{{"../../internal/core/protocol/gords", "session.deferPort", "defer s.Received.Deferred.Set(port, false)"}}},
	{"Revocation", "memory:", []patch{{"../../internal/core/path", "input.Return", "return"}}},
	{"ReturnOfLocalMemory", "memory:", []patch{{"../../internal/core/path", "output.Return", "return"}}},
	{"ReturnOfPayload", "whole: .*borrowed", []patch{{"../../internal/core/path", "output.Return", "return"}}},

	{"RoomOfDeadPeers", "progress:", []patch{{"../../internal/core/account", "Share.SetStuck", "return"}}},
	{"CongestionOfAnotherPort", "progress:", []patch{{"../../internal/core/sendq", "Queue.HoldsBack", "if q.Congestion.Len() > 0 { return true }"}}},
	{"RequestLostWithItsLink", "(drain|progress):", []patch{{"../../internal/core/sendq", "Queue.forgetGrant", "if !q.linked { return }"}}},
	{"Fragments", "whole:", []patch{{"../../internal/core/path", "link.beginTail", "clear(l.reader.fragments.whole.Bytes()[:l.reader.fragments.got])"}}},
	{"Pieces", "memory:", []patch{{"../../internal/core/sendq", "Operation.appendLocal", "offset = 0"}}},

	{"NoExpiry", `expiry: .* after \d.* arrived`, []patch{{"../../internal/core/sendq", "Queue.Expire", "return 0"}}},
	{"NoExpiryTimer", "expiry: .* still waits", []patch{{"../../internal/core/path", "Path.scheduleAt", "return"}}},
	{"EarlyExpiry", "needless failure: .*expired.* no cause", []patch{{"../../internal/core/sendq", "Queue.Expire", "now += time.Millisecond"}}},
	{"ExpiryAfterLeaving", "needless failure: .* arrived, .*expired", []patch{{"../../internal/core/sendq", "Queue.number", "defer q.watchExpiry(e)"}}},

	{"NewsOfLoss", "news: .* was not told", []patch{{"../../internal/core/presence", "Presence.Tell", "if news == endpoint.Down { return }"}}},
	{"NewsOfReturn", "news: to .* is down", []patch{{"../../internal/core/presence", "Presence.Tell", "if news == endpoint.Up && p.state != 0 { return }"}}},
	{"NewsOfRestart", "news: .* no restart", []patch{{"../../internal/core/account", "Account.Tell", "if news == endpoint.Restarted { return }"}}},

	{"ReplyByAddress", "reply:", []patch{{"../../internal/core/peer", "Table.AddFlow",
		"for _, p := range t.all() { if p.isClient() && p.addr == f.To.IP && p.locked(func(p *Peer) { err = p.addFlow(f) }) { return &p.presence, err } }"}}},
	{"ClientByAddress", "takeover:", []patch{{"../../internal/core/peer", "Table.peerOf",
		"for _, p := range t.list { if n.fromClient && p.isClient() && p.addr == n.Link.Peer() { return p } }"}}},
	{"ClientLostWithItsLink", "needless failure: .*client gone", []patch{{"../../internal/core/peer", "Peer.reviewClient", "if !p.linked() { p.dismiss(); return }"}}},

	{"NoReplay", "needless failure: .*dropped", []patch{{"../../internal/core/sendq", "Queue.Unlink", "q.rules.OwnerRDMA = false"}}},
	{"RepeatedWrite", "once: .*write .* carried out again", []patch{forgetfulSender}},
	{"RepeatAfterKeyIsSpent", "once: .*use-once true.* carried out again", []patch{forgetfulSender, {"../../internal/memory/lease", "Regions.Spend", "return nil"}}},
	{"ReadAfterItsDatagram", "memory: .*read .* wrong bytes", []patch{{"../../internal/core/sendq", "Operation.finished", "return !op.Silent && op.issued == op.Size"}}},
	{"RepeatedAtomic", "once: .* applied again", []patch{{"../../internal/core/path", "link.receiveAtomic", "if c.Seq <= l.path.rx.Last() { l.path.applyAtomic(c, o) }"}}},
	{"ResultOfAtomic", "atomic:", []patch{{"../../internal/core/sequence", "Receiver.Answer", "value = 0"}}},
}

// sabotagedBinary builds this package's tests with all sabotages in place, of
// which the environment turns one on.
func sabotagedBinary(t *testing.T) string {
	t.Helper()
	goTool, err := exec.LookPath("go")
	if err != nil {
		testnet.Skip(t, "the engine cannot be rebuilt: %v", err)
	}
	sources := map[string]string{}
	for _, s := range sabotages {
		for _, p := range s.patches {
			sabotage(t, sources, p.folder, p.method, fmt.Sprintf("if sabotage == %q { %s };", s.name, p.statement))
		}
	}
	folder := t.TempDir()
	write := func(name string, content []byte) string {
		path := filepath.Join(folder, name)
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	replace := map[string]string{}
	for path, source := range sources {
		replace[path] = write(fmt.Sprint(len(replace), ".go"), []byte(source))
	}
	overlay, _ := json.Marshal(map[string]map[string]string{"Replace": replace}) // strings always encode
	binary := filepath.Join(folder, "sabotaged.test")
	build := exec.CommandContext(t.Context(), goTool, "test", "-c", "-vet=off", "-overlay", write("overlay.json", overlay), "-o", binary)
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build the sabotaged engine: %v\n%s", err, output)
	}
	return binary
}

// sabotage puts code at the top of a method, in the file of sources that has it.
func sabotage(t *testing.T, sources map[string]string, folder, method, code string) {
	t.Helper()
	folder, err := filepath.Abs(folder)
	if err != nil {
		t.Fatal(err)
	}
	sources[filepath.Join(folder, "sabotage.go")] = fmt.Sprintf(
		"package %s\nimport \"os\"\nvar sabotage = os.Getenv(%q)\n", filepath.Base(folder), sabotageEnv)
	receiver, name, _ := strings.Cut(method, ".")
	head := regexp.MustCompile(`(?m)^func \(\w+ \*` + receiver + `(\[T\])?\) ` + name + `\(.*?\{`)
	paths, _ := filepath.Glob(filepath.Join(folder, "*.go")) // the pattern is well formed
	for _, path := range paths {
		source, patched := sources[path]
		if !patched {
			content, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			source = string(content)
		}
		if head.MatchString(source) {
			sources[path] = head.ReplaceAllString(source, "${0} "+code)
			return
		}
	}
	t.Fatalf("%s has no method %s any more; point the sabotage at what has replaced it", folder, method)
}

func TestCheckerCatchesSabotage(t *testing.T) {
	binary := sabotagedBinary(t)
	for _, s := range sabotages {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			// A bug may break another rule first, so the search goes on behind such a seed.
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			run := exec.CommandContext(ctx, binary, "-test.run=^TestPartsKeepThePromise$", "-test.v", "-keep-going", "-seeds=5000")
			run.Env = append(os.Environ(), sabotageEnv+"="+s.name, testnet.SeedEnv+"=1")
			var stderr strings.Builder
			run.Stderr = &stderr
			output, _ := run.StdoutPipe() // nothing else has set it
			if err := run.Start(); err != nil {
				t.Fatal(err)
			}
			caught := findViolation(output, regexp.MustCompile("violation: "+s.violation+".*"))
			stop()
			_ = run.Wait() // it has failed, or was killed
			if t.Log(caught); caught == "" {
				t.Fatalf("no seed gave the violation %q\n%.4000s", s.violation, stderr.String())
			}
		})
	}
}

// findViolation returns the first that matches in the output of a test, with its seed, or nothing.
func findViolation(output io.Reader, violation *regexp.Regexp) string {
	heading, seed := regexp.MustCompile(`seed \d+ failed:`), ""
	for lines := bufio.NewScanner(output); lines.Scan(); {
		seed = cmp.Or(heading.FindString(lines.Text()), seed)
		if found := violation.FindString(lines.Text()); found != "" {
			return seed + " " + found
		}
	}
	return ""
}
