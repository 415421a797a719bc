//go:build linux && !gords_portable && cgo

package verbs

/*
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "calls.h"
*/
import "C"

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// libraries are in the order of calls.h. One that has loaded stays; one that
// has not is tried again, since it may be installed while we run.
var libraries = struct {
	sync.Mutex
	all [2]Library
}{all: [2]Library{{Name: "libibverbs.so.1"}, {Name: "librdmacm.so.1"}}}

func loadLibraries() ([2]Library, error) {
	libraries.Lock()
	defer libraries.Unlock()
	var first error
	for i := range libraries.all {
		library := &libraries.all[i]
		if library.Path == "" {
			library.Path, library.Err = load(i, library.Name)
		}
		first = cmp.Or(first, library.Err)
	}
	return libraries.all, first
}

func load(index int, file string) (path string, err error) {
	name := C.CString(file)
	defer C.free(unsafe.Pointer(name))
	var text [512]C.char
	if C.g_load(C.int(index), name, &text[0], C.size_t(len(text))) != 0 {
		return "", fmt.Errorf("%w: %s; install rdma-core 26 or later "+
			"(on Debian: libibverbs1, librdmacm1 and ibverbs-providers)", ErrUnavailable, C.GoString(&text[0]))
	}
	return C.GoString(&text[0]), nil
}

// failure describes a failed call. Not every failure in rdma-core sets errno.
func failure(call string, errno error) error {
	err := os.NewSyscallError(call, cmp.Or(errno, error(unix.EIO)))
	if errors.Is(errno, unix.EACCES) {
		// The kernel ties an RDMA descriptor to the credentials that opened it,
		// and after setuid each thread has its own.
		return fmt.Errorf("%w (a process that changes its user or group cannot use RDMA; start it as that user)", err)
	}
	return err
}

// check serves the calls that return 0, or else an errno or -1.
func check(call string, result C.int, errno error) error {
	switch {
	case result == 0:
		return nil
	case result > 0:
		return failure(call, unix.Errno(result))
	}
	return failure(call, errno)
}

var errNoDevices = fmt.Errorf("%w: this host has no RDMA device that libibverbs can drive; "+
	"load its driver and install ibverbs-providers, or add Soft-RoCE with "+
	"\"rdma link add rxe0 type rxe netdev <interface>\"", ErrUnavailable)

// visitDevices calls visit for each device, and fails if there is none.
func visitDevices(visit func(*C.struct_g_ibv_device)) error {
	var count C.int
	list := C.g_ibv_get_device_list(&count)
	if list == nil {
		return errNoDevices
	}
	defer C.g_ibv_free_device_list(list)
	if count == 0 {
		return errNoDevices
	}
	for _, device := range unsafe.Slice(list, count) {
		visit(device)
	}
	return nil
}

func newEventChannel() (*C.struct_g_rdma_event_channel, error) {
	channel, errno := C.g_rdma_create_event_channel()
	switch {
	case channel != nil:
		return channel, nil
	case errors.Is(errno, unix.EMFILE), errors.Is(errno, unix.ENFILE):
		return nil, failure("rdma_create_event_channel", errno)
	}
	return nil, fmt.Errorf("%w: %w; run \"modprobe rdma_ucm\", and let this user open the files in /dev/infiniband",
		ErrUnavailable, os.NewSyscallError("rdma_create_event_channel", cmp.Or(errno, error(unix.ENODEV))))
}

// Survey lists the libraries, devices, ports and GIDs of this host.
func Survey() Inventory {
	loaded, err := loadLibraries()
	inventory := Inventory{Libraries: loaded[:], Err: err, LockedMemory: lockedMemoryLimit()}
	if loaded[0].Err != nil {
		return inventory
	}
	err = visitDevices(func(device *C.struct_g_ibv_device) {
		inventory.Devices = append(inventory.Devices, surveyDevice(device))
	})
	inventory.Err = cmp.Or(inventory.Err, err)
	if inventory.Err != nil {
		return inventory
	}
	var channel *C.struct_g_rdma_event_channel
	channel, inventory.Err = newEventChannel()
	if channel != nil {
		C.g_rdma_destroy_event_channel(channel)
	}
	return inventory
}

func queryDevice(context *C.g_context) (attr C.struct_g_ibv_device_attr, err error) {
	result, errno := C.g_ibv_query_device(context, &attr)
	return attr, check("ibv_query_device", result, errno)
}

func surveyDevice(device *C.struct_g_ibv_device) DeviceInfo {
	info := DeviceInfo{Name: C.GoString(&device.name[0]), IWARP: device.transport_type == C.G_IBV_TRANSPORT_IWARP}
	context, errno := C.g_ibv_open_device(device)
	if context == nil {
		info.Err = os.NewSyscallError("ibv_open_device", cmp.Or(errno, error(unix.ENODEV)))
		return info
	}
	defer C.g_ibv_close_device(context)
	attr, err := queryDevice(context)
	info.MaxWork, info.MaxRegions, info.Err = int(attr.max_qp_wr), int(attr.max_mr), err
	for i := range uint8(attr.phys_port_cnt) {
		port, err := surveyPort(context, info.Name, i+1)
		info.Ports, info.Err = append(info.Ports, port), cmp.Or(info.Err, err)
	}
	return info
}

func surveyPort(context *C.g_context, device string, number uint8) (PortInfo, error) {
	attr, err := queryPort(context, C.uint8_t(number))
	if err != nil {
		return PortInfo{Number: number}, err
	}
	port := PortInfo{
		Number:   number,
		Active:   attr.state == C.G_IBV_PORT_ACTIVE,
		Ethernet: attr.link_layer == C.G_IBV_LINK_LAYER_ETHERNET,
		MTU:      mtuBytes(attr.active_mtu),
	}
	for index := range int(attr.gid_tbl_len) {
		var gid [16]byte
		result := C.g_ibv_query_gid(context, C.uint8_t(number), C.int(index), unsafe.Pointer(&gid))
		// An unused entry is all zeros, or on InfiniBand a prefix alone.
		if result != 0 || gid == [16]byte{} || !port.Ethernet && [8]byte(gid[8:]) == [8]byte{} {
			continue
		}
		attribute := func(kind string) string {
			text, _ := os.ReadFile(strings.Join([]string{"/sys/class/infiniband", device,
				"ports", strconv.Itoa(int(number)), "gid_attrs", kind, strconv.Itoa(index)}, "/"))
			return string(bytes.TrimSpace(text))
		}
		port.GIDs = append(port.GIDs, GIDInfo{index, netip.AddrFrom16(gid).Unmap(), attribute("types"), attribute("ndevs")})
	}
	return port, nil
}

func queryPort(context *C.g_context, number C.uint8_t) (attr C.struct_g_ibv_port_attr, err error) {
	result, errno := C.g_ibv_query_port(context, number, &attr)
	return attr, check("ibv_query_port", result, errno)
}

// mtuBytes decodes an enum ibv_mtu.
func mtuBytes(mtu C.int) int { return 128 << mtu }
