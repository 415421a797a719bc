//go:build cgo

package verbs

/*
#include <stdlib.h>
#include "calls.h"
*/
import "C"

import (
	"context"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	resolveMilliseconds = 5000
	// retries is the most that a queue pair can be told. For a receiver that
	// is not ready it means no limit.
	retries = 7
	// rnrTimer encodes 0.32 ms: how long a sender waits when we have no receive
	// posted. rdma_cm's default is 655 ms.
	rnrTimer = 10
)

type endpoint struct {
	device *device
	id     *C.g_id
	events chan event // has room for all that one handshake yields

	// Guarded by the manager's lock.
	qp       *queuePair
	remoteQP uint32
	accepted bool // our reply has left
	err      error
}

// newEndpoint needs the manager's lock.
func (d *device) newEndpoint(id *C.g_id) *endpoint {
	e := &endpoint{device: d, id: id, events: make(chan event, 8)}
	d.cm.endpoints[id] = e
	return e
}

// handle needs the manager's lock.
func (e *endpoint) handle(ev event, remoteQP uint32) {
	switch ev.kind {
	case C.G_RDMA_CM_EVENT_ESTABLISHED:
		if e.remoteQP == 0 {
			e.remoteQP = remoteQP
		}
		if e.id.qp != nil {
			// A failure costs only speed, and only under overload.
			C.g_ibv_modify_qp(e.id.qp, &C.struct_g_ibv_qp_attr{min_rnr_timer: rnrTimer}, C.G_IBV_QP_MIN_RNR_TIMER)
		}
	case C.G_RDMA_CM_EVENT_DISCONNECTED, C.G_RDMA_CM_EVENT_REJECTED:
		e.end(ErrDisconnected)
	}
	select {
	case e.events <- ev:
	default:
	}
}

// end needs the manager's lock.
func (e *endpoint) end(cause error) {
	if e.err == nil {
		e.err = cause
	}
	e.disconnect()
}

// disconnect needs the manager's lock. It stops the queue pair even where
// rdma_cm has no connection to end.
func (e *endpoint) disconnect() {
	if e.id.qp != nil {
		C.g_rdma_disconnect(e.id)
	}
}

func (e *endpoint) locked(call func() error) error {
	e.device.cm.mu.Lock()
	defer e.device.cm.mu.Unlock()
	return call()
}

