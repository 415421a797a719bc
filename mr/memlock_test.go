//go:build linux && !gords_portable

package mr

import (
	"fmt"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestLackOfLockedMemoryNamesThisProcessLimit(t *testing.T) {
	var former unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &former); err != nil {
		t.Fatal(err)
	}
	lower := unix.Rlimit{Cur: min(former.Cur, 65536), Max: former.Max}
	if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &lower); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &former) })

	table, device := onDevice(t, Config{})
	device.maxBytes = 65536
	_, err := table.Register(1, make([]byte, 100_000), RemoteRead, false)
	wantError(t, err, syscall.ENOMEM, "register 100000 bytes")
	wantError(t, err, syscall.ENOMEM, fmt.Sprintf("limited to %d; raise ulimit -l", lower.Cur))
	if pool := total(table); pool.Limit != defaultLimit || pool.Bytes != 0 || device.held() != 0 {
		t.Errorf("pool %+v and %d keys after a failure", pool, device.held())
	}
}
