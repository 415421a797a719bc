//go:build linux && !gords_portable

package ib

// These tests change the host's network and devices, and so run only in the
// kernel suite's guests, where both addresses are on rxe0 over eth0.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func shell(ctx context.Context, script string) error {
	if output, err := exec.CommandContext(ctx, "sh", "-ec", script).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", script, err, output)
	}
	return nil
}

func exchange(t *testing.T, a, b *host) (near, far *end) {
	t.Helper()
	near, far = connect(t, a, b)
	must(t, near.send(frame(1, 10_000)))
	must(t, far.expect(frame(1, 10_000)))
	return near, far
}

func TestDeviceCanBeDeletedAndUsedAgain(t *testing.T) {
	rig := verbstest.Guest(t)
	for range 2 {
		a, b := startHosts(t, rig, 0)
		near, far := exchange(t, a, b)
		transfer, registration := expose(t, b, allocate(t, 1<<16), mr.RemoteRead)
		transfer.Local = [][]byte{allocate(t, 1<<16)}
		must(t, near.carryOut(t, transfer))

		deleted := make(chan error, 1)
		go func() { deleted <- shell(t.Context(), "rdma link delete rxe0") }()
		wantError(t, receive(t, a.lost), verbs.ErrRemoved)
		wantError(t, receive(t, b.lost), verbs.ErrRemoved)
		must(t, errors.Join(near.Close(), far.Close(), registration.Close(), a.Close(), b.Close()))
		// The command returns only once this process has let go of the device.
		must(t, receive(t, deleted))

		_, err := Listen(Config{Addr: rig.A}, newHost())
		wantError(t, err, verbs.ErrUnavailable)
		must(t, shell(t.Context(), "soft-roce"))
	}
	a, b := startHosts(t, rig, 0)
	exchange(t, a, b)
}

func gidIndex(rig verbstest.Rig) int {
	for _, gid := range verbs.Survey().Devices[0].Ports[0].GIDs {
		if gid.GID == rig.B {
			return gid.Index
		}
	}
	return -1
}

func TestLinksResumeWhenTheAddressMovesInTheGIDTable(t *testing.T) {
	rig := verbstest.Guest(t)
	a, b := startHosts(t, rig, 0)
	near, far := exchange(t, a, b)
	must(t, errors.Join(near.Close(), far.Close()))
	before := gidIndex(rig)
	must(t, shell(t.Context(), fmt.Sprintf("ip addr del %v/24 dev eth0", rig.B)))
	testnet.WaitFor(t, "the GID to go", func() bool { return gidIndex(rig) < 0 })
	if _, err := b.Dial(patiently(t), routeTo(rig.A), 0); err == nil {
		t.Error("dialled from an address that is gone")
	}
	t.Cleanup(func() { must(t, shell(context.Background(), "ip addr del 192.0.2.222/24 dev eth0")) })
	must(t, shell(t.Context(), fmt.Sprintf("ip addr add 192.0.2.222/24 dev eth0; ip addr add %v/24 dev eth0", rig.B)))
	testnet.WaitFor(t, "the GID to return", func() bool { return gidIndex(rig) >= 0 })
	if gidIndex(rig) == before {
		t.Fatalf("the GID is still at index %d", before)
	}
	exchange(t, a, b)
	if near, _ = exchange(t, b, a); near.State().LocalGID.Unmap() != rig.B {
		t.Errorf("the link uses GID %v", near.State().LocalGID)
	}
}

func TestLockedMemoryErrorGivesTheLimitOfThisProcess(t *testing.T) {
	rig := verbstest.Guest(t)
	const child = "GORDS_TEST_LOCKED_MEMORY"
	if os.Getenv(child) != "" {
		must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 65536, Max: 65536}))
		_, err := Listen(Config{Addr: rig.A}, newHost())
		wantError(t, err, unix.ENOMEM, "register 91136 bytes", "may lock 65536 bytes", "service manager")
		return
	}
	command := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
	command.Env = append(os.Environ(), child+"=1")
	command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	if output, err := command.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS") {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestSubprocessGetsNoDescriptorAndDisturbsNoLink(t *testing.T) {
	a, b := startHosts(t, verbstest.Guest(t), 0)
	near, far := exchange(t, a, b)
	output, err := exec.CommandContext(t.Context(), "ls", "-l", "/proc/self/fd").Output()
	if must(t, err); strings.Contains(string(output), "infiniband") {
		t.Errorf("the child holds:\n%s", output)
	}
	must(t, far.send(frame(2, 10_000)))
	must(t, near.expect(frame(2, 10_000)))
}
