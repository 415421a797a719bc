//go:build linux && !gords_portable

package info

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gords/gords/internal/control"
)

// Process is what /proc tells about a pid. It is the zero value for a process
// that we may not see.
type Process struct {
	Comm string `json:"comm"`
	// Stopped means stopped by a signal such as SIGSTOP.
	Stopped bool `json:"stopped"`
}

func (p Process) describe(pid int) string {
	if pid == 0 {
		return "a process that is hidden from here"
	}
	return fmt.Sprintf("pid %d (%s)", pid, cmp.Or(p.Comm, "?"))
}

func readProcess(pid int) Process {
	if !control.OwnsProc() { // the pid would be another process's there
		return Process{}
	}
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	return parseStat(string(stat))
}

// parseStat reads "pid (comm) state ...", where comm may hold any byte.
func parseStat(stat string) Process {
	first, last := strings.IndexByte(stat, '('), strings.LastIndexByte(stat, ')')
	if first < 0 || last < first {
		return Process{}
	}
	return Process{Comm: stat[first+1 : last], Stopped: strings.HasPrefix(stat[last:], ") T")}
}

// processes reads each process once for a report.
type processes map[int]Process

func (known processes) get(pid int) Process {
	p, ok := known[pid]
	if !ok {
		p = readProcess(pid)
		known[pid] = p
	}
	return p
}

// socketHolders returns a pid for the inode of each socket that we may see.
func socketHolders() map[uint64]int {
	holders := map[uint64]int{}
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*") // the pattern is valid
	for _, path := range descriptors {
		target, _ := os.Readlink(path) // it may have been closed since
		if number, ok := strings.CutPrefix(target, "socket:["); ok {
			inode, _ := strconv.ParseUint(strings.TrimSuffix(number, "]"), 10, 64)
			holders[inode], _ = strconv.Atoi(strings.Split(path, "/")[2])
		}
	}
	return holders
}
