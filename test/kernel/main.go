//go:build linux && !gords_portable

// Command kernel tests gords against real Linux kernels and real verbs, in
// QEMU guests. It can also run any command there. See docs/testing.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/gords/gords/test/kernel/internal/vm"
)

const usage = `Usage:
  go run ./test/kernel [flags] [STEP...]                       run the suite, or some steps of it
  go run ./test/kernel [flags] --exec SCRIPT [--peer SCRIPT]   run scripts in one guest or a pair

Guests have 192.0.2.1 and 192.0.2.2 on eth0, and the project's commands on PATH.
There, soft-roce adds an RDMA device and modprobe rds_tcp or rds_rdma loads RDS.

Steps: %s

Flags:
%s`

type options struct {
	series     []string
	steps      []string
	run        string
	count      int
	verbose    bool
	full       bool
	exec, peer string
	build      []string
	folders    []string
	emulate    bool
	cpus       int
	timeout    time.Duration
}

func parseFlags() (options, error) {
	var o options
	flags := pflag.NewFlagSet("kernel", pflag.ExitOnError)
	flags.SortFlags = false
	flags.StringSliceVarP(&o.series, "kernel", "k", nil, "kernel `series`: 6.1, 6.12, newest (default newest,6.12; all with --full; 6.12 with --exec)")
	flags.StringVar(&o.run, "run", "", "run only the tests that match this `regexp`, as go test does")
	flags.BoolVar(&o.full, "full", false, "run every test in every layout on every kernel")
	flags.IntVar(&o.count, "count", 1, "run each test this many times")
	flags.BoolVarP(&o.verbose, "verbose", "v", false, "show all output of the tests")
	flags.StringVar(&o.exec, "exec", "", "run this bash `script` in the first guest, and exit with its status")
	flags.StringVar(&o.peer, "peer", "", "with --exec, run this `script` in a second guest; both stay up until both end")
	flags.StringSliceVar(&o.build, "test-binary", nil, "with --exec, put this `package`'s tests on PATH as NAME.test")
	flags.StringSliceVar(&o.folders, "share", nil, "show the guests this `folder` too")
	flags.BoolVar(&o.emulate, "emulate", false, "emulate the CPU even where KVM works")
	flags.IntVar(&o.cpus, "cpus", 2, "CPUs of each guest")
	flags.DurationVar(&o.timeout, "timeout", 15*time.Minute, "limit for one step or script")
	flags.Usage = func() { fmt.Fprintf(os.Stderr, usage, stepNames(), flags.FlagUsages()) }
	_ = flags.Parse(os.Args[1:]) // exits on an error
	o.steps = flags.Args()
	switch {
	case o.exec == "" && (o.peer != "" || o.build != nil):
		return o, errors.New("--peer and --test-binary need --exec")
	case o.exec != "" && (len(o.steps) > 0 || len(o.series) > 1):
		return o, errors.New("--exec takes one kernel series and no steps; put its script in quotes")
	case len(o.series) == 0 && o.exec != "":
		o.series = []string{"6.12"}
	case len(o.series) == 0 && o.full:
		o.series = []string{"6.1", vm.Newest, "6.12"}
	case len(o.series) == 0:
		o.series = []string{vm.Newest, "6.12"}
	}
	for i, folder := range o.folders {
		var err error
		if o.folders[i], err = filepath.Abs(folder); err != nil {
			return o, err
		}
	}
	return o, nil
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	status, err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "kernel:", err)
		status = 2
	}
	os.Exit(status)
}

func run(ctx context.Context) (status int, err error) {
	o, err := parseFlags()
	if err != nil {
		return 0, err
	}
	if err := vm.CheckHost(); err != nil {
		return 0, err
	}
	var kernels []vm.Kernel
	for _, series := range o.series {
		k, err := vm.Fetch(ctx, series, os.Stderr)
		if err != nil {
			return 0, err
		}
		kernels = append(kernels, k)
	}
	o.emulate = o.emulate || !vm.KVMWorks(ctx, kernels[0])
	w, err := newWorkspace(ctx)
	if err != nil {
		return 0, err
	}
	defer w.remove()
	if o.exec != "" {
		return runScripts(ctx, o, w, kernels[0])
	}
	return runSuite(ctx, o, w, kernels)
}

func (o options) guests(w workspace, k vm.Kernel, pair bool) vm.Options {
	return vm.Options{
		Kernel: k, Pair: pair, Programs: w.programs, Folders: append([]string{w.root}, o.folders...),
		Emulate: o.emulate, CPUs: o.cpus,
	}
}

// runScripts serves --exec, and returns the worse of the exit statuses.
func runScripts(ctx context.Context, o options, w workspace, k vm.Kernel) (int, error) {
	if err := w.build(ctx, o.build); err != nil {
		return 0, err
	}
	cluster, err := vm.Boot(ctx, o.guests(w, k, o.peer != ""))
	if err != nil {
		return 0, err
	}
	defer cluster.Close()
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	var (
		running  sync.WaitGroup
		statuses [2]int
		errs     [2]error
	)
	for i, guest := range cluster.Guests {
		script, prefix := o.exec, ""
		if i > 0 {
			script, prefix = o.peer, "peer| "
		}
		running.Go(func() {
			statuses[i], errs[i] = guest.Run(ctx, "cd "+vm.Quote(w.root)+"\n"+script, func(line string) { fmt.Println(prefix + line) })
		})
	}
	running.Wait()
	return max(statuses[0], statuses[1]), errors.Join(errs[:]...)
}
