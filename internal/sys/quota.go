package sys

import (
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// CPUQuota returns how many processors' worth of time this process may use, as it was at
// the first call, or infinity. Go does not tell: no quota takes GOMAXPROCS below 2.
func CPUQuota() float64 { return ownQuota() }

var ownQuota = sync.OnceValue(func() float64 { return cpuQuota(os.DirFS("/")) })

// cpuQuota returns the least quota of the process's cgroups, in processors, or infinity.
// A container may see its own cgroup at the root of the mount, where the walk up ends.
func cpuQuota(root fs.FS) float64 {
	read := func(elements ...string) string {
		text, _ := fs.ReadFile(root, path.Join(elements...)) // what is not there sets no limit
		return string(text)
	}
	const unified, legacy = "sys/fs/cgroup", "sys/fs/cgroup/cpu"
	least := math.Inf(1)
	for line := range strings.Lines(read("proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 {
			continue
		}
		controllers := strings.Split(fields[1], ",")
		for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
			if fields[1] == "" {
				least = min(least, parseQuota(read(unified, group, "cpu.max")))
			} else if slices.Contains(controllers, "cpu") {
				least = min(least, parseQuota(read(legacy, group, "cpu.cfs_quota_us")+read(legacy, group, "cpu.cfs_period_us")))
			}
			if group == "/" {
				break
			}
		}
	}
	return least
}

// parseQuota reads a run time and its period. No limit is written as max or -1.
func parseQuota(text string) float64 {
	fields := strings.Fields(text)
	if len(fields) != 2 {
		return math.Inf(1)
	}
	quota, quotaErr := strconv.ParseUint(fields[0], 10, 64)
	period, periodErr := strconv.ParseUint(fields[1], 10, 64)
	if quotaErr != nil || periodErr != nil || period == 0 {
		return math.Inf(1)
	}
	return float64(quota) / float64(period)
}
