//go:build linux && !gords_portable && cgo

package verbs

// #include "calls.h"
import "C"

import (
	"context"
	"encoding/binary"
	"net/netip"
	"unsafe"
)

const resolveMilliseconds = 5000

func (o origin) Resolve(ctx context.Context, peer netip.AddrPort, tos uint8) (Endpoint, error) {
	e, err := o.resolve(ctx, peer, tos, nil)
	if err != nil {
		return nil, err
	}
	// Linux's RDS dials with this level, whatever the subnet manager says. A path
	// cannot be changed once it is resolved, so a second identifier gets a copy.
	if level := tos & 15; o.device.setsLevel && e.Route().ServiceLevel != level {
		path := e.pathWithLevel(level)
		// The first path serves too, only with another priority.
		if second, err := o.resolve(ctx, peer, tos, &path); err == nil {
			_ = e.Close()
			return second, nil
		}
	}
	return e, nil
}

// resolve looks for a path, unless it is given one.
func (o origin) resolve(ctx context.Context, peer netip.AddrPort, tos uint8, path *C.struct_g_ibv_path_data) (*endpoint, error) {
	m, err := o.device.newManager()
	if err != nil {
		return nil, err
	}
	if m.id, err = m.newID(); err != nil {
		m.close()
		return nil, err
	}
	e := o.device.newEndpoint(m, 0)
	if err = e.resolveAddress(ctx, o.local, peer, tos); err == nil {
		err = e.resolveRoute(ctx, path)
	}
	if err != nil {
		_ = e.Close()
		return nil, err
	}
	return e, nil
}

func (e *endpoint) resolveAddress(ctx context.Context, local netip.Addr, peer netip.AddrPort, tos uint8) error {
	source, err := encodeSockaddr(netip.AddrPortFrom(local, 0))
	if err != nil {
		return err
	}
	destination, err := encodeSockaddr(peer)
	if err != nil {
		return err
	}
	// Type 0 is left unset, so that the port's configured default applies.
	if tos != 0 {
		if err := e.setOption(C.G_RDMA_OPTION_ID_TOS, tos); err != nil {
			return err
		}
	}
	_, err = e.step(ctx, "rdma_resolve_addr", C.G_RDMA_CM_EVENT_ADDR_RESOLVED, func() (C.int, error) {
		result, errno := C.g_rdma_resolve_addr(e.id, unsafe.Pointer(source), unsafe.Pointer(destination), resolveMilliseconds)
		return result, errno
	})
	return err
}

func (e *endpoint) resolveRoute(ctx context.Context, path *C.struct_g_ibv_path_data) error {
	e.setAckTimeout()
	_, err := e.step(ctx, "rdma_resolve_route", C.G_RDMA_CM_EVENT_ROUTE_RESOLVED, func() (result C.int, errno error) {
		if path == nil {
			result, errno = C.g_rdma_resolve_route(e.id, resolveMilliseconds)
		} else {
			result, errno = C.g_rdma_set_option(e.id, C.G_RDMA_OPTION_IB, C.G_RDMA_OPTION_IB_PATH, unsafe.Pointer(path), C.sizeof_struct_g_ibv_path_data)
		}
		return result, errno
	})
	return err
}

func (e *endpoint) setOption(name C.int, value uint8) error {
	return e.locked(func() error {
		result, errno := C.g_rdma_set_option(e.id, C.G_RDMA_OPTION_ID, name, unsafe.Pointer(&value), 1)
		return check("rdma_set_option", result, errno)
	})
}

// setAckTimeout leaves InfiniBand alone, whose subnet manager knows its paths.
func (e *endpoint) setAckTimeout() {
	if e.device.ethernet {
		_ = e.setOption(C.G_RDMA_OPTION_ID_ACK_TIMEOUT, roceAckTimeout) // a kernel before 5.1 keeps its default
	}
}

// pathWithLevel returns the resolved path in its wire form, with another service level.
func (e *endpoint) pathWithLevel(level uint8) (path C.struct_g_ibv_path_data) {
	const exactly, reversible = 2 << 6, 1 << 7
	e.mu.Lock()
	defer e.mu.Unlock()
	from := e.id.path_rec
	if from == nil {
		return path // which the kernel refuses
	}
	path = C.struct_g_ibv_path_data{
		flags: C.G_IBV_PATH_FLAG_GMP | C.G_IBV_PATH_FLAG_PRIMARY | C.G_IBV_PATH_FLAG_BIDIRECTIONAL,
		dgid:  from.dgid, sgid: from.sgid, dlid: from.dlid, slid: from.slid, pkey: from.pkey,
		tclass: from.traffic_class, reversible_numpath: reversible | 1, class_and_level: [2]C.uint8_t{1: C.uint8_t(level)},
		mtu: exactly | from.mtu, rate: exactly | from.rate, packetlifetime: exactly | from.packet_life_time,
	}
	label := binary.BigEndian.Uint32((*[4]byte)(unsafe.Pointer(&from.flow_label))[:])
	binary.BigEndian.PutUint32((*[4]byte)(unsafe.Pointer(&path.flow_and_hops))[:], label<<8|uint32(from.hop_limit))
	return path
}

func (e *endpoint) Route() Route {
	e.mu.Lock()
	defer e.mu.Unlock()
	zone := e.device.local.Zone()
	route := Route{
		Local:     (*sockaddr)(unsafe.Pointer(&e.id.src)).decode(zone),
		Remote:    (*sockaddr)(unsafe.Pointer(&e.id.dst)).decode(zone),
		LocalGID:  netip.AddrFrom16(*(*[16]byte)(unsafe.Pointer(&e.id.sgid))),
		RemoteGID: netip.AddrFrom16(*(*[16]byte)(unsafe.Pointer(&e.id.dgid))),
		Port:      uint8(e.id.port_num),
		RemoteQP:  e.remoteQP,
	}
	if e.id.path_rec != nil {
		route.ServiceLevel = uint8(e.id.path_rec.sl)
	}
	// This asks the connection manager, and not the device.
	if attr, _, err := e.attributesFor(C.G_IBV_QPS_RTS); err == nil && e.ready {
		route.AckTimeout = ackTimeoutUnit << attr.timeout
	}
	return route
}
