//go:build linux && !gords_portable

package trace

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"
)

// These tests attach nothing. The kernel suite runs the programs, through rds-info.

func TestRecordHasNoPadding(t *testing.T) {
	if size := binary.Size(record{}); size != int(recordSize) || size%8 != 0 {
		t.Errorf("the fields take %d bytes of %d", size, recordSize)
	}
}

func TestFieldsAreFoundThroughPointersUnionsAndBits(t *testing.T) {
	u32 := &btf.Int{Name: "u32", Size: 4}
	inner := &btf.Struct{Name: "inner", Size: 8, Members: []btf.Member{{Name: "number", Type: u32, Offset: 32}}}
	outer := &btf.Struct{Name: "outer", Size: 24, Members: []btf.Member{
		{Name: "flag", Type: u32, Offset: 13, BitfieldSize: 2},
		{Offset: 64, Type: &btf.Union{Size: 8, Members: []btf.Member{{Name: "embedded", Type: inner}}}},
		{Name: "next", Offset: 128, Type: &btf.Pointer{Target: &btf.Fwd{Name: "inner"}}},
	}}
	builder, err := btf.NewBuilder([]btf.Type{outer}, nil)
	if err != nil {
		t.Fatal(err)
	}
	spec, err := builder.Spec()
	if err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]field{
		"outer.flag":            {offset: 1, size: 1, mask: 0x60},
		"outer.embedded.number": {offset: 12, size: 4},
		"outer.next.number":     {pointers: []int32{16}, offset: 4, size: 4},
	} {
		if got, err := (layouts{spec}).find(path); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v; want %+v", path, got, err, want)
		}
	}
	for _, path := range []string{"outer.gone", "gone.number", "outer.next.number.more"} {
		if _, err := (layouts{spec}).find(path); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

func TestLinkEventsAreNamed(t *testing.T) {
	const up, dialling, closed = unix.BPF_TCP_ESTABLISHED, unix.BPF_TCP_SYN_SENT, unix.BPF_TCP_CLOSE
	change := func(from, to uint32, errno syscall.Errno) record {
		return record{Source: tcpStateChange, State: from, Next: to, Status: int32(errno)}
	}
	for _, c := range []struct {
		record record
		want   string
	}{
		{change(dialling, up, 0), "connect: dialled by this end"},
		{change(unix.BPF_TCP_SYN_RECV, up, 0), "connect: dialled by the peer"},
		{change(dialling, closed, syscall.ECONNREFUSED), "fail: connection refused"},
		{change(up, unix.BPF_TCP_CLOSE_WAIT, 0), "close: by the peer"},
		{change(up, closed, syscall.ETIMEDOUT), "reset: connection timed out"},
		{change(up, closed, syscall.ECONNRESET), ""},
		{change(unix.BPF_TCP_LISTEN, closed, 0), ""},
		{record{Source: tcpResetReceived, State: up}, "reset: received from the peer"},
		{record{Source: tcpResetReceived, State: dialling}, ""},
		{record{Source: tcpRetransmitted, State: up, Bytes: 48}, "retransmit: 48 bytes"},
		{record{Source: cmEvent, Next: 8, Status: 28}, "fail: rejected by the peer (status 28)"},
		{record{Source: cmEvent, Next: 0}, ""},
	} {
		r := c.record
		r.Family, r.Remote4, r.RemotePort = unix.AF_INET, [4]byte{192, 0, 2, 2}, [2]byte{0x40, 0x01}
		got := ""
		e, ok := new(interpreter).event(&r)
		if ok {
			got = string(e.Kind) + ": " + e.Detail
		}
		if got != c.want || e.Remote.String() != "192.0.2.2:16385" {
			t.Errorf("got %q from %v, want %q", got, e.Remote, c.want)
		}
	}
}

func TestDropIsReportedOnceWithItsFirstCause(t *testing.T) {
	const pathConnecting, pathError = 1, 5
	in := interpreter{drops: map[uint64]record{}}
	var got []string
	feed := func(s source, state uint32, callers string) {
		r := record{Source: s, Path: 1, State: state, Remote6: netip.MustParseAddr("192.0.2.2").As16()}
		copy(r.Callers[:], callers)
		if e, ok := in.event(&r); ok {
			got = append(got, e.Detail)
		}
	}
	feed(pathDropped, pathUp, "rds_tcp_state_change [rds_tcp] tcp_done 0x0")
	feed(pathDropped, pathError, "rds_tcp_xmit [rds_tcp]")
	feed(pathShutDown, pathError, "")
	feed(pathShutDown, pathDown, "")
	feed(pathDropped, pathConnecting, "rds_connect_worker [rds]")
	feed(pathShutDown, pathError, "")
	if len(got) != 1 || got[0] != "in rds_tcp_state_change, called by tcp_done" || len(in.drops) != 0 {
		t.Errorf("got %q, with %d pending", got, len(in.drops))
	}
}

func TestMissingCapabilityIsNamed(t *testing.T) {
	for held, want := range map[capabilities]string{
		0:                                     "needs CAP_BPF and CAP_PERFMON,",
		1 << unix.CAP_BPF:                     "needs CAP_PERFMON,",
		1 << unix.CAP_PERFMON:                 "needs CAP_BPF,",
		1<<unix.CAP_BPF | 1<<unix.CAP_PERFMON: "",
		1 << unix.CAP_SYS_ADMIN:               "",
	} {
		err := held.check()
		if want == "" && err != nil || want != "" && (!errors.Is(err, unix.EPERM) || !strings.Contains(err.Error(), want)) {
			t.Errorf("%#x: got %v, want %q", held, err, want)
		}
	}
}
