package examples

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// The examples are built as a user's code would be: from another module, where
// internal packages are out of reach.
func TestExamplesBuildInAnotherModule(t *testing.T) {
	root, err := filepath.Abs("..")
	if err != nil {
		t.Fatal(err)
	}
	module := t.TempDir()
	sources, err := filepath.Glob("*/*.go")
	if err != nil {
		t.Fatal(err)
	}
	programs := map[string]bool{}
	for _, source := range sources {
		if !strings.HasSuffix(source, "_test.go") {
			programs[filepath.Dir(source)] = true
			copyFile(t, source, filepath.Join(module, source))
		}
	}
	// Taking over the versions of the dependencies keeps the build offline.
	copyFile(t, "../go.mod", filepath.Join(module, "go.mod"))
	copyFile(t, "../go.sum", filepath.Join(module, "go.sum"))
	goTool := func(t *testing.T, cgo string, args ...string) {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Dir = module
		cmd.Env = append(os.Environ(), "CGO_ENABLED="+cgo, "GOPROXY=off", "GOWORK=off")
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", cmd, err, output)
		}
	}
	goTool(t, "0", "mod", "edit", "-module=example.com/user",
		"-require=github.com/gords/gords@v0.0.0", "-replace=github.com/gords/gords="+root)

	for _, cgo := range []string{"0", "1"} {
		t.Run("CGO_ENABLED="+cgo, func(t *testing.T) {
			if _, err := exec.LookPath("cc"); cgo == "1" && err != nil {
				testnet.Skip(t, "cgo needs a C compiler: %v", err)
			}
			bin := t.TempDir()
			goTool(t, cgo, "build", "-buildvcs=false", "-o", bin, "./...")
			if built, err := os.ReadDir(bin); err != nil || len(built) == 0 || len(built) != len(programs) {
				t.Errorf("built %v of the programs %v: %v", built, programs, err)
			}
		})
	}
}

func copyFile(t *testing.T, from, to string) {
	t.Helper()
	content, err := os.ReadFile(from)
	if err == nil {
		err = os.MkdirAll(filepath.Dir(to), 0o755)
	}
	if err == nil {
		err = os.WriteFile(to, content, 0o644)
	}
	if err != nil {
		t.Fatal(err)
	}
}
