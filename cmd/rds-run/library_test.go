package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gords/gords/test/testnet"
)

func TestLibraryKeepsSignalsFromCallsThatDoNotWait(t *testing.T) {
	t.Parallel()
	expectTranscript(run(t, preloaded.arguments(t, "calls_under_signals", testnet.Addrs(t, 3))...), []string{"interrupted: 0"})
}

func TestLibraryComesAfterOthers(t *testing.T) {
	t.Parallel()
	flag := preloadFlag(t)
	p := underRun(t, flag, "printenv", "LD_PRELOAD")
	p.Env = append(p.Env, "LD_PRELOAD=libm.so.6")
	p.start().expect("libm.so.6:" + strings.TrimPrefix(flag, "--preload="))
	p.expectEnd(success)
}

func TestSanitizedProgramStartsBehindTheLibrary(t *testing.T) {
	t.Parallel()
	flag, program := preloadFlag(t), filepath.Join(t.TempDir(), "program")
	check(t, os.WriteFile(program+".c", []byte("int main(void) { return 0; }"), 0o644))
	check(t, tool("gcc", "-fsanitize=address", "-o", program, program+".c"))
	run(t, flag, program).expectEnd(success)
}

func TestMissingLibrary(t *testing.T) {
	t.Parallel()
	run(t, "--verbose", "true").expectEnd(success, "no library is preloaded", "make install")
	run(t, "--preload=/nowhere.so", "true").expectEnd("exit status 125", "cannot preload /nowhere.so", "no such file")
	run(t, "--preload=/a b.so", "true").expectEnd("exit status 125", "with a space")
}
