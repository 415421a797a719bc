//go:build linux && !gords_portable

package main

import (
	"bytes"
	"fmt"
	"os"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// residentKiB returns a process's peak of resident memory, and the part of today's that is shared.
func residentKiB(t *testing.T, pid int) (peak, shared int) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	check(t, err)
	for name, value := range map[string]*int{"VmHWM:": &peak, "RssShmem:": &shared} {
		_, rest, _ := bytes.Cut(status, []byte(name))
		_, err := fmt.Sscan(string(rest), value)
		check(t, err)
	}
	return peak, shared
}

func TestLargeOperationsTakeNoMemoryInProportion(t *testing.T) {
	t.Parallel()
	const regionSize, size, mostKiB = 1 << 30, 64 << 20, 32 << 10
	ips := testnet.Addrs(t, 2)
	daemons := []*process{startDaemon(t, ips[0]), startDaemon(t, ips[1])}
	owner, initiator := listen(t, ips[0], 0), listen(t, ips[1], 0)
	var buffers [2][]byte
	for i, size := range []int{regionSize, size} {
		buf, err := rds.Alloc(size)
		check(t, err)
		t.Cleanup(func() { check(t, rds.Free(buf)) })
		buffers[i] = buf
	}
	farEnd, local := buffers[0][regionSize-size:], buffers[1]
	cookie, err := owner.Register(rds.Region{Data: buffers[0], Access: rds.RemoteRead | rds.RemoteWrite})
	check(t, err)
	idle, _ := residentKiB(t, daemons[0].Process.Pid)
	random := testnet.Rand(t)
	for op, source := range map[rds.Access][]byte{rds.RemoteWrite: local, rds.RemoteRead: farEnd} {
		for i := 0; i < size; i += 1 + random.IntN(8192) {
			source[i]++
		}
		m := rds.Message{Addr: owner.Addr(), RDMA: &rds.RDMA{Op: op, Cookie: cookie, Offset: regionSize - size, Local: [][]byte{local}}}
		check(t, initiator.SendMsg(patient(t), &m))
		if check(t, initiator.Flush(patient(t))); !bytes.Equal(local, farEnd) {
			t.Errorf("after operation %v the two sides differ", op)
		}
	}
	for _, daemon := range daemons {
		peak, shared := residentKiB(t, daemon.Process.Pid)
		extra := peak - min(shared, size>>10) - idle
		if t.Logf("rdsd took %d KiB beyond the buffer", extra); extra > mostKiB {
			t.Fail()
		}
	}
}
