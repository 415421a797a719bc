package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// program returns the path of bench or rdsd, as built for t.
func (r *runner) program(t trial, name string) string {
	switch {
	case t.Base:
		return filepath.Join(r.programs, "base", name)
	case name == "bench":
		return fmt.Sprintf("/proc/%d/exe", os.Getpid())
	}
	return filepath.Join(r.programs, name)
}

// build makes the programs that the trials need and the folder lacks. Those of base are
// today's benchmark on that commit's library, and that commit's rdsd.
func (r *runner) build(ctx context.Context, trials []trial, base string) error {
	var steps [][]string
	addDaemon := func(tree, folder string) {
		if slices.ContainsFunc(trials, trial.needsDaemon) && !exists(filepath.Join(folder, "rdsd")) {
			steps = append(steps, []string{"go", "build", "-C", tree, "-buildvcs=false", "-o", folder + "/", "./cmd/rdsd"})
		}
	}
	addDaemon("..", r.programs)
	folder := filepath.Join(r.programs, "base")
	tree, modfile := filepath.Join(folder, "tree"), filepath.Join(folder, "go.mod")
	if base != "" && !exists(filepath.Join(folder, "bench")) {
		steps = append(steps,
			[]string{"git", "-C", "..", "archive", "--prefix", "base/tree/", "-o", folder + ".tar", "--end-of-options", base},
			[]string{"tar", "-xf", folder + ".tar", "-C", r.programs},
			[]string{"cp", "go.mod", "go.sum", folder},
			[]string{"go", "mod", "edit", "-replace", "github.com/gords/gords=" + tree, modfile},
			[]string{"go", "build", "-mod=mod", "-modfile", modfile, "-tags", "base", "-o", filepath.Join(folder, "bench"), "."})
	}
	if base != "" {
		addDaemon(tree, folder)
	}
	for _, step := range steps {
		if err := runCommand(exec.CommandContext(ctx, step[0], step[1:]...)); err != nil {
			return err
		}
	}
	return nil
}

func exists(file string) bool {
	_, err := os.Stat(file)
	return err == nil
}

func runCommand(cmd *exec.Cmd) error {
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w: %s", cmd, err, output)
	}
	return nil
}
