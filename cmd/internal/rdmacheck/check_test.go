//go:build linux && !gords_portable

package rdmacheck

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func capableHost() *host {
	addr := netip.MustParseAddr("192.0.2.1")
	listener := netip.AddrPortFrom(addr, rds.DefaultPort)
	return &host{
		addresses: []netip.Addr{addr}, port: rds.DefaultPort,
		listeners: []netip.AddrPort{listener}, nodes: []control.Node{{Addr: listener}},
		Inventory: verbs.Inventory{
			LockedMemory: verbs.Unlimited,
			Libraries:    []verbs.Library{{Name: "libibverbs.so.1", Path: "/lib/libibverbs.so.1"}},
			Devices: []verbs.DeviceInfo{{Name: "rxe0", Ports: []verbs.PortInfo{{
				Number: 1, Active: true, Ethernet: true, GIDs: []verbs.GIDInfo{{GID: addr, Type: "RoCE v2", Interface: "eth0"}},
			}}}},
		},
	}
}

func TestEachObstacleIsNamedWithItsRemedy(t *testing.T) {
	missing := errors.New("no library; install rdma-core")
	for name, c := range map[string]struct {
		change func(*host)
		rdma   bool
		want   string
	}{
		"nothing":             {func(*host) {}, true, "ok   gid      rxe0/1 192.0.2.1 RoCE v2 eth0"},
		"no library":          {func(h *host) { h.Libraries[0].Err, h.Err, h.Devices = missing, missing, nil }, false, "install rdma-core"},
		"no device":           {func(h *host) { h.Err, h.Devices = errors.New("add Soft-RoCE"), nil }, false, "add Soft-RoCE"},
		"iWARP":               {func(h *host) { h.Devices[0].IWARP = true }, false, "rxe0 is iWARP"},
		"port down":           {func(h *host) { h.Devices[0].Ports[0].Active = false }, false, "check the cable"},
		"no address":          {func(h *host) { h.addresses = nil }, false, "ip address add"},
		"no IPoIB":            {func(h *host) { h.Devices[0].Ports[0].Ethernet = false }, false, "modprobe ib_ipoib"},
		"64 KiB locked":       {func(h *host) { h.LockedMemory = 64 << 10 }, false, "ulimit -l"},
		"8 MiB locked":        {func(h *host) { h.LockedMemory = 8 << 20 }, true, "limited to 8192 KiB"},
		"privileged":          {func(h *host) { h.LockedMemory, h.mayLockAll = 0, true }, true, "CAP_IPC_LOCK"},
		"rds_rdma":            {func(h *host) { h.kernelRDMA = true }, false, "blacklist rds_rdma"},
		"rds_rdma, our port":  {func(h *host) { h.kernelRDMA, h.port = true, 7000 }, true, "not in the way"},
		"rds_tcp":             {func(h *host) { h.kernelTCP = true }, true, "rmmod rds_tcp"},
		"a stranger listens":  {func(h *host) { h.nodes = nil }, true, "listens on TCP [192.0.2.1:16385]"},
		"escape in a device":  {func(h *host) { h.Devices[0].Name = "\x1b[2J" }, true, " ?[2J takes"},
		"one device is amiss": {func(h *host) { h.Devices = append(h.Devices, verbs.DeviceInfo{Name: "x", Err: missing}) }, true, "/dev/infiniband"},
	} {
		h := capableHost()
		c.change(h)
		result := h.judge()
		var text strings.Builder
		if err := result.WriteText(&text); err != nil || result.RDMA != c.rdma || strings.Count(text.String(), c.want) != 1 {
			t.Errorf("%s: RDMA is %v, and want %q once in\n%s", name, result.RDMA, c.want, &text)
		}
	}
}

func TestListenerOnTheNodePortIsFound(t *testing.T) {
	listener, err := net.Listen("tcp", netip.AddrPortFrom(testnet.Addr(t), 0).String())
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	addr := netip.MustParseAddrPort(listener.Addr().String())
	if h, err := readHost(addr.Port()); err != nil || !slices.Contains(h.listeners, addr) {
		t.Errorf("want %v in %+v, %v", addr, h, err)
	}
}

func TestReportGivesTheVerdictOnEachDevice(t *testing.T) {
	for want, quirks := range map[string]softdev.Quirks{
		"ok   keys     soft0 at 192.0.2.1: reads and writes through 17 keys": {},
		"a freed key is dead, and held back":                                 {ReissuesKeys: true},
		"wrong memory; nodes make keys in software":                          {LargePages: true},
		"soft0: driver mlx4_core, firmware":                                  {Driver: "mlx4_core"},
	} {
		h, fabric, second := capableHost(), verbstest.NewFabric(t), netip.MustParseAddr("192.0.2.2")
		fabric.Attach(h.addresses[0]).SetQuirks(quirks)
		fabric.Attach(second)
		h.trials = tryDevices(fabric, []netip.Addr{netip.IPv6Loopback(), h.addresses[0], second})
		result := h.judge()
		var text strings.Builder
		if err := result.WriteText(&text); err != nil || !result.RDMA || len(h.trials) != 1 || !strings.Contains(text.String(), want) {
			t.Errorf("RDMA is %v, and want %q in\n%s", result.RDMA, want, &text)
		}
	}
}
