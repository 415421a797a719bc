package sim

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gords/gords/internal/testnet"
)

const sabotageEnv = "GORDS_SABOTAGE"

// sabotages are bugs that the checker must catch. Each is a statement at the top
// of a method, in a copy of its package that exists only for this test.
var sabotages = []struct {
	name, folder, method, statement string
	rule                            string // that must be broken
}{
	{"DuplicateFilter", "../sequence", "Receiver.Accept", "mayRepeat = false", "once"},
	{"EarlyAcknowledgement", "../sendq", "Queue.Acknowledge", "ack = q.started", "silent loss"},
	{"NoAcknowledgement", "../path", "link.receiveAck", "return", "drain"},
	{"CongestionWakeUp", "../../../cong", "Waiters.Wake", "return", "drain"},
	{"Refusals", "../sequence", "Receiver.Reject", "if reason == Refused { return }", "silent loss"},
	{"RefusalsOnNewLink", "../sequence", "Receiver.Relink", "return", "silent loss"},
	{"RestartDetection", "../sendq", "Queue.Restart", "return", "once"},
	{"OrderAfterDeferral", "../path", "link.deferPort", "defer l.deferred.Set(port, false)", "order"},
	{"Revocation", "../path", "input.Return", "return", "memory"},
	{"ReturnOfLocalMemory", "../path", "output.Return", "return", "memory"},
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
		sabotage(t, sources, s.folder, s.method, fmt.Sprintf("if sabotage == %q { %s };", s.name, s.statement))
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
			// A bug may break another rule first, so the search goes on behind such a seed.
			const maxSearches = 50
			var output []byte
			for search, seed := 0, 0; search < maxSearches; search++ {
				run := exec.CommandContext(t.Context(), binary, "-test.run=^TestPromiseHoldsUnderFaults$", "-seeds=3000")
				run.Env = append(os.Environ(), sabotageEnv+"="+s.name, fmt.Sprint(testnet.SeedEnv, "=", seed+1))
				output, _ = run.CombinedOutput() // it should fail
				if _, err := fmt.Sscanf(string(regexp.MustCompile(`seed \d+`).Find(output)), "seed %d", &seed); err != nil {
					break
				}
				if caught := regexp.MustCompile(`violation: ` + s.rule + `: .*`).Find(output); caught != nil {
					t.Logf("seed %d: %s", seed, caught)
					return
				}
			}
			t.Fatalf("no seed broke the rule %q; the output ends:\n%s", s.rule, output[max(0, len(output)-4000):])
		})
	}
}