// step makes a call, and waits for the event that means its success.
func (e *endpoint) step(ctx context.Context, name string, want C.int, call func() (C.int, error)) ([]byte, error) {
	err := e.locked(func() error {
		result, errno := call()
		return check(name, result, errno)
	})
	if err != nil {
		return nil, err
	}
	select {
	case ev := <-e.events:
		if ev.kind != want {
			return nil, ev.failure(name)
		}
		return ev.data, nil
	case <-e.device.cm.removed:
		return nil, ErrRemoved
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (ev event) failure(call string) error {
	switch {
	case ev.kind == C.G_RDMA_CM_EVENT_REJECTED:
		return &RejectError{Reason: ev.status, Data: ev.data}
	case ev.kind == C.G_RDMA_CM_EVENT_DISCONNECTED:
		return ErrDisconnected
	case ev.status < 0:
		return failure(call, unix.Errno(-ev.status))
	}
	return fmt.Errorf("%s: rdma_cm event %d with status %d: %w", call, ev.kind, ev.status, unix.EHOSTUNREACH)
}

func (d *device) Resolve(ctx context.Context, peer netip.AddrPort, tos uint8) (Endpoint, error) {
	source, err := encodeSockaddr(netip.AddrPortFrom(d.local, 0))
	if err != nil {
		return nil, err
	}
	destination, err := encodeSockaddr(peer)
	if err != nil {
		return nil, err
	}
	d.cm.mu.Lock()
	id, err := d.cm.newID()
	if err != nil {
		d.cm.mu.Unlock()
		return nil, err
	}
	e := d.newEndpoint(id)
	d.cm.mu.Unlock()
	if err := e.resolve(ctx, source, destination, tos); err != nil {
		_ = e.Close()
		return nil, err
	}
	return e, nil
}

func (e *endpoint) resolve(ctx context.Context, source, destination *sockaddr, tos uint8) error {
	// Type 0 is left unset, so that the port's configured default applies.
	if tos != 0 {
		err := e.locked(func() error {
			result, errno := C.g_rdma_set_option(e.id, C.G_RDMA_OPTION_ID, C.G_RDMA_OPTION_ID_TOS, unsafe.Pointer(&tos), 1)
			return check("rdma_set_option", result, errno)
		})
		if err != nil {
			return err
		}
	}
	_, err := e.step(ctx, "rdma_resolve_addr", C.G_RDMA_CM_EVENT_ADDR_RESOLVED, func() (C.int, error) {
		result, errno := C.g_rdma_resolve_addr(e.id, unsafe.Pointer(source), unsafe.Pointer(destination), resolveMilliseconds)
		return result, errno
	})
	if err != nil {
		return err
	}
	_, err = e.step(ctx, "rdma_resolve_route", C.G_RDMA_CM_EVENT_ROUTE_RESOLVED, func() (C.int, error) {
		result, errno := C.g_rdma_resolve_route(e.id, resolveMilliseconds)
		return result, errno
	})
	return err
}

func (e *endpoint) Route() Route {
	e.device.cm.mu.Lock()
	defer e.device.cm.mu.Unlock()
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
	return route
}

// parameters offers as many concurrent reads as the device and the peer allow.
// The caller frees its private data.
func parameters(data []byte) *C.struct_g_rdma_conn_param {
	return &C.struct_g_rdma_conn_param{
		private_data: C.CBytes(data), private_data_len: C.uint8_t(len(data)),
		responder_resources: C.G_RDMA_MAX_RESP_RES, initiator_depth: C.G_RDMA_MAX_INIT_DEPTH,
		retry_count: retries, rnr_retry_count: retries,
	}
}

func (e *endpoint) Connect(ctx context.Context, data []byte) ([]byte, error) {
	param := parameters(data)
	defer C.free(param.private_data)
	return e.step(ctx, "rdma_connect", C.G_RDMA_CM_EVENT_ESTABLISHED, func() (C.int, error) {
		result, errno := C.g_rdma_connect(e.id, param)
		return result, errno
	})
}

func (e *endpoint) Accept(ctx context.Context, data []byte) error {
	param := parameters(data)
	defer C.free(param.private_data)
	_, err := e.step(ctx, "rdma_accept", C.G_RDMA_CM_EVENT_ESTABLISHED, func() (C.int, error) {
		result, errno := C.g_rdma_accept(e.id, param)
		e.accepted = result == 0
		return result, errno
	})
	return err
}

func (e *endpoint) Reject(data []byte) error {
	return e.locked(func() error {
		// Linux would go on repeating our reply for over a minute, and block
		// Close until then. Close alone stops the reply, and refuses too.
		if e.accepted {
			return nil
		}
		result, errno := C.g_rdma_reject(e.id, unsafe.Pointer(unsafe.SliceData(data)), C.uint8_t(len(data)))
		return check("rdma_reject", result, errno)
	})
}

func (e *endpoint) Disconnect() {
	e.device.cm.mu.Lock()
	defer e.device.cm.mu.Unlock()
	e.disconnect()
}

func (e *endpoint) Err() error { return e.locked(func() error { return e.err }) }

func (e *endpoint) Close() error {
	return e.locked(func() error {
		delete(e.device.cm.endpoints, e.id)
		if e.qp != nil {
			e.disconnect()
			C.g_rdma_destroy_qp(e.id)
			e.qp.free()
		}
		result, errno := C.g_rdma_destroy_id(e.id)
		return check("rdma_destroy_id", result, errno)
	})
}
