package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// program returns the path of bench, rdsd or rds-stress, as built for t.
func (r *runner) program(t trial, name string) string {
	switch {
	case t.Base:
		return filepath.Join(r.scratch, "base", name)
	case name == "bench":
		return fmt.Sprintf("/proc/%d/exe", os.Getpid())
	}
	return filepath.Join(r.scratch, name)
}

// build makes the programs that the trials need. Those of base are today's benchmark on
// that commit's library, and that commit's commands.
func (r *runner) build(ctx context.Context, trials []trial, base string) error {
	var steps [][]string
	withCommands := slices.ContainsFunc(trials, func(t trial) bool { return t.needsDaemon() || t.Work == localStress })
	addCommands := func(tree, folder string) {
		if withCommands {
			steps = append(steps, []string{"go", "build", "-C", tree, "-buildvcs=false", "-o", folder + "/", "./cmd/rdsd", "./cmd/rds-stress"})
		}
	}
	addCommands("..", r.scratch)
	if base != "" {
		folder := filepath.Join(r.scratch, "base")
		tree, modfile := filepath.Join(folder, "tree"), filepath.Join(folder, "go.mod")
		steps = append(steps,
			[]string{"git", "-C", "..", "archive", "--prefix", "base/tree/", "-o", folder + ".tar", "--end-of-options", base},
			[]string{"tar", "-xf", folder + ".tar", "-C", r.scratch},
			[]string{"cp", "go.mod", "go.sum", folder},
			[]string{"go", "mod", "edit", "-replace", "github.com/gords/gords=" + tree, modfile},
			[]string{"go", "build", "-mod=mod", "-modfile", modfile, "-tags", "base", "-o", filepath.Join(folder, "bench"), "."})
		addCommands(tree, folder)
	}
	for _, step := range steps {
		if err := runCommand(exec.CommandContext(ctx, step[0], step[1:]...)); err != nil {
			return err
		}
	}
	return nil
}

func runCommand(cmd *exec.Cmd) error {
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w: %s", cmd, err, output)
	}
	return nil
}
