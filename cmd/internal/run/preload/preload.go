//go:build linux && !gords_portable

// Package preload is the supervisor's side of the C library that rds-run preloads.
// The library is in the folder library, whose layout.h is generated from this package.
//
// The library is only a short cut. Whatever it does not take goes to the supervisor,
// as all calls of a static program do.
package preload

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

//go:generate go test -run TestHeader -update

const (
	// Exempt in the high half of a call's first argument has the filter let it
	// through. The kernel takes only the low half of a descriptor.
	Exempt = 0x52445321

	// The peer of the program's end of a socket has an abstract name, by which the
	// library knows it: NamePrefix, and IDSize random characters.
	NamePrefix = "gords-rds-run-"
	IDSize     = 16

	// New sockets get numbers from this range, which select can still take.
	FirstReserved = 800
	LastReserved  = 1023
)

// Installed returns where make install puts the library for this executable.
func Installed() string {
	self, _ := os.Executable() // without it, Enable finds nothing
	return filepath.Join(self, "../../lib/gords/librds-run.so")
}

// Enable has the programs that this process starts load the library at path. It comes
// after other preloaded libraries, since it does not pass calls on sockets to the next.
func Enable(path string) error {
	path, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	if strings.ContainsAny(path, " :$") {
		return fmt.Errorf("the loader cannot take a path with a space, colon or dollar sign: %q", path)
	}
	library, err := elf.Open(path)
	if err != nil {
		return fmt.Errorf("open a shared library: %w", err)
	}
	defer library.Close()
	if library.Type != elf.ET_DYN {
		return fmt.Errorf("%s is no shared library", path)
	}
	const variable = "LD_PRELOAD"
	return os.Setenv(variable, strings.TrimPrefix(os.Getenv(variable)+":"+path, ":"))
}
