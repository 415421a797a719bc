//go:build linux && !gords_portable

package main

import (
	"errors"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// The passive side waits in the second guest. Either side fails the run if an
// operation fails or moves wrong bytes, or if its datagram is lost or repeated.
// One that ran again would find its key spent, and fail.
func TestOperationsOutliveResetsAndTheDevice(t *testing.T) {
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "it needs the kernel suite: go run ./test/kernel tools-faults")
	}
	const resets, operationsBetween, operationSize = 20, 4, 256 << 10
	p := startFor(t, 10*time.Minute, "-r 192.0.2.1 -s 192.0.2.2 --connect-retries 60 -v -d 4 -D 256k --rdma-use-once 1")
	p.expect(t, `^ +1( +[1-9][\d.]*){7} -1\.00$`)
	defer func() {
		_ = p.Process.Signal(os.Interrupt)
		p.expect(t, `^memory regions alive: 0$`)
		p.expectExit(t, 0)
	}()
	node, err := control.Find(netip.MustParseAddrPort("192.0.2.1:16385"))
	if err != nil {
		t.Fatal(err)
	}
	// An emulated guest can be too busy to answer in time.
	answered := func(err error) bool {
		t.Helper()
		if err != nil && !errors.Is(err, control.ErrFrozen) {
			t.Fatal(err)
		}
		return err == nil
	}
	var state rds.NodeState
	awaitOperations := func(transport string) {
		t.Helper()
		var goal uint64
		testnet.WaitFor(t, "operations over "+transport, func() bool {
			time.Sleep(50 * time.Millisecond) // leaves an emulated guest time to work
			if state, err = control.State[rds.NodeState](t.Context(), node, rds.StateQuery{}); !answered(err) {
				return false
			}
			moved := state.Counters["send_rdma_bytes"]
			if c := state.Connections[0]; goal == 0 || c.State != "up" || c.Transport != transport {
				goal = moved + (operationsBetween+1)*operationSize
			}
			return moved >= goal
		})
	}

	for done := 0; done < resets; {
		awaitOperations("rdma")
		if answered(control.Reset(t.Context(), node, netip.MustParseAddr("192.0.2.2"), 0)) {
			done++
		}
	}
	awaitOperations("rdma")
	testnet.Shell(t, "rdma link delete rxe0")
	awaitOperations("tcp")
	testnet.Shell(t, "soft-roce")
	awaitOperations("rdma")
	replayed := state.Counters["send_rdma_replayed"]
	if t.Logf("%d operations, of which %d were cut off and taken up again", state.Counters["send_rdma"], replayed); replayed == 0 {
		t.Error("no fault met an operation")
	}
}
