//go:build linux && !gords_portable

package control

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
)

// Process identifies a process in terms that hold in every PID namespace.
type Process struct {
	// InnerPID is the pid that the process itself sees.
	InnerPID int `json:"inner_pid"`
	// Started is in clock ticks since boot.
	Started uint64 `json:"started_ticks"`
}

// Owners holds the process behind each attached port, as it described itself.
type Owners map[uint16]Process

var ownProcess = sync.OnceValue(func() Process {
	p, _ := readProcess("self")
	return p
})

// readProcess also reports whether the process is in a PID namespace below that of /proc.
func readProcess(pid string) (p Process, nested bool) {
	const startedField = 19 // after the command's name
	status, _ := os.ReadFile("/proc/" + pid + "/status")
	stat, _ := os.ReadFile("/proc/" + pid + "/stat")
	_, line, _ := strings.Cut(string(status), "\nNSpid:")
	line, _, _ = strings.Cut(line, "\n")
	pids, fields := strings.Fields(line), strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(pids) == 0 || len(fields) <= startedField {
		return Process{}, false
	}
	p.InnerPID, _ = strconv.Atoi(pids[len(pids)-1])
	p.Started, _ = strconv.ParseUint(fields[startedField], 10, 64)
	return p, len(pids) > 1
}

// OwnsProc reports whether /proc goes by the pids of this process's namespace.
func OwnsProc() bool {
	self, _ := os.Readlink("/proc/self")
	return self == strconv.Itoa(os.Getpid())
}

// PIDs turns the pids in nodes' snapshots into those of the caller's namespace.
// The zero value is ready. It remembers what it reads, so it serves one report.
type PIDs struct{ visible map[Process]int }

// Of returns a function that translates the pid that node gives for a port. Its
// result is 0 for a process that cannot be seen from here.
func (t *PIDs) Of(node Node, owners Owners) func(port uint16, pid int) int {
	own, nested := readProcess(strconv.Itoa(node.PID))
	foreign := node.PID == 0 || nested && OwnsProc()
	return func(port uint16, pid int) int {
		switch owner, attached := owners[port]; {
		case !foreign && pid != 0:
			return pid
		case attached:
			return t.find(owner)
		case pid != 0 && pid == own.InnerPID:
			return node.PID
		}
		return 0
	}
}

func (t *PIDs) find(p Process) int {
	if t.visible == nil && OwnsProc() {
		t.visible = map[Process]int{}
		dirs, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
		for _, dir := range dirs {
			process, _ := readProcess(filepath.Base(dir))
			pid, _ := strconv.Atoi(filepath.Base(dir))
			if _, ambiguous := t.visible[process]; ambiguous {
				pid = 0
			}
			t.visible[process] = pid
		}
	}
	return t.visible[p]
}
