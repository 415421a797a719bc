package mr

import (
	"fmt"
	"math"
	"os"
	"strings"

	"github.com/gords/gords/internal/sys"
)

// lockedMemory is the limit that this process really has, whatever its user's
// shell says, and what devices have pinned against it.
type lockedMemory struct{ limit, pinned uint64 }

func readLockedMemory() lockedMemory {
	// Without /proc the amount stays zero, which only makes a message vaguer.
	status, _ := os.ReadFile("/proc/self/status")
	_, line, _ := strings.Cut(string(status), "\nVmPin:")
	var kilobytes uint64
	_, _ = fmt.Sscan(line, &kilobytes)
	return lockedMemory{limit: sys.LockedMemoryLimit(), pinned: kilobytes << 10}
}

// exhausted reports whether the limit leaves no room for a page. A process that
// is past its limit has the privilege to ignore it.
func (m lockedMemory) exhausted() bool {
	return m.pinned <= m.limit && m.limit-m.pinned < uint64(os.Getpagesize())
}

func (m lockedMemory) String() string {
	if m.limit == math.MaxUint64 {
		return fmt.Sprintf("this process has pinned %d bytes and its locked memory is unlimited", m.pinned)
	}
	return fmt.Sprintf("this process has pinned %d bytes and its locked memory is limited to %d", m.pinned, m.limit)
}
