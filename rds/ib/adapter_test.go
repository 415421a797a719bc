//go:build linux && !gords_portable

package ib

import (
	"bytes"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

// regionsOf returns a table on the host's device.
func regionsOf(t *testing.T, h *host) *mr.Table {
	table := mr.NewTable(mr.Config{TrustAll: true})
	table.SetRegistrar(h.Registrar())
	t.Cleanup(func() { table.SetRegistrar(nil) })
	return table
}

func register(t *testing.T, table *mr.Table, buf []byte) mr.Cookie {
	t.Helper()
	cookie, err := table.Register(1, buf, mr.RemoteWrite, true)
	must(t, err)
	return cookie
}

func TestOnlyCloseWaitsForAStuckDevice(t *testing.T) {
	for name, end := range map[string]func(*end, *softdev.Adapter){
		"shutdown": func(e *end, _ *softdev.Adapter) { e.Shutdown(); _ = e.poll() },
		"broken":   func(e *end, adapter *softdev.Adapter) { adapter.Break(); _ = e.failure() },
		"failed post": func(e *end, adapter *softdev.Adapter) {
			failCall(adapter, softdev.CallPostSend, unix.EIO)
			_ = e.send(frame(2, 1))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig, adapter, _ := softRig(t)
			a, b := startHosts(t, rig, 0)
			near, far := connect(t, a, b)
			remote, local := allocate(t, 1<<16), allocate(t, 1<<16)
			copy(local, pattern(1, len(local)))
			transfer, _ := expose(t, b, remote, mr.RemoteWrite)
			transfer.Write, transfer.Local = true, [][]byte{local}

			adapter.SetQuirks(softdev.Quirks{CommandTime: time.Hour})
			defer adapter.SetQuirks(softdev.Quirks{})
			if must(t, near.carryOut(t, transfer)); !bytes.Equal(remote, local) {
				t.Error("the write moved the wrong bytes")
			}
			must(t, near.send(frame(1, 1)))
			must(t, far.expect(frame(1, 1)))
			end(near, adapter)
			near.State()
			near.Completions(nil)
		})
	}
}

func TestUnsafeDeviceGetsNoKeysAndThatIsSaid(t *testing.T) {
	for _, quirks := range []softdev.Quirks{
		{LargePages: true}, {IgnoresIOVA: true}, {Driver: "mlx4_core"}, {ReissuesKeys: true, CannotDisable: true},
	} {
		rig, adapter, _ := softRig(t)
		adapter.SetQuirks(quirks)
		core, logs := observer.New(zap.WarnLevel)
		var distrust atomic.Pointer[string]
		h := startHost(t, Config{Addr: rig.A, Provider: rig.Provider, Logger: zap.New(core), Distrust: &distrust})
		cookie, reason := register(t, regionsOf(t, h), allocate(t, 100)), *distrust.Load()
		if cookie.Domain() != 0 || !strings.Contains(reason, "soft0: its keys are unsafe") ||
			logs.FilterMessageSnippet("made in software").Len() != 1 || h.count("ib_key_proof_failed") != 1 {
			t.Errorf("%+v: cookie %#x, reason %q, log %v", quirks, cookie, reason, logs.All())
		}
	}
}

func TestProofThatCouldNotRunIsRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rig, adapter, _ := softRig(t)
		failCall(adapter, softdev.CallResolve, unix.ENETDOWN)
		var reason atomic.Pointer[string]
		h := startHost(t, Config{Addr: rig.A, Provider: rig.Provider, Distrust: &reason})
		table := regionsOf(t, h)
		if cookie := register(t, table, make([]byte, 1)); cookie.Domain() != 0 || !strings.Contains(*reason.Load(), "network is down") {
			t.Errorf("cookie %#x, reason %q", cookie, *reason.Load())
		}
		adapter.OnCall(nil)
		time.Sleep(2 * firstProofPause)
		if cookie := register(t, table, make([]byte, 1)); cookie.Domain() == 0 || *reason.Load() != "" {
			t.Errorf("later: cookie %#x, reason %q", cookie, *reason.Load())
		}
	})
}

