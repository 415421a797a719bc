//go:build linux && !gords_portable

package verbs_test

// These tests run on both providers. Whatever package ib relies on belongs here,
// so that the in-process device cannot drift from real verbs.

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/internal/verbs/keyproof"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func TestAddressWithNoDeviceIsUnavailable(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		for _, address := range []string{"127.0.0.1", "::1", "198.51.100.77"} {
			if _, err := rig.Provider.Open(netip.MustParseAddr(address)); !errors.Is(err, verbs.ErrUnavailable) {
				t.Errorf("%s: got %v, want ErrUnavailable", address, err)
			}
		}
	})
}

func TestPortHasOneListenerAtATime(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		first, second := newSide(t, rig.Provider, rig.A), newSide(t, rig.Provider, rig.A)
		listener, err := first.device.Listen(port)
		must(t, err)
		if _, err := second.device.Listen(port); !errors.Is(err, unix.EADDRINUSE) {
			t.Errorf("got %v, want EADDRINUSE", err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if _, _, err := listener.Next(ctx); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v, want the context's error", err)
		}
		must(t, listener.Close())
		listener, err = second.device.Listen(port)
		keep(t, listener, err)
	})
}

func TestHandshakeCarriesPrivateDataAndRoutes(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		question := bytes.Repeat([]byte("?"), softdev.MaxRequestData)
		a, b, seen, replies := request(t, rig, question)
		must(t, b.Accept(patiently(t), []byte("answer")))
		got := <-replies
		must(t, got.err)
		if !bytes.Equal(seen, question) || string(bytes.TrimRight(got.data, "\x00")) != "answer" {
			t.Errorf("request %q, reply %q", seen, got.data)
		}
		x, y := a.Route(), b.Route()
		if x.Local.Addr() != rig.A || x.Remote != netip.AddrPortFrom(rig.B, port) || x.Local != y.Remote || x.Remote != y.Local ||
			x.LocalGID != y.RemoteGID || x.RemoteGID != y.LocalGID || x.RemoteQP != b.Number() || y.RemoteQP != a.Number() {
			t.Errorf("the routes disagree:\n%+v\n%+v", x, y)
		}
		if roce := x.LocalGID.Unmap() == rig.A; roce && (x.AckTimeout != softdev.AckTimeout || y.AckTimeout != x.AckTimeout) {
			t.Errorf("the ends resend after %v and %v, want %v", x.AckTimeout, y.AckTimeout, softdev.AckTimeout)
		}
	})
}

func wantRejection(t *testing.T, err error, reason int, data []byte) {
	t.Helper()
	rejected, ok := errors.AsType[*verbs.RejectError](err)
	if !ok || rejected.Reason != reason || !bytes.Equal(bytes.TrimRight(rejected.Data, "\x00"), data) {
		t.Errorf("got %#v, want reason %d and data %q", err, reason, data)
	}
}

func TestRejectionCarriesItsData(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		_, b, _, replies := request(t, rig, []byte{1})
		data := bytes.Repeat([]byte("n"), verbs.MaxRejectData)
		must(t, b.Reject(data))
		wantRejection(t, (<-replies).err, verbs.RejectConsumer, data)
	})
}

func TestClosingAnUnansweredRequestRejectsIt(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		_, b, _, replies := request(t, rig, []byte{1})
		must(t, b.Close())
		b.Endpoint = nil
		wantRejection(t, (<-replies).err, verbs.RejectConsumer, nil)
	})
}

func TestAbandonedAcceptClosesWithoutWaitingForRetries(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		_, b, _, replies := request(t, rig, []byte{1})
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		if b.Accept(ended, []byte{1}) != nil {
			_ = b.Reject([]byte{1}) // too late, if the reply has left
		}
		// Linux repeats an unanswered reply for 69 s.
		deadline := time.Now().Add(time.Minute)
		must(t, b.Close())
		b.Endpoint = nil
		if time.Now().After(deadline) {
			t.Error("Close waited for the reply's retries")
		}
		<-replies
	})
}

