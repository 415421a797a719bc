//go:build linux && !gords_portable

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// workspace is the checkout, and the programs built from it for the guests.
type workspace struct{ root, programs string }

func newWorkspace(ctx context.Context) (workspace, error) {
	root, err := exec.CommandContext(ctx, "go", "list", "-f", "{{.Dir}}", "-m", "github.com/gords/gords").Output()
	if err != nil {
		return workspace{}, fmt.Errorf("find the checkout (run this from inside it): %w", err)
	}
	programs, err := os.MkdirTemp("", "gords-programs-")
	return workspace{strings.TrimSpace(string(root)), programs}, err
}

// build compiles the commands, and the tests of each package as NAME.test.
func (w workspace) build(ctx context.Context, packages []string) error {
	into := w.programs + string(filepath.Separator)
	if commands, _ := filepath.Glob(filepath.Join(w.root, "cmd", "*")); len(commands) > 0 {
		if err := w.goTool(ctx, "build", "-o", into, "./cmd/..."); err != nil {
			return err
		}
	}
	if len(packages) == 0 {
		return nil
	}
	return w.goTool(ctx, append([]string{"test", "-c", "-vet=off", "-o", into}, packages...)...)
}

// prepare runs the test that a step has for the host, if it has one.
func (w workspace) prepare(ctx context.Context, s step) error {
	if s.prepare == "" {
		return nil
	}
	cmd := exec.CommandContext(ctx, filepath.Join(w.programs, filepath.Base(s.pkg)+".test"), "-test.run", s.prepare)
	cmd.Dir, cmd.Env = filepath.Join(w.root, s.pkg), append(os.Environ(), "GORDS_REQUIRE=all", "GORDS_PREPARE="+w.programs)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("prepare the step %s: %w\n%s", s.name, err, output)
	}
	return nil
}

func (w workspace) goTool(ctx context.Context, args ...string) error {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = w.root, os.Stderr, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("go %s: %w", strings.Join(args, " "), err)
	}
	return nil
}

func (w workspace) remove() { _ = os.RemoveAll(w.programs) }