func TestFreedKeyStaysOutOfUseOnADeviceThatReissuesIt(t *testing.T) {
	rig, adapter, _ := softRig(t)
	adapter.SetQuirks(softdev.Quirks{ReissuesKeys: true})
	table := regionsOf(t, startHost(t, Config{Addr: rig.A, Provider: rig.Provider}))
	memory := make([]byte, 1<<20) // which gets no window
	var keys []uint32
	for i := range 4 * maxRecent {
		cookie := register(t, table, memory[:len(memory)>>(i%2*8)])
		if slices.Contains(keys[max(0, i-maxRecent):], cookie.Key()) {
			t.Fatalf("region %d has the key of one of the last %d", i, maxRecent)
		}
		if i > 0 {
			if spent, _ := table.Retire(1, keys[i-1]); spent {
				t.Fatalf("a late datagram spent region %d", i)
			}
		}
		_, invalidate := table.Retire(1, cookie.Key())
		invalidate()
		keys = append(keys, cookie.Key())
	}
	if usage := adapter.Usage(); usage.Regions != maxRecent || usage.Pinned != uint64(maxRecent*unix.Getpagesize()) {
		t.Errorf("the disabled keys hold %+v", usage)
	}
}

func TestLinkNamesWhyTheDeviceEndedIt(t *testing.T) {
	t.Run("with events", func(t *testing.T) { testLinkNamesWhy(t, softdev.Quirks{}) })
	t.Run("silent flush", func(t *testing.T) { testLinkNamesWhy(t, softdev.Quirks{SilentFlush: true}) })
}

func testLinkNamesWhy(t *testing.T, quirks softdev.Quirks) {
	rig, adapter, _ := softRig(t)
	adapter.SetQuirks(quirks)
	a, b := startHosts(t, rig, 0)
	table := regionsOf(t, a)
	block := allocate(t, 100)
	cookie := register(t, table, block)
	for _, c := range []struct {
		change func()
		want   error
	}{
		{adapter.FailOver, verbs.ErrRerouted},
		{adapter.MoveNextHop, verbs.ErrRerouted},
		{func() { adapter.FailQueuePairs(verbs.QPFatal) }, verbs.QPFatal},
	} {
		near, _ := connect(t, a, b)
		c.change()
		wantError(t, near.failure(), c.want)

		far, _ := connect(t, b, a)
		clear(block)
		must(t, far.carryOut(t, transferTo(cookie, []byte{1})))
		if block[0] != 1 || len(a.lost) > 0 {
			t.Errorf("after %v the key or the device is lost", c.want)
		}
	}
}

func TestDeviceEventsAreCountedAndFaultsLogged(t *testing.T) {
	rig, adapter, _ := softRig(t)
	core, logs := observer.New(zap.WarnLevel)
	h := startHost(t, Config{Addr: rig.A, Provider: rig.Provider, Logger: zap.New(core)})
	adapter.Raise(verbs.PortUp)
	adapter.Raise(verbs.PortDown)
	testnet.WaitFor(t, "a line in the log", func() bool { return logs.Len() > 0 })
	if logs.All()[0].ContextMap()["error"] != "a port went down" || h.count("ib_device_events") != 2 || h.count("ib_device_faults") != 1 {
		t.Errorf("log %v, counters %v", logs.All(), h.counts)
	}
}

func TestLinksTakeTheInterruptVectorsInTurn(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, b := startHosts(t, rig, minSlots)
	before := adapter.Stats().Vectors
	for range before {
		connect(t, a, b)
	}
	for vector, count := range adapter.Stats().Vectors {
		if count != before[vector]+1 {
			t.Errorf("vector %d got %d links", vector, count-before[vector])
		}
	}
}

func transferTo(cookie mr.Cookie, local []byte) transport.Transfer {
	return transport.Transfer{Write: true, Key: cookie.Key(), Offset: uint64(cookie.Offset()), Local: [][]byte{local}}
}

func TestFarEndOfALargeRegionIsReached(t *testing.T) {
	rig := verbstest.Real(t)
	a, b := startHosts(t, rig, 0)
	near, _ := connect(t, a, b)
	remote, local := allocate(t, 128<<20), pattern(1, 1<<16)
	cookie := register(t, regionsOf(t, b), remote)
	transfer := transferTo(cookie, local)
	transfer.Offset += uint64(len(remote) - len(local))
	if err := near.carryOut(t, transfer); err != nil || !bytes.HasSuffix(remote, local) {
		t.Errorf("cookie %#x: wrong bytes, error %v", cookie, err)
	}
}
