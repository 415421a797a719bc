// Package layers checks that the folders show the design, and that imports point down.
package layers

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/gords/gords/"

// layers lists the shipped folders from the top down. A package imports only from
// lower layers. A name that ends in a slash stands for all packages within it, which
// may import each other.
var layers = [][]string{
	{"cmd/"},
	{"call", "stream", "metrics"},
	{"internal/exporter"},
	{"internal/session", "internal/report"},
	{"rds"},
	{"internal/attach/client", "internal/attach/server"},
	{"internal/attach/direct"},
	{"internal/attach/shm"},
	{"internal/core/engine"},
	{"internal/core/peer"},
	{"internal/core/path"},
	{"internal/core/protocol/gords", "internal/core/protocol/linux"},
	{"internal/core/protocol"},
	{"internal/core/inbox", "internal/core/sendq"},
	{"internal/core/presence"},
	{"internal/core/account"},
	{"internal/core/shard", "rds/tcp", "rds/ib"},
	{"internal/core/poll", "internal/core/pace", "internal/core/deadline", "internal/core/stats", "internal/memory/"},
	{"internal/core/transport", "internal/core/endpoint"},
	{"internal/core/wire", "internal/core/sequence"},
	{"internal/verbs/", "internal/control", "internal/afrds", "internal/hostaddr", "internal/logqueue"},
	{"mr", "cong", "ext"},
	{"internal/syserr", "internal/core/wait", "internal/core/snapshot"},
	{"internal/core/address", "internal/sys", "internal/version"},
}

// unshipped folders may import anything, and no shipped package imports them.
var unshipped = []string{"test/", "examples/"}

func covers(name, folder string) bool {
	return name == folder || strings.HasSuffix(name, "/") && strings.HasPrefix(folder+"/", name)
}

// place returns the first layer that covers a folder, and the name that does.
func place(folder string) (layer int, name string, found bool) {
	for layer, names := range layers {
		for _, name := range names {
			if covers(name, folder) {
				return layer, name, true
			}
		}
	}
	return 0, "", false
}

func TestImportsPointDown(t *testing.T) {
	listing, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(listing)) {
		paths := strings.Fields(line)
		from := strings.TrimPrefix(paths[0], module)
		if slices.ContainsFunc(unshipped, func(name string) bool { return covers(name, from) }) {
			continue
		}
		fromLayer, fromName, found := place(from)
		if !found {
			t.Errorf("%s is in no layer", from)
			continue
		}
		for _, path := range paths[1:] {
			to, ours := strings.CutPrefix(path, module)
			if !ours {
				continue
			}
			toLayer, toName, found := place(to)
			if !found || toLayer <= fromLayer && toName != fromName {
				t.Errorf("%s imports %s, which is not below it", from, to)
			}
		}
	}
}

func TestOnlyPackageMetricsLinksPrometheus(t *testing.T) {
	for packages, want := range map[string]bool{"rds call stream": false, "metrics": true} {
		args := []string{"list", "-deps"}
		for name := range strings.FieldsSeq(packages) {
			args = append(args, module+name)
		}
		listing, err := exec.CommandContext(t.Context(), "go", args...).Output()
		if got := strings.Contains(string(listing), "github.com/prometheus/"); err != nil || got != want {
			t.Errorf("%s: links Prometheus: %v, want %v (%v)", packages, got, want, err)
		}
	}
}
