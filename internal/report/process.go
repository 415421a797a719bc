package report

import (
	"cmp"
	"fmt"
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

// ProcessOf reads each process once for a report.
func (r *Report) ProcessOf(pid int) Process {
	p, ok := r.Processes[pid]
	if !ok {
		p = readProcess(pid)
		r.Processes[pid] = p
	}
	return p
}
