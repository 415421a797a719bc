//go:build linux && !gords_portable

package verbs_test

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/verbstest"
)

func TestSurveyFindsADeviceOrSaysWhyNot(t *testing.T) {
	inventory := verbs.Survey()
	t.Logf("%+v", inventory)
	if inventory.Err == nil {
		if len(inventory.Devices) == 0 {
			t.Error("no device, and no reason")
		}
		return
	}
	_, err := verbs.System().Open(netip.MustParseAddr("192.0.2.1"))
	if !errors.Is(inventory.Err, verbs.ErrUnavailable) || err == nil || err.Error() != inventory.Err.Error() {
		t.Errorf("the survey says %q and opening says %q; want one ErrUnavailable", inventory.Err, err)
	}
}

func TestSurveyListsTheGIDOfAnAddress(t *testing.T) {
	rig := verbstest.Real(t)
	inventory := verbs.Survey()
	must(t, inventory.Err)
	for _, device := range inventory.Devices {
		for _, port := range device.Ports {
			// An InfiniBand GID says nothing of IP addresses.
			if port.Active && port.MTU >= 256 && slices.ContainsFunc(port.GIDs, func(gid verbs.GIDInfo) bool {
				return !port.Ethernet || gid.GID == rig.A && gid.Type == "RoCE v2" && gid.Interface != ""
			}) {
				return
			}
		}
	}
	t.Errorf("no active port has a GID for %v in %+v", rig.A, inventory)
}

func TestLimitOnLockedMemoryCountsUnlessItIsWaived(t *testing.T) {
	var former unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &former))
	must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 0, Max: former.Max}))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &former)) }()
	want := uint64(0)
	if unix.Mlock(mapMemory(t)) == nil {
		want = verbs.Unlimited
	}
	if got := verbs.LockableMemory(); got != want {
		t.Errorf("%d bytes may be locked, and the kernel allows %d", got, want)
	}
}
