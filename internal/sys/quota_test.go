package sys

import (
	"math"
	"testing"
	"testing/fstest"
)

func TestTheLeastQuotaCounts(t *testing.T) {
	for name, c := range map[string]struct {
		groups string
		files  map[string]string
		want   float64
	}{
		"no cgroups":    {"", nil, math.Inf(1)},
		"no limit":      {"0::/\n", map[string]string{"cpu.max": "max 100000\n"}, math.Inf(1)},
		"a container":   {"0::/\n", map[string]string{"cpu.max": "50000 100000\n"}, 0.5},
		"its pod's":     {"0::/pod/c\n", map[string]string{"pod/cpu.max": "150000 100000\n", "pod/c/cpu.max": "400000 100000\n"}, 1.5},
		"outside":       {"0::/../..\n", map[string]string{"cpu.max": "100000 100000\n"}, 1},
		"nonsense":      {"x\n0::/\n", map[string]string{"cpu.max": "1 0\n"}, math.Inf(1)},
		"v1":            {"3:cpu,cpuacct:/docker/c\n", map[string]string{"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2},
		"v1, unlimited": {"3:cpu:/\n", map[string]string{"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.Inf(1)},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.groups)}}
		for file, text := range c.files {
			root["sys/fs/cgroup/"+file] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := cpuQuota(root); got != c.want {
			t.Errorf("%s: the quota is %v, want %v", name, got, c.want)
		}
	}
}
