//go:build linux && !gords_portable

package trace

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Kind says what happened.
type Kind string

const (
	Connect    Kind = "connect"    // a link came up
	Fail       Kind = "fail"       // an attempt to connect came to nothing
	Close      Kind = "close"      // one end closed a link in good order
	Reset      Kind = "reset"      // a link was aborted or timed out
	Retransmit Kind = "retransmit" // TCP sent a segment again
	Drop       Kind = "drop"       // the kernel's RDS gave up a connection's link
	Note       Kind = "note"       // about the tracer itself; only Time and Detail are set
)

// Event is one thing that happened to a link.
type Event struct {
	Time time.Time `json:"time"`
	Kind Kind      `json:"event"`
	// Stack is "kernel" if the kernel owns the local end, and else "gords".
	Stack     string `json:"stack,omitempty"`
	Transport string `json:"transport,omitempty"`
	// A Drop is about a connection and not a link, so its ports are zero.
	Local  netip.AddrPort `json:"local_end,omitzero"`
	Remote netip.AddrPort `json:"remote_end,omitzero"`
	// Netns is the inode number of the network namespace.
	Netns  uint32 `json:"netns,omitempty"`
	Detail string `json:"detail"`
}

// source tells which probe wrote a record.
type source uint32

const (
	tcpStateChange source = iota + 1
	tcpResetSent
	tcpResetReceived
	tcpRetransmitted
	cmEvent
	cmDisconnect
	pathDropped
	pathShutDown
)

// record is what a program sends to user space. It has no implicit padding.
// Ports and addresses are in network order, the rest in the host's.
type record struct {
	Time   uint64 // CLOCK_MONOTONIC
	Path   uint64 // identifies a path of the kernel's RDS
	Kernel uint64 // non-zero if the kernel owns the link
	Source source
	Netns  uint32
	State  uint32 // of the socket or path, before the event
	Next   uint32 // a socket's new state, or an rdma_cm event
	Status int32  // a socket's pending error, or the status of an rdma_cm event
	Bytes  uint32

	Family, Protocol      uint16
	LocalPort, RemotePort [2]byte
	Local4, Remote4       [4]byte
	Local6, Remote6       [16]byte
	Transport             [16]byte
	Callers               [96]byte
}

func (r *record) endpoint(v4 [4]byte, v6 [16]byte, port [2]byte) netip.AddrPort {
	addr := netip.AddrFrom16(v6).Unmap()
	if r.Family == unix.AF_INET {
		addr = netip.AddrFrom4(v4)
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port[:]))
}

// These are RDS_CONN_DOWN and RDS_CONN_UP.
const pathDown, pathUp = 0, 3

// interpreter turns records into events.
type interpreter struct {
	boot time.Time // when CLOCK_MONOTONIC was zero
	// drops holds the first request to drop each path, until the path is shut
	// down. Requests come in bursts, and only the first one tells the cause.
	drops map[uint64]record
}

// event reports false for a record that tells an operator nothing.
func (in *interpreter) event(r *record) (Event, bool) {
	e := Event{
		Time: in.boot.Add(time.Duration(r.Time)), Stack: "gords", Transport: "tcp", Netns: r.Netns,
		Local: r.endpoint(r.Local4, r.Local6, r.LocalPort), Remote: r.endpoint(r.Remote4, r.Remote6, r.RemotePort),
	}
	if r.Kernel != 0 {
		e.Stack = "kernel"
	}
	switch r.Source {
	case tcpStateChange, tcpResetSent, tcpResetReceived, tcpRetransmitted:
		e.Kind, e.Detail = describeTCP(r)
	case cmEvent:
		e.Transport = "rdma"
		e.Kind, e.Detail = describeCM(r)
	case cmDisconnect:
		e.Transport, e.Kind, e.Detail = "rdma", Close, "disconnected by this end"
	case pathDropped:
		if in.drops[r.Path].State != pathUp {
			in.drops[r.Path] = *r
		}
	case pathShutDown:
		first, known := in.drops[r.Path]
		delete(in.drops, r.Path)
		if known && first.State != pathUp || !known && r.State == pathDown {
			break // a failed attempt, which the link's own events have shown
		}
		e.Kind, e.Stack, e.Detail = Drop, "kernel", "cause unknown"
		e.Transport = strings.Replace(text(r.Transport[:]), "infiniband", "rdma", 1)
		if known {
			e.Detail = "in " + callers(text(first.Callers[:]))
		}
	}
	listener := e.Remote.Addr().IsUnspecified()
	return e, e.Kind != "" && !listener
}

