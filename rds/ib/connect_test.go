//go:build linux && !gords_portable

package ib

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func wantError(t testing.TB, err, kind error, phrases ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got %v, want %v", err, kind)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("%q does not say %q", err, phrase)
		}
	}
}

// foreign is a peer that drives verbs by hand, as a kernel or a broken node.
type foreign struct {
	endpoint verbs.Endpoint
	qp       verbs.QP
	recvCQ   verbs.CQ
	buffers  *buffers
	sent     int
}

// foreignSlots is how many fragments it can send, and how many receive.
const foreignSlots = 64

// dialAsForeign sends a request with that private data from rig.A.
func dialAsForeign(t *testing.T, rig verbstest.Rig, request []byte) (_ *foreign, reply []byte, _ error) {
	t.Helper()
	keep := func(resource interface{ Close() error }, err error) {
		t.Helper()
		must(t, err)
		t.Cleanup(func() { must(t, resource.Close()) })
	}
	f := new(foreign)
	device, err := rig.Provider.Open(rig.A)
	keep(device, err)
	channel, err := device.NewChannel(0)
	keep(channel, err)
	sendCQ, err := channel.NewCQ(foreignSlots)
	keep(sendCQ, err)
	f.recvCQ, err = channel.NewCQ(foreignSlots)
	keep(f.recvCQ, err)
	f.buffers, err = newDomain(device).newBuffers(2 * foreignSlots * recvStride)
	keep(f.buffers, err)
	f.endpoint, err = device.Resolve(patiently(t), netip.AddrPortFrom(rig.B, portIPv4), 0)
	keep(f.endpoint, err)
	f.qp, err = f.endpoint.CreateQP(verbs.QPConfig{SendCQ: sendCQ, RecvCQ: f.recvCQ, SendSlots: foreignSlots, RecvSlots: foreignSlots})
	must(t, err)
	for slot := range uint64(foreignSlots) {
		must(t, f.qp.PostRecv([]verbs.Work{{ID: slot, Buf: f.slot(slot), LocalKey: f.buffers.LocalKey()}}))
	}
	reply, err = f.endpoint.Connect(patiently(t), request)
	return f, reply, err
}

func (f *foreign) slot(i uint64) []byte { return f.buffers.memory[i*recvStride:][:recvStride] }

func (f *foreign) send(t *testing.T, fragments ...[]byte) {
	t.Helper()
	for _, fragment := range fragments {
		buf := f.slot(uint64(foreignSlots + f.sent))[:len(fragment)]
		copy(buf, fragment)
		f.sent++
		must(t, f.qp.PostSend([]verbs.Work{{Op: verbs.OpSend, Buf: buf, LocalKey: f.buffers.LocalKey()}}))
	}
}

func (f *foreign) received(t *testing.T) (fragments [][]byte) {
	t.Helper()
	completions := make([]verbs.Completion, foreignSlots)
	n, err := f.recvCQ.Poll(completions)
	must(t, err)
	for _, c := range completions[:n] {
		fragments = append(fragments, f.slot(c.ID)[:c.Len])
	}
	return fragments
}

// linuxRequest is what Linux 6.12 sends from 192.0.2.1 to 192.0.2.2.
func linuxRequest(t testing.TB) []byte {
	data, err := hex.DecodeString("c0000201" + "c0000202" + "0301" + "0003" + "00000000" + "0000000000000000" + "0000000000000000")
	must(t, err)
	return data
}

func TestKernelGetsLinuxFramingAndNoCredits(t *testing.T) {
	rig, _, adapter := softRig(t)
	b := startHost(t, Config{Addr: rig.B, Provider: rig.Provider, RecvSlots: minSlots})
	kernel, reply, err := dialAsForeign(t, rig, linuxRequest(t))
	must(t, err)
	if want := slices.Concat(rig.B.AsSlice(), rig.A.AsSlice(), linuxRequest(t)[8:]); !bytes.Equal(reply[:32], want) {
		t.Errorf("reply %x, want %x", reply[:32], want)
	}
	far := newEnd(t, receive(t, b.accepted))
	for seq := range uint64(20) {
		kernel.send(t, frame(seq+1, 10))
		must(t, far.expect(frame(seq+1, 10)))
	}

	var solicited []bool
	adapter.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
		solicited = append(solicited, work.Flags&verbs.Solicited != 0)
		return softdev.Proceed
	})
	big := frame(1, 8200)
	must(t, far.send((&wire.Header{Ack: 20}).Append(big)))
	var sizes []int
	for _, fragment := range kernel.received(t) {
		var h wire.Header
		h.Parse(fragment)
		if h.Credit != 0 || !wire.ChecksumOK(fragment) || fragment[30]|fragment[31] == 0 || h.Len != 8200 && !h.IsBareAck() {
			t.Errorf("header %x", fragment[:wire.HeaderLen])
		}
		sizes = append(sizes, len(fragment))
	}
	if !slices.Equal(sizes, []int{4144, 4144, 56, 48}) || !slices.Equal(solicited, []bool{false, false, true, true}) {
		t.Errorf("fragments of %v bytes, solicited %v", sizes, solicited)
	}
}

func TestLastReleaseIsAnsweredAsAKernelIs(t *testing.T) {
	rig, _, _ := softRig(t)
	b := startHost(t, Config{Addr: rig.B, Provider: rig.Provider})
	request := linuxRequest(t)
	copy(request[28:], "gR\x00\x80")
	peer, reply, err := dialAsForeign(t, rig, request)
	must(t, err)
	far := newEnd(t, receive(t, b.accepted))
	two := slices.Concat(frame(1, 10), frame(2, 10))
	must(t, far.send(two))
	if got := peer.received(t); len(got) != 2 || [4]byte(reply[28:]) != [4]byte{} || far.State().RecvSlots != defaultSlots {
		t.Errorf("two frames came in %d sends, after the reply %x, from %+v", len(got), reply[:32], far.State())
	}
	peer.send(t, two)
	wantError(t, far.failure(), errFragment)
}