func TestPortWithNoListenerRejects(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		a := newSide(t, rig.Provider, rig.A)
		endpoint, err := a.device.Resolve(patiently(t), netip.AddrPortFrom(rig.B, port), 8)
		a.adopt(t, endpoint, err)
		_, err = a.Connect(patiently(t), []byte{1})
		wantRejection(t, err, verbs.RejectNoListener, nil)
	})
}

func TestSendsWaitForReceivesAndKeepTheirOrder(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := connect(t, rig)
		copy(a.memory, "abc")
		must(t, a.PostSend([]verbs.Work{a.send(1, 1, 0), a.send(2, 2, verbs.Solicited), a.send(3, 3, verbs.Signaled)}))
		b.await(t, 3)
		for i := range 3 {
			n := expect(t, b.recvCQ, uint64(i), verbs.Success).Len
			if got := string(b.memory[100*i:][:n]); got != "abc"[:i+1] {
				t.Errorf("message %d is %q", i, got)
			}
		}
		expect(t, a.sendCQ, 3, verbs.Success)
	})
}

func TestFullSendQueueRefusesPosts(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		a, _ := connect(t, rig)
		for i := range 100 * slots {
			if err := a.PostSend([]verbs.Work{a.send(0, 1, 0)}); err != nil {
				if i < slots || !errors.Is(err, unix.ENOMEM) {
					t.Errorf("post %d: %v; want ENOMEM after at least %d", i, err, slots)
				}
				return
			}
		}
		t.Error("the queue never filled")
	})
}

func TestArmingYieldsOneEvent(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := connect(t, rig)
		fd := b.channel.Descriptor()
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err != nil || flags&unix.FD_CLOEXEC == 0 {
			t.Errorf("the descriptor survives exec: flags %#x, error %v", flags, err)
		}
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0); n > 0 {
			t.Error("the descriptor is writable")
		}
		b.await(t, 4)
		deliver := func(id uint64) {
			must(t, a.PostSend([]verbs.Work{a.send(id, 1, verbs.Signaled)}))
			expect(t, a.sendCQ, id, verbs.Success)
			expect(t, b.recvCQ, id, verbs.Success)
		}
		next := func(want verbs.CQ) {
			t.Helper()
			if got, err := b.channel.Next(); got != want || err != nil || verbstest.Readable(t, fd) {
				t.Fatalf("event of %p, error %v; want %p and no more", got, err, want)
			}
		}
		deliver(0)
		next(nil)
		must(t, b.recvCQ.Arm())
		deliver(1)
		testnet.WaitFor(t, "an event", func() bool { return verbstest.Readable(t, fd) })
		deliver(2)
		next(b.recvCQ)

		// Closing a queue must not wait for this event to be taken.
		must(t, b.recvCQ.Arm())
		deliver(3)
	})
}

