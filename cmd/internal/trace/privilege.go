//go:build linux && !gords_portable

package trace

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// capabilities is a set of capabilities, one bit each.
type capabilities uint64

func effectiveCapabilities() (capabilities, error) {
	var data [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0]); err != nil {
		return 0, fmt.Errorf("read this process's capabilities: %w", err)
	}
	return capabilities(data[1].Effective)<<32 | capabilities(data[0].Effective), nil
}

func (c capabilities) has(capability int) bool { return c&(1<<capability) != 0 }

// check names what c lacks for loading our programs.
func (c capabilities) check() error {
	var missing []string
	if !c.has(unix.CAP_BPF) {
		missing = append(missing, "CAP_BPF")
	}
	if !c.has(unix.CAP_PERFMON) {
		missing = append(missing, "CAP_PERFMON")
	}
	if missing == nil || c.has(unix.CAP_SYS_ADMIN) {
		return nil
	}
	return fmt.Errorf("tracing needs %s, which this process lacks; run it as root, or "+
		"`setcap cap_bpf,cap_perfmon+ep` on the program: %w", strings.Join(missing, " and "), unix.EPERM)
}

// explain adds the likely cause to a refusal that check did not foresee.
func (c capabilities) explain(err error) error {
	var errno unix.Errno
	switch {
	case !errors.As(err, &errno) || errno != unix.EPERM && errno != unix.EACCES:
		return err
	case errno == unix.EACCES && !c.has(unix.CAP_SYS_ADMIN):
		return fmt.Errorf("this needs CAP_SYS_ADMIN, or kernel.perf_event_paranoid at 2 or less: %w", errno)
	default:
		return fmt.Errorf("the capabilities must be the host's and not a user namespace's, and neither seccomp "+
			"nor kernel lockdown may forbid eBPF; run it as root on the host: %w", errno)
	}
}
