//go:build linux && !gords_portable && cgo

package verbs_test

// These tests change the network under a connection: with the in-process
// device's controls, and for real in a guest.

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func shell(t *testing.T, script string) {
	t.Helper()
	if output, err := exec.CommandContext(context.Background(), "sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
}

func softRig(t *testing.T) (verbstest.Rig, *softdev.Adapter) {
	fabric := verbstest.NewFabric(t)
	rig := verbstest.Rig{Provider: fabric, A: netip.MustParseAddr("192.0.2.1"), B: netip.MustParseAddr("192.0.2.2")}
	fabric.Attach(rig.B)
	return rig, fabric.Attach(rig.A)
}

// wantRerouting checks that change ends a connection, and leaves listener and keys.
func wantRerouting(t *testing.T, rig verbstest.Rig, change func()) {
	t.Helper()
	a, b := connect(t, rig)
	remote := mapMemory(t)
	region, err := b.device.Register(remote, 0, verbs.RemoteRead)
	keep(t, region, err)
	a.await(t, 1)
	change()
	expect(t, a.recvCQ, 0, verbs.Flushed)
	if !errors.Is(a.Err(), verbs.ErrRerouted) && !errors.Is(b.Err(), verbs.ErrRerouted) {
		t.Errorf("the ends have %v and %v, want ErrRerouted", a.Err(), b.Err())
	}

	redial(t, rig, a, b, 0)
	must(t, b.AllowRemoteAccess())
	remote[0] = 7
	work := a.send(1, 1, verbs.Signaled)
	work.Op, work.RemoteKey = verbs.OpRead, region.RemoteKey()
	must(t, a.PostSend([]verbs.Work{work}))
	if expect(t, a.sendCQ, 1, verbs.Success); a.memory[0] != 7 {
		t.Error("the key leads elsewhere")
	}
	select {
	case <-b.device.Removed():
		t.Error("the device counts as removed")
	default:
	}
}

// bond has addresses of its own, and a hardware address that follows its active interface.
const (
	addBond = `modprobe bonding max_bonds=0; modprobe dummy numdummies=0
ip link add bond0 type bond mode active-backup fail_over_mac active
for i in 0 1; do ip link add leg$i type dummy; ip link set leg$i master bond0; done
ip link set bond0 up; ip addr add 203.0.113.1/24 dev bond0; ip addr add 203.0.113.2/24 dev bond0
rdma link add rxe1 type rxe netdev bond0`
	deleteBond = "for name in bond0 leg0 leg1; do ip link delete $name; done"
)

// addCard gives the same addresses to an interface that is no bond.
const (
	addCard = `modprobe dummy numdummies=0; ip link add card0 type dummy
ip link set card0 up; ip addr add 203.0.113.1/24 dev card0; ip addr add 203.0.113.2/24 dev card0
rdma link add rxe1 type rxe netdev card0`
	deleteCard = "ip link delete card0"
)

func bondRig(t *testing.T) verbstest.Rig { return secondRig(t, addBond, deleteBond) }

// secondRig has a device of its own, on the interface that add makes.
func secondRig(t *testing.T, add, remove string) verbstest.Rig {
	t.Helper()
	rig := verbstest.Guest(t)
	rig.A, rig.B = netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("203.0.113.2")
	shell(t, add)
	// The device is deleted while it is open, so that this process lets go of it.
	witness, err := rig.Provider.Open(rig.A)
	must(t, err)
	t.Cleanup(func() {
		deletion := exec.CommandContext(context.Background(), "sh", "-ec", "rdma link delete rxe1; "+remove)
		must(t, deletion.Start())
		<-witness.Removed()
		must(t, errors.Join(witness.Close(), deletion.Wait()))
	})
	return rig
}

func TestFailoverEndsConnectionsAndKeepsKeys(t *testing.T) {
	t.Run("soft", func(t *testing.T) {
		rig, adapter := softRig(t)
		wantRerouting(t, rig, adapter.FailOver)
	})
	t.Run("real", func(t *testing.T) {
		wantRerouting(t, bondRig(t), func() { shell(t, "ip link set bond0 type bond active_slave leg1") })
	})
}

func TestNewAddressOfTheNextHopEndsTheConnection(t *testing.T) {
	t.Run("soft", func(t *testing.T) {
		rig, adapter := softRig(t)
		wantRerouting(t, rig, adapter.MoveNextHop)
	})
	t.Run("real", func(t *testing.T) {
		rig := verbstest.Guest(t)
		wantRerouting(t, rig, func() {
			shell(t, fmt.Sprintf("ip neigh replace %v lladdr 02:00:00:00:00:99 dev eth0", rig.B))
			t.Cleanup(func() { shell(t, fmt.Sprintf("ip neigh delete %v dev eth0", rig.B)) })
		})
	})
}

func TestRequestWithALargerMTUIsNotAccepted(t *testing.T) {
	a, b, _, replies := request(t, verbstest.Guest(t), []byte{1})
	shell(t, "ip link set eth0 mtu 1500")
	t.Cleanup(func() { shell(t, "ip link set eth0 mtu 9000") })
	if err := b.Accept(patiently(t), []byte{1}); !errors.Is(err, unix.EMSGSIZE) || !strings.Contains(err.Error(), "4096 and the listener's 1024") {
		t.Errorf("Accept: %v", err)
	}
	must(t, b.Reject([]byte{1}))
	if (<-replies).err == nil {
		t.Errorf("the dialler is connected: %+v", a.Route())
	}
}

func TestServiceLevelFollowsTheTypeOfService(t *testing.T) {
	rig := verbstest.Real(t)
	a, b := connect(t, rig)
	verbs.SetLevels(a.device)
	redial(t, rig, a, b, 0x25)
	if near, far := a.Route().ServiceLevel, b.Route().ServiceLevel; near != 5 || far != 5 {
		t.Errorf("levels %d and %d, want 5", near, far)
	}
	b.await(t, 1)
	must(t, a.PostSend([]verbs.Work{a.send(1, 10, 0)}))
	expect(t, b.recvCQ, 0, verbs.Success)
}

// Linux 7 reports no port events for Soft-RoCE on a bond.
func TestEveryUserOfADeviceHearsOfItsPort(t *testing.T) {
	rig := secondRig(t, addCard, deleteCard)
	sides := []*side{newSide(t, rig.Provider, rig.A), newSide(t, rig.Provider, rig.B)}
	shell(t, "ip link set card0 down; ip link set card0 up")
	for _, s := range sides {
		for _, want := range []verbs.Event{verbs.PortDown, verbs.PortUp} {
			testnet.WaitFor(t, want.Error(), func() bool { return len(s.device.Events()) > 0 && <-s.device.Events() == want })
		}
	}
}