func TestRegionOpensExactlyItsBytesAndRights(t *testing.T) {
	const start, size = 100, 5000
	all := verbs.LocalWrite | verbs.RemoteRead | verbs.RemoteWrite
	for name, c := range map[string]struct {
		op      verbs.Opcode
		access  verbs.Access
		address uint64
		closed  bool
		want    verbs.Status
	}{
		"write":            {op: verbs.OpWrite, access: all, address: start},
		"read":             {op: verbs.OpRead, access: verbs.RemoteRead, address: start},
		"before the start": {verbs.OpWrite, all, start - 1, false, verbs.RemoteAccess},
		"past the end":     {verbs.OpWrite, all, start + 1, false, verbs.RemoteAccess},
		"no write right":   {verbs.OpWrite, verbs.RemoteRead, start, false, verbs.RemoteAccess},
		"no read right":    {verbs.OpRead, all &^ verbs.RemoteRead, start, false, verbs.RemoteAccess},
		"closed":           {verbs.OpRead, all, start, true, verbs.RemoteAccess},
	} {
		t.Run(name, func(t *testing.T) {
			verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
				a, b := connect(t, rig)
				remote := mapMemory(t)[start:][:size]
				copy(remote, bytes.Repeat([]byte("r"), size))
				var base uint64
				if rig.Quirks.LargePages || rig.Quirks.IgnoresIOVA {
					base = verbs.Address(remote) - start // such a device is right only at the real address
				}
				region, err := b.device.Register(remote, base+start, c.access)
				must(t, err)
				work := a.send(1, size, verbs.Signaled)
				work.Op, work.RemoteKey, work.RemoteAddr = c.op, region.RemoteKey(), base+c.address
				if c.closed {
					must(t, region.Close())
				} else {
					keep(t, region, nil)
				}
				must(t, a.PostSend([]verbs.Work{work}))
				expect(t, a.sendCQ, 1, c.want)
				untouched := !bytes.Contains(remote, []byte{0}) && !bytes.Contains(work.Buf, []byte("r"))
				if c.want == verbs.Success && !bytes.Equal(remote, work.Buf) || c.want != verbs.Success && !untouched {
					t.Error("memory holds the wrong bytes")
				}
			})
		})
	}
}

func TestNeitherEndHasRemoteAccessUntilItIsAllowed(t *testing.T) {
	for name, c := range map[string]struct {
		op        verbs.Opcode
		byDialler bool
	}{
		"dialler reads": {verbs.OpRead, true}, "dialler writes": {verbs.OpWrite, true},
		"listener reads": {verbs.OpRead, false}, "listener writes": {verbs.OpWrite, false},
	} {
		t.Run(name, func(t *testing.T) {
			verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
				owner, stranger := connectAsStranger(t, rig)
				if c.byDialler {
					owner, stranger = stranger, owner
				}
				secret := mapMemory(t)[:1]
				secret[0] = 7
				region, err := owner.device.Register(secret, 0, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite)
				keep(t, region, err)
				work := stranger.send(1, 1, verbs.Signaled)
				work.Op, work.RemoteKey = c.op, region.RemoteKey()
				must(t, stranger.PostSend([]verbs.Work{work}))
				if expect(t, stranger.sendCQ, 1, verbs.RemoteInvalid); secret[0] != 7 || work.Buf[0] != 0 {
					t.Error("memory was touched")
				}
			})
		})
	}
}

func TestBadRegistrationIsInvalid(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		a := newSide(t, rig.Provider, rig.A)
		if _, err := a.device.Register(a.memory[8:], 0, verbs.RemoteRead); !errors.Is(err, unix.EINVAL) {
			t.Errorf("iova at another offset in its page: got %v", err)
		}
		if _, err := a.device.Register(a.memory, 0, verbs.RemoteWrite); !errors.Is(err, unix.EINVAL) {
			t.Errorf("remote write without local write: got %v", err)
		}
	})
}

func TestFailureIsReportedUnsignaledAndFlushesTheRest(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := connect(t, rig)
		a.await(t, 1)
		b.await(t, 1)
		bad := a.send(1, 1, 0)
		bad.Op, bad.RemoteKey = verbs.OpWrite, 0x7fff00
		must(t, a.PostSend([]verbs.Work{bad, a.send(2, 1, verbs.Signaled)}))
		expect(t, a.sendCQ, 1, verbs.RemoteAccess)
		expect(t, a.sendCQ, 2, verbs.Flushed)
		expect(t, a.recvCQ, 0, verbs.Flushed)
	})
}

func TestDisconnectFlushesBothEndsAndWakesThem(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := connect(t, rig)
		for _, s := range []*side{a, b} {
			s.await(t, 2)
			must(t, s.recvCQ.Arm())
			must(t, s.Err())
		}
		a.Disconnect()
		for _, s := range []*side{a, b} {
			testnet.WaitFor(t, "an event", func() bool {
				return verbstest.Readable(t, s.channel.Descriptor()) || rig.Quirks.SilentFlush && s.stopped.Load()
			})
			expect(t, s.recvCQ, 0, verbs.Flushed)
			expect(t, s.recvCQ, 1, verbs.Flushed)
		}
		if err := b.Err(); !errors.Is(err, verbs.ErrDisconnected) {
			t.Errorf("got %v, want ErrDisconnected", err)
		}
	})
}

