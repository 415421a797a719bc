//go:build linux && !gords_portable && cgo

package verbs

/*
#include <stdlib.h>
#include "calls.h"
*/
import "C"

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// retries is the most that a queue pair can be told. For a receiver that is not
// ready it means no limit.
const retries = 7

type endpoint struct {
	*manager
	device *device
	events chan event // has room for all that one handshake yields
	err    atomic.Pointer[error]
	// chores are calls made for those who must not wait for the device. They
	// start under the device's lock, while it tracks the endpoint.
	chores sync.WaitGroup

	// Guarded by the manager's lock.
	qp           *queuePair
	remoteQP     uint32
	accepted     bool // our reply has left
	ready        bool // the queue pair can send and receive
	remoteAccess Access
}

// newEndpoint takes over a manager that has its identifier.
func (d *device) newEndpoint(m *manager, remoteQP uint32) *endpoint {
	e := &endpoint{manager: m, device: d, events: make(chan event, 8), remoteQP: remoteQP}
	d.track(e, 0)
	m.serve(e.handle)
	return e
}

func (d *device) track(e *endpoint, qp uintptr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endpoints[e] = qp
}

func (d *device) forget(e *endpoint) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.endpoints, e)
}

// handle needs the manager's lock.
func (e *endpoint) handle(ev event) {
	switch ev.kind {
	case C.G_RDMA_CM_EVENT_CONNECT_RESPONSE:
		e.remoteQP = ev.remoteQP
	case C.G_RDMA_CM_EVENT_DISCONNECTED, C.G_RDMA_CM_EVENT_REJECTED:
		e.end(ErrDisconnected)
	case C.G_RDMA_CM_EVENT_ADDR_CHANGE, C.G_RDMA_CM_EVENT_UNREACHABLE:
		// On an established connection the latter says that the peer has a new
		// hardware address. The queue pair would go on using the old one.
		e.end(ErrRerouted)
	case C.G_RDMA_CM_EVENT_DEVICE_REMOVAL:
		e.device.lose(true)
	}
	select {
	case e.events <- ev:
	default:
	}
}

// handleQPEvent needs the device's lock.
func (e *endpoint) handleQPEvent(ev Event) {
	if ev != C.G_IBV_EVENT_COMM_EST {
		e.endSoon(ev)
		return
	}
	// Data has overtaken the last message of the handshake, which may be lost.
	e.chores.Go(func() {
		_ = e.locked(func() error { C.g_rdma_notify(e.id, C.G_IBV_EVENT_COMM_EST); return nil })
	})
}

// end needs the manager's lock.
func (e *endpoint) end(cause error) {
	e.err.CompareAndSwap(nil, &cause)
	e.disconnect()
}

// endSoon needs the device's lock.
func (e *endpoint) endSoon(cause error) {
	e.err.CompareAndSwap(nil, &cause)
	e.chores.Go(e.Disconnect)
}

// step makes a call with the manager's lock, and waits for the event that means its success.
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
	case <-e.device.removed:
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
	case ev.kind == C.G_RDMA_CM_EVENT_ADDR_CHANGE:
		return ErrRerouted
	case ev.kind == C.G_RDMA_CM_EVENT_DEVICE_REMOVAL:
		return ErrRemoved
	case ev.status < 0:
		return failure(call, unix.Errno(-ev.status))
	}
	return fmt.Errorf("%s: rdma_cm event %d with status %d: %w", call, ev.kind, ev.status, unix.EHOSTUNREACH)
}

// parameters offers as many concurrent reads as the device and the peer allow.
// The caller frees its private data.
func (e *endpoint) parameters(data []byte) *C.struct_g_rdma_conn_param {
	return &C.struct_g_rdma_conn_param{
		private_data: C.CBytes(data), private_data_len: C.uint8_t(len(data)),
		responder_resources: C.G_RDMA_MAX_RESP_RES, initiator_depth: C.G_RDMA_MAX_INIT_DEPTH,
		retry_count: retries, rnr_retry_count: retries, qp_num: e.qp.raw.qp_num,
	}
}

func (e *endpoint) Connect(ctx context.Context, data []byte) ([]byte, error) {
	param := e.parameters(data)
	defer C.free(param.private_data)
	reply, err := e.step(ctx, "rdma_connect", C.G_RDMA_CM_EVENT_CONNECT_RESPONSE, func() (C.int, error) {
		result, errno := C.g_rdma_connect(e.id, param)
		return result, errno
	})
	if err != nil {
		return nil, err
	}
	return reply, e.locked(func() error {
		if err := e.makeReady(); err != nil {
			return cmp.Or(e.Err(), err)
		}
		result, errno := C.g_rdma_establish(e.id)
		return check("rdma_establish", result, errno)
	})
}

func (e *endpoint) Accept(ctx context.Context, data []byte) error {
	e.setAckTimeout()
	err := e.locked(e.checkMTU)
	if err == nil {
		err = e.locked(e.makeReady)
	}
	if err != nil {
		return err
	}
	param := e.parameters(data)
	defer C.free(param.private_data)
	_, err = e.step(ctx, "rdma_accept", C.G_RDMA_CM_EVENT_ESTABLISHED, func() (C.int, error) {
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

func (e *endpoint) Disconnect() { _ = e.locked(func() error { e.disconnect(); return nil }) }

func (e *endpoint) Err() error {
	if err := e.err.Load(); err != nil {
		return *err
	}
	return nil
}

func (e *endpoint) Close() error {
	e.stop()
	e.device.forget(e)
	e.chores.Wait()
	if e.qp != nil {
		e.Disconnect()
		C.g_ibv_destroy_qp(e.qp.raw)
		e.qp.free()
	}
	e.close()
	return nil
}
