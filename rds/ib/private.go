//go:build linux && !gords_portable

package ib

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/verbs"
)

// Frames are the same in all of these versions.
const (
	oldestVersion ext.Version = 0x0301 // what mainline Linux proposes
	baseVersion   ext.Version = 0x0400
	newestVersion ext.Version = 0x0401
	knownMinors               = 0b11 // of major 4
)

// mark tells the private data of a node that sends chunks. Nodes of the last release
// have another, and so each takes the other's queue pair for a kernel's.
const mark = "gC"

// The private data is two addresses and then these fields. The mark and our
// credits lie in what is padding to Linux. Linux's own field for credits stays
// zero, which keeps a kernel's flow control off.
const (
	offVersion  = 0
	offMinors   = 2
	offTOS      = 4
	offByToken  = 5
	offLinkPort = 6
	offMark     = 20
	offCredits  = 22
	fieldsLen   = 24
)

// hello is the private data of a request or a reply.
type hello struct {
	from, to netip.Addr
	version  ext.Version
	minors   uint16
	tos      uint8
	// credits is how many receives a gords node has posted. It is zero from a
	// kernel, and in a reply to one.
	credits int
	// byToken and linkPort are zero but in a request that no kernel could serve.
	byToken  bool
	linkPort uint16
}

func (h hello) encode() []byte {
	var fields [fieldsLen]byte
	binary.BigEndian.PutUint16(fields[offVersion:], uint16(h.version))
	binary.BigEndian.PutUint16(fields[offMinors:], h.minors)
	fields[offTOS] = h.tos
	if h.byToken {
		fields[offByToken] = 1
	}
	binary.BigEndian.PutUint16(fields[offLinkPort:], h.linkPort)
	if h.credits > 0 {
		copy(fields[offMark:], mark)
		binary.BigEndian.PutUint16(fields[offCredits:], uint16(h.credits))
	}
	return append(append(h.from.AsSlice(), h.to.AsSlice()...), fields[:]...)
}

func parseHello(data []byte, ipv4 bool) (hello, error) {
	addrLen := 16
	if ipv4 {
		addrLen = 4
	}
	if want := 2*addrLen + fieldsLen; len(data) < want {
		return hello{}, fmt.Errorf("private data has %d of %d bytes: %w", len(data), want, unix.EPROTO)
	}
	fields := data[2*addrLen:]
	h := hello{
		version: ext.Version(binary.BigEndian.Uint16(fields[offVersion:])),
		minors:  binary.BigEndian.Uint16(fields[offMinors:]),
		tos:     fields[offTOS],
	}
	h.from, _ = netip.AddrFromSlice(data[:addrLen])
	h.to, _ = netip.AddrFromSlice(data[addrLen : 2*addrLen])
	if string(fields[offMark:offCredits]) == mark {
		h.byToken, h.linkPort = fields[offByToken] != 0, binary.BigEndian.Uint16(fields[offLinkPort:])
		h.credits = int(binary.BigEndian.Uint16(fields[offCredits:]))
		if h.credits < minSlots || h.credits > chunkSlots {
			return hello{}, fmt.Errorf("the peer offers %d credits, and %d to %d are needed: %w", h.credits, minSlots, chunkSlots, unix.EPROTO)
		}
	}
	return h, nil
}

// commonVersion returns the version with which to answer a request. As in
// Linux, major 0 means that none was announced.
func (h hello) commonVersion() (ext.Version, error) {
	switch major := h.version >> 8; {
	case major == 4 && h.minors&0b10 != 0:
		return newestVersion, nil
	case major == 4 && h.minors&0b01 != 0, major == 0:
		return baseVersion, nil
	case h.version == oldestVersion:
		return oldestVersion, nil
	}
	return 0, versionError(h.version)
}

// chosenVersion returns the version of a reply.
func (h hello) chosenVersion() (ext.Version, error) {
	switch {
	case h.version>>8 == 0:
		return newestVersion, nil
	case h.version < oldestVersion, h.version > newestVersion:
		return 0, versionError(h.version)
	}
	return h.version, nil
}

func versionError(theirs ext.Version) error {
	return fmt.Errorf("RDS version %v is not within %v to %v; upgrade the older node: %w",
		theirs, oldestVersion, newestVersion, unix.EPROTONOSUPPORT)
}

// A refusal is this prefix, an errno in one byte, and text. A kernel reads the
// first four bytes as an integer, and ignores a refusal in which that exceeds 1.
const refusalPrefix = "\x00\x00\x00\x00gR"

func encodeRefusal(err error) []byte {
	errno, ok := errors.AsType[unix.Errno](err)
	if !ok || errno > 0xff {
		errno = unix.EAGAIN
	}
	data := append(append([]byte(refusalPrefix), byte(errno)), err.Error()...)
	return data[:min(len(data), verbs.MaxRejectData)]
}

// refusal is why a peer turned a request down.
type refusal struct {
	errno  unix.Errno
	reason string
}

func (r *refusal) Unwrap() error { return r.errno }

// Is tells access control and limits from a race or an absent peer.
func (r *refusal) Is(target error) bool {
	return target == transport.ErrRefused && (r.errno == unix.EACCES || r.errno == unix.EMFILE)
}

func (r *refusal) Error() string {
	outlook := "trying again may help"
	switch r.errno {
	case unix.EACCES, unix.EPERM, unix.EPROTO, unix.EPROTONOSUPPORT, unix.ECONNREFUSED:
		outlook = "trying again will not help until that changes"
	}
	return fmt.Sprintf("refused by the peer: %s (%s)", r.reason, outlook)
}

func parseRefusal(rejected *verbs.RejectError) *refusal {
	rest, ours := bytes.CutPrefix(rejected.Data, []byte(refusalPrefix))
	switch {
	case rejected.Reason == verbs.RejectNoListener:
		return &refusal{unix.ECONNREFUSED, "nothing listens for RDS on its RDMA device"}
	case rejected.Reason != verbs.RejectConsumer:
		return &refusal{unix.ECONNABORTED, fmt.Sprintf("its connection manager gives reason %d", rejected.Reason)}
	case !ours || len(rest) == 0 || rest[0] == 0:
		return &refusal{unix.EAGAIN, "it gives no reason; it is a kernel that is connecting too, or listens only on its other addresses"}
	}
	text, _, _ := bytes.Cut(rest[1:], []byte{0})
	return &refusal{unix.Errno(rest[0]), strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '?'
		}
		return r
	}, string(text))}
}
