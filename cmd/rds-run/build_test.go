//go:build linux && !gords_portable

package main

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// build is a way to compile the C program of the cases, and to run it.
type build struct {
	name  string
	flags []string
	// compile returns the program's path.
	compile func() (string, error)
	// preloads says that rds-run is to preload the library.
	preloads bool
}

var (
	static    = newBuild("static", false, "-static")
	preloaded = newBuild("preloaded", true)
	// This one has the library linked in, since rds-run's own processes load a preloaded one too.
	sanitized = newBuild("sanitized", false, append(librarySources(), "-fsanitize=address,undefined", "-fno-sanitize-recover=all")...)
)

func librarySources() []string {
	sources, _ := filepath.Glob("../internal/run/preload/library/*.c") // the pattern is valid
	return sources
}

func newBuild(name string, preloads bool, flags ...string) build {
	return build{name, flags, makeOnce("conformance-"+name, func(_, path string) error {
		return tool("gcc", append(flags, "-pthread", "-o", path, "testdata/conformance.c")...)
	}), preloads}
}

// makeOnce returns a function that returns the path of a file. It makes that file in a
// folder, unless the host of the kernel suite has put it beside the test binary.
func makeOnce(file string, create func(folder, path string) error) func() (string, error) {
	return sync.OnceValues(func() (string, error) {
		binary, _ := os.Executable() // without it, nothing is found
		prepared := filepath.Join(filepath.Dir(binary), file)
		if _, err := os.Stat(prepared); err == nil {
			return prepared, nil
		}
		into := cmp.Or(os.Getenv("GORDS_PREPARE"), folder)
		path := filepath.Join(into, file)
		return path, create(into, path)
	})
}

// The kernel suite runs this on the host, so that its guests need not compile.
func TestProgramsCompile(t *testing.T) {
	t.Parallel()
	preloadFlag(t)
	static.path(t)
	preloaded.path(t)
}

func tool(name string, args ...string) error {
	if output, err := exec.Command(name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, output)
	}
	return nil
}

func need(t testing.TB, tools ...string) {
	t.Helper()
	for _, name := range tools {
		if _, err := exec.LookPath(name); err != nil {
			testnet.Skip(t, "it needs %s", name)
		}
	}
}

// checkCompiled skips the test if gcc fails on any program with these flags, as it does
// without the static C library or the sanitizers, which many systems package apart.
func checkCompiled(t testing.TB, err error, flags ...string) {
	t.Helper()
	if err == nil {
		return
	}
	flags = slices.DeleteFunc(slices.Clone(flags), func(flag string) bool { return filepath.Ext(flag) == ".c" })
	if lack := tool("gcc", append(flags, "-o", filepath.Join(t.TempDir(), "empty"), "testdata/empty.c")...); lack != nil {
		testnet.Skip(t, "it needs a gcc that links with %q: %v", flags, lack)
	}
	t.Fatal(err)
}

var installLibrary = makeOnce("lib/gords/librds-run.so", func(folder, _ string) error {
	return tool("make", "-C", "../..", "install-library", "DESTDIR=", "PREFIX="+folder)
})

// preloadFlag returns the flag with which rds-run preloads the library.
func preloadFlag(t testing.TB) string {
	t.Helper()
	need(t, "gcc", "make")
	path, err := installLibrary()
	checkCompiled(t, err)
	return "--preload=" + path
}

func (b build) path(t testing.TB) string {
	t.Helper()
	need(t, "gcc")
	path, err := b.compile()
	checkCompiled(t, err, b.flags...)
	return path
}

// command returns the command line of a case.
func (b build) command(t testing.TB, name string, addresses []netip.Addr) []string {
	t.Helper()
	return []string{b.path(t), name, addresses[0].String(), addresses[1].String(), addresses[2].String(), "::1"}
}

// arguments returns those with which rds-run runs a case.
func (b build) arguments(t testing.TB, name string, addresses []netip.Addr, flags ...string) []string {
	t.Helper()
	if b.preloads {
		flags = append([]string{preloadFlag(t)}, flags...)
	}
	return append(flags[:len(flags):len(flags)], b.command(t, name, addresses)...)
}