func TestClosingWithWorkPendingDisconnects(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := connect(t, rig)
		a.await(t, slots)
		must(t, a.PostSend([]verbs.Work{a.send(1, 1, verbs.Signaled)}))
		must(t, a.Close())
		a.Endpoint = nil
		testnet.WaitFor(t, "the peer to notice", func() bool { return errors.Is(b.Err(), verbs.ErrDisconnected) })
	})
}

func TestDisabledKeyOpensNothing(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := connect(t, rig)
		remote := mapMemory(t)
		region, err := b.device.Register(remote, verbs.Address(remote), verbs.RemoteRead)
		keep(t, region, err)
		work := a.send(1, 1, verbs.Signaled)
		work.Op, work.RemoteKey, work.RemoteAddr = verbs.OpRead, region.RemoteKey(), verbs.Address(remote)
		if err := region.Disable(remote[:4096]); err != nil {
			if !errors.Is(err, unix.EOPNOTSUPP) {
				t.Errorf("got %v, want success or EOPNOTSUPP", err)
			}
			return
		}
		must(t, a.PostSend([]verbs.Work{work}))
		expect(t, a.sendCQ, 1, verbs.RemoteAccess)
	})
}

func TestProofTellsSafeDevicesFromOthers(t *testing.T) {
	verbstest.EachMode(t, func(t *testing.T, rig verbstest.Rig) {
		result, err := keyproof.Run(t.Context(), newSide(t, rig.Provider, rig.A).device, rig.A)
		if unsafe := rig.Quirks.LargePages || rig.Quirks.IgnoresIOVA; unsafe != errors.Is(err, keyproof.ErrUnsafe) || !unsafe && err != nil {
			t.Errorf("got %v", err)
		}
		if rig.Quirks.ReissuesKeys && !result.ReissuesKeys {
			t.Error("the reuse of keys went unnoticed")
		}
	})
}

func TestProofOfAnUnsafeDeviceDoesNoHarm(t *testing.T) {
	for want, quirks := range map[string]softdev.Quirks{
		"went to the wrong memory":        {LargePages: true},
		"refused a read":                  {IgnoresIOVA: true},
		"cannot be made to hold one back": {ReissuesKeys: true, CannotDisable: true},
		"mlx4_core":                       {Driver: "mlx4_core"},
		"vmw_pvrdma":                      {Driver: "vmw_pvrdma"},
	} {
		fabric, address := verbstest.NewFabric(t), netip.MustParseAddr("192.0.2.1")
		adapter := fabric.Attach(address)
		adapter.SetQuirks(quirks)
		_, err := keyproof.Run(t.Context(), newSide(t, fabric, address).device, address)
		if !errors.Is(err, keyproof.ErrUnsafe) || !strings.Contains(err.Error(), want) || adapter.Stats().StrayWrites != 0 {
			t.Errorf("got %v and %d stray writes, want %q", err, adapter.Stats().StrayWrites, want)
		}
	}
}

func TestWindowsAreProvedBeforeTheyAreBound(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		binder, err := keyproof.NewBinder(t.Context(), newSide(t, rig.Provider, rig.A).device, rig.A)
		must(t, err)
		binder.Close()
	})
	fabric, address := verbstest.NewFabric(t), netip.MustParseAddr("192.0.2.1")
	fabric.Attach(address).SetQuirks(softdev.Quirks{KeepsWindowsOpen: true})
	_, err := keyproof.NewBinder(t.Context(), newSide(t, fabric, address).device, address)
	if !errors.Is(err, keyproof.ErrUnsafe) {
		t.Errorf("got %v for a window that stays open", err)
	}
}