func TestBadRequestIsRefusedInAWayThatKernelsHeed(t *testing.T) {
	for name, c := range map[string]struct {
		offset int
		bytes  string
		want   unix.Errno
		phrase string
	}{
		"version 3.0":         {8, "\x03\x00", unix.EPROTONOSUPPORT, "3.0 is not within 3.1 to 4.1"},
		"forged source":       {3, "\x63", unix.EPROTO, "from 192.0.2.1 claims to go from 192.0.2.99"},
		"another destination": {7, "\x63", unix.EPROTO, "to 192.0.2.99"},
		"too few credits":     {28, mark + "\x00\x01", unix.EPROTO, "1 credits"},
		"too many credits":    {28, mark + "\x00\x11", unix.EPROTO, "17 credits"},
	} {
		t.Run(name, func(t *testing.T) {
			rig, _, _ := softRig(t)
			b := startHost(t, Config{Addr: rig.B, Provider: rig.Provider})
			request := linuxRequest(t)
			copy(request[c.offset:], c.bytes)
			_, _, err := dialAsForeign(t, rig, request)
			rejected, ok := errors.AsType[*verbs.RejectError](err)
			if !ok || [4]byte(rejected.Data) != [4]byte{} {
				t.Fatalf("got %#v, want a refusal that starts with four zeros", err)
			}
			wantError(t, parseRefusal(rejected), c.want, c.phrase, "will not help")
			wantError(t, receive(t, b.failures), c.want, c.phrase)
			if n := b.count("ib_connect_bad_request"); n != 1 {
				t.Errorf("counted %d times", n)
			}
		})
	}
}

func TestBrokenFramingEndsTheLinkAndIsCounted(t *testing.T) {
	corrupt := frame(2, 1)
	wire.Seal(corrupt)
	corrupt[0]++
	for name, c := range map[string]struct {
		fragment []byte
		want     error
		counter  string
	}{
		"bad checksum": {corrupt, errChecksum, "recv_drop_bad_checksum"},
		"no header":    {make([]byte, 47), errFragment, "ib_rx_bad_fragment"},
		"short":        {frame(2, 5000)[:1000], errFragment, "ib_rx_bad_fragment"},
	} {
		t.Run(name, func(t *testing.T) {
			rig, _, _ := softRig(t)
			b := startHost(t, Config{Addr: rig.B, Provider: rig.Provider})
			peer, _, err := dialAsForeign(t, rig, linuxRequest(t))
			must(t, err)
			far := newEnd(t, receive(t, b.accepted))
			peer.send(t, frame(1, 10), c.fragment)
			wantError(t, far.failure(), c.want)
			if !bytes.Equal(far.inbox.Bytes(), frame(1, 10)) || b.count(c.counter) != 1 {
				t.Errorf("delivered %x, counted %d", far.inbox.Bytes(), b.count(c.counter))
			}
			testnet.WaitFor(t, "the peer to be disconnected", func() bool { return peer.endpoint.Err() != nil })
		})
	}
}

func TestRefusalCarriesTheEnginesReason(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := startHosts(t, rig, 0)
		for reason, want := range map[error]unix.Errno{
			errors.New("we are dialling you"):              unix.EAGAIN,
			fmt.Errorf("not on the list: %w", unix.EACCES): unix.EACCES,
		} {
			b.mu.Lock()
			b.refusal = reason
			b.mu.Unlock()
			_, err := a.Dial(patiently(t), routeTo(rig.B), 0)
			wantError(t, err, want, reason.Error())
		}
	})
}

func TestDeviceWithNoListenerRefusesTheConnection(t *testing.T) {
	rig, _, _ := softRig(t)
	_, err := startHost(t, Config{Addr: rig.A, Provider: rig.Provider}).Dial(patiently(t), routeTo(rig.B), 0)
	wantError(t, err, unix.ECONNREFUSED, "nothing listens", rig.B.String())
}

func TestUnansweredDialEndsWithItsContextOrTheTransport(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a := startHost(t, Config{Addr: rig.A, Provider: rig.Provider})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	errs := make(chan error)
	for _, ctx := range []context.Context{ctx, t.Context()} {
		go func() {
			_, err := a.Dial(ctx, routeTo(netip.MustParseAddr("192.0.2.9")), 0)
			errs <- err
		}()
	}
	testnet.WaitFor(t, "both dials", func() bool { return adapter.Usage().QPs == 2 })
	cancel()
	wantError(t, receive(t, errs), context.Canceled)
	must(t, a.Close())
	wantError(t, receive(t, errs), net.ErrClosed)
}

func TestListenSaysWhyItCannot(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		config := Config{Addr: rig.A, Provider: rig.Provider, Port: 20002}
		startHost(t, config)
		_, err := Listen(config, newHost())
		wantError(t, err, unix.EADDRINUSE, "20002", "rds_rdma")
		config.SendSlots = 3
		_, err = Listen(config, newHost())
		wantError(t, err, unix.EINVAL, "from 4 to 4096")
	})
	_, err := Listen(Config{Addr: netip.MustParseAddr("127.0.0.1")}, newHost())
	wantError(t, err, verbs.ErrUnavailable)
	_, err = Listen(Config{}, newHost())
	wantError(t, err, unix.EINVAL)
}

func routeTo(peer netip.Addr) transport.Route {
	return transport.Route{Remote: netip.AddrPortFrom(peer, 0)}
}
