//go:build linux && !gords_portable

package main

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func TestRegionsOfClientsOverTCP(t *testing.T) {
	ips := testnet.Addrs(t, 2)
	testRegions(t, "tcp", "software", ips[0], ips[1])
}

func TestRegionsOfClientsOnADevice(t *testing.T) {
	rig := verbstest.Real(t)
	testRegions(t, "rdma", "device", rig.A, rig.B)
}

// testRegions moves data between this process's buffers through two daemons.
func testRegions(t *testing.T, transport, keyState string, a, b netip.Addr) {
	startDaemon(t, a, "--transport", transport)
	startDaemon(t, b, "--transport", transport)
	owner, initiator, ctx := listen(t, a, 0), listen(t, b, 0), patient(t)
	memory, err := rds.Alloc(3 * rds.MaxDatagram)
	check(t, err)
	t.Cleanup(func() { check(t, rds.Free(memory)) })

	for _, size := range []int{1, 8192, rds.MaxDatagram} {
		for _, op := range []rds.Access{rds.RemoteWrite, rds.RemoteRead} {
			region, local := memory[100:][:size], memory[2*rds.MaxDatagram:][:size]
			source, want := local, bytes.Repeat([]byte{byte(op), 7, 9}, size)[:size]
			if op == rds.RemoteRead {
				source = region
			}
			clear(memory)
			copy(source, want)
			check(t, owner.SendMsg(ctx, &rds.Message{Addr: initiator.Addr(), Map: &rds.Region{Data: region, Access: op, UseOnce: true}}))
			awaitState(t, a, "a "+keyState+" key", func(s rds.NodeState) bool { return len(s.Regions) == 1 && s.Regions[0].State == keyState })

			var request rds.Message
			check(t, initiator.RecvMsg(ctx, &request))
			check(t, initiator.SendMsg(ctx, &rds.Message{
				Addr: request.Addr, RDMA: &rds.RDMA{Op: op, Cookie: request.Cookie, Local: [][]byte{local}},
			}))
			check(t, initiator.Flush(ctx))
			check(t, owner.RecvMsg(ctx, &rds.Message{}))
			if !bytes.Equal(region, want) || !bytes.Equal(local, want) {
				t.Fatalf("operation %d moved %d bytes wrongly", op, size)
			}
		}
	}
	awaitState(t, a, "all keys to be spent", func(s rds.NodeState) bool {
		return len(s.Regions) == 0 && s.Connections[0].Transport == transport
	})
}

// rdsd unmaps a client's memory with its socket, so it would fault if a link still used it.
func TestSocketsThatVanishDuringTransfersLeaveRdsdRunning(t *testing.T) {
	ips, random, ctx := testnet.Addrs(t, 2), testnet.Rand(t), patient(t)
	startDaemon(t, ips[0])
	startDaemon(t, ips[1])
	memory, err := rds.Alloc(rds.MaxDatagram)
	check(t, err)
	t.Cleanup(func() { check(t, rds.Free(memory)) })

	for round := range 24 {
		owner, initiator := listen(t, ips[0], 0), listen(t, ips[1], 0)
		cookie, err := owner.Register(rds.Region{Data: memory, Access: rds.RemoteRead | rds.RemoteWrite})
		check(t, err)
		for range 6 {
			op := rds.RDMA{Op: rds.Access(1 + random.IntN(2)), Cookie: cookie, Local: [][]byte{memory}, NoFence: true}
			check(t, initiator.SendMsg(ctx, &rds.Message{Addr: owner.Addr(), RDMA: &op}))
		}
		leaver, stayer := owner, initiator
		if round%2 == 1 {
			leaver, stayer = initiator, owner
		}
		check(t, leaver.SetLinger(0))
		_ = leaver.Close() // it reports what was cut off
		check(t, stayer.SendMsg(ctx, &rds.Message{Addr: rds.Addr{IP: leaver.Addr().IP}}))
		for pong := (rds.Message{Addr: leaver.Addr()}); pong.Addr.Port != 0; {
			check(t, stayer.RecvMsg(ctx, &pong))
		}
		_ = stayer.Close() // so does this
	}
}
