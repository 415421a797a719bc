//go:build linux && !gords_portable

package stress

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
)

// The options block has three forms, all packed and big-endian. The first is
// blockV1. The second puts a version before it and blockV2 after it. The third,
// which IPv6 always uses, goes on with blockV3.
type (
	blockV1 struct {
		Depth, RequestSize, AckSize, RDMASize uint32
		Passive, Active                       [4]byte
		Port, Tasks                           uint16
		Seconds                               uint32

		SummaryOnly, RealTime, Trace, Verify, ShowParams, ShowPerfdata, CongestionMonitor bool
		UseOnce, GetMR, Fence, CacheKeys, KeyOMeter                                       bool
		SuppressWarnings, OneWay                                                          bool

		Mode                              uint8
		Vector, Alignment, ConnectRetries uint32
	}
	blockV2 struct {
		TOS   uint8
		Async bool
	}
	blockV3 struct {
		Passive, Active [16]byte
		Scope           uint32
	}
)

const (
	versionLen = 16
	// jsonMarkAt is where a version asks for the JSON exchange, and so bounds
	// the version proper and its NUL.
	jsonMarkAt = 8

	// A passive C tool understands the longer forms only with its own version.
	// These are the latest without and with IPv6.
	defaultVersion4 = "2.0.7"
	defaultVersion6 = "2.3.0"
)

var errJSONExchange = errors.New("the peer asks for the JSON exchange of options, which gords does not have; " +
	"run it without --disable-inq, --always-bursty and --sync-always-bursty")

func isDigit(b byte) bool { return '0' <= b && b <= '9' }

// encodeBlock returns the shortest form that holds o. The version may be empty.
func encodeBlock(o *Options, version string) []byte {
	v1 := blockV1{
		Depth: o.Depth, RequestSize: o.RequestSize, AckSize: o.AckSize, RDMASize: o.RDMASize,
		Port: o.Port, Tasks: o.Tasks, Seconds: o.Seconds,
		SummaryOnly: o.SummaryOnly, RealTime: o.RealTime, Trace: o.Trace, Verify: o.Verify,
		ShowParams: o.ShowParams, ShowPerfdata: o.ShowPerfdata, CongestionMonitor: o.CongestionMonitor,
		UseOnce: o.UseOnce, GetMR: o.GetMR, Fence: o.Fence, CacheKeys: o.CacheKeys, KeyOMeter: o.KeyOMeter,
		SuppressWarnings: true, OneWay: o.OneWay,
		Mode: o.Mode, Vector: o.Vector, Alignment: o.Alignment, ConnectRetries: o.ConnectRetries,
	}
	var name [versionLen]byte
	v2 := blockV2{o.TOS, o.Async}
	if o.Passive.Is6() {
		copy(name[:], cmp.Or(version, defaultVersion6))
		b := appendPacked(appendPacked(name[:], v1), v2)
		return appendPacked(b, blockV3{Passive: o.Passive.As16(), Active: o.Active.As16()})
	}
	v1.Passive, v1.Active = o.Passive.As4(), o.Active.As4()
	if v2 == (blockV2{}) {
		return appendPacked(nil, v1)
	}
	copy(name[:], cmp.Or(version, defaultVersion4))
	return appendPacked(appendPacked(name[:], v1), v2)
}

func appendPacked[T blockV1 | blockV2 | blockV3](b []byte, part T) []byte {
	b, _ = binary.Append(b, binary.BigEndian, part) // fails only for types of no fixed size
	return b
}

// readBlock reads exactly one block, and returns only options that can be run.
// Whether the control connection is IPv6 tells the third form from the second.
func readBlock(r io.Reader, ipv6 bool) (Options, error) {
	var (
		head [versionLen]byte
		v1   blockV1
		v2   blockV2
		v3   blockV3
	)
	_, err := io.ReadFull(r, head[:])
	// The first form opens with the high byte of a depth, which is zero.
	versioned := isDigit(head[0])
	if !versioned {
		r = io.MultiReader(bytes.NewReader(head[:]), r)
	}
	if err == nil {
		err = binary.Read(r, binary.BigEndian, &v1)
	}
	if err == nil && versioned {
		err = binary.Read(r, binary.BigEndian, &v2)
	}
	if err == nil && versioned && ipv6 {
		err = binary.Read(r, binary.BigEndian, &v3)
	}
	if err != nil {
		return Options{}, fmt.Errorf("%w: %w", errStranger, err)
	}
	if versioned && bytes.HasPrefix(head[jsonMarkAt:], []byte("json")) {
		return Options{}, errJSONExchange
	}

	o := Options{
		Passive: netip.AddrFrom4(v1.Passive), Active: netip.AddrFrom4(v1.Active),
		Depth: v1.Depth, RequestSize: v1.RequestSize, AckSize: v1.AckSize, RDMASize: v1.RDMASize,
		Port: v1.Port, Tasks: v1.Tasks, Seconds: v1.Seconds, TOS: v2.TOS, Async: v2.Async,
		SummaryOnly: v1.SummaryOnly, RealTime: v1.RealTime, Trace: v1.Trace, Verify: v1.Verify,
		ShowParams: v1.ShowParams, ShowPerfdata: v1.ShowPerfdata, CongestionMonitor: v1.CongestionMonitor,
		UseOnce: v1.UseOnce, GetMR: v1.GetMR, Fence: v1.Fence, CacheKeys: v1.CacheKeys, KeyOMeter: v1.KeyOMeter,
		OneWay: v1.OneWay, Mode: v1.Mode, Vector: v1.Vector, Alignment: v1.Alignment, ConnectRetries: v1.ConnectRetries,
	}
	if ipv6 {
		o.Passive, o.Active = netip.AddrFrom16(v3.Passive), netip.AddrFrom16(v3.Active)
	}
	if err = o.validate(); err == nil && o.Active.IsUnspecified() {
		err = errors.New("they lack its address")
	}
	if err != nil && (!versioned || !bytes.Contains(head[:4], []byte("."))) {
		return Options{}, fmt.Errorf("%w: %w", errStranger, err)
	} else if err != nil {
		return Options{}, fmt.Errorf("the peer's options cannot be run: %w", err)
	}
	return o, nil
}