func describeTCP(r *record) (Kind, string) {
	switch r.State {
	case unix.BPF_TCP_LISTEN, unix.BPF_TCP_TIME_WAIT, unix.BPF_TCP_NEW_SYN_RECV:
		return "", "" // not a link
	}
	dialling := r.State == unix.BPF_TCP_SYN_SENT
	switch {
	case r.Source == tcpStateChange:
		return describeStateChange(r)
	case r.Source == tcpRetransmitted && dialling:
		return Retransmit, "the request to connect"
	case r.Source == tcpRetransmitted:
		return Retransmit, fmt.Sprintf("%d bytes", r.Bytes)
	case dialling:
		return "", "" // a refusal, which the change of state reports
	case r.Source == tcpResetSent:
		return Reset, "sent by this end"
	default:
		return Reset, "received from the peer"
	}
}

func describeStateChange(r *record) (Kind, string) {
	errno := syscall.Errno(r.Status)
	switch {
	case r.Next == unix.BPF_TCP_ESTABLISHED && r.State == unix.BPF_TCP_SYN_SENT:
		return Connect, "dialled by this end"
	case r.Next == unix.BPF_TCP_ESTABLISHED:
		return Connect, "dialled by the peer"
	case r.State == unix.BPF_TCP_SYN_SENT && errno != 0:
		return Fail, errno.Error()
	case r.State == unix.BPF_TCP_SYN_SENT:
		return Fail, "given up by this end"
	case r.State != unix.BPF_TCP_ESTABLISHED:
		return "", ""
	case r.Next == unix.BPF_TCP_FIN_WAIT1:
		return Close, "by this end"
	case r.Next == unix.BPF_TCP_CLOSE_WAIT:
		return Close, "by the peer"
	case errno != 0 && errno != syscall.ECONNRESET: // resets have probes of their own
		return Reset, errno.Error()
	}
	return "", ""
}

// describeCM knows enum rdma_cm_event_type, whose values user space shares.
func describeCM(r *record) (Kind, string) {
	failure := func(what string) (Kind, string) { return Fail, fmt.Sprintf("%s (status %d)", what, r.Status) }
	switch r.Next {
	case 1:
		return failure("the peer's address is on no RDMA network")
	case 3:
		return failure("no route")
	case 5: // the response; user space completes the handshake without a further event
		return Connect, "dialled by this end"
	case 6:
		return failure("the handshake failed")
	case 7:
		return failure("the peer does not answer")
	case 8:
		return failure("rejected by the peer")
	case 9:
		return Connect, "established"
	case 10:
		return Close, "disconnected"
	case 11:
		return Reset, "the device was removed"
	case 14:
		return Reset, "the address moved to another device"
	}
	return "", ""
}

// callers tidies a list of kernel symbols, innermost first, as %ps prints them.
func callers(symbols string) string {
	var names []string
	for word := range strings.FieldsSeq(symbols) {
		if word[0] != '[' && word[0] != '0' { // a module's name, or the stack's end
			names = append(names, word)
		}
	}
	if names == nil {
		return "an unknown function"
	}
	return strings.Join(names, ", called by ")
}

func text(field []byte) string {
	s, _, _ := bytes.Cut(field, []byte{0})
	return string(s)
}
