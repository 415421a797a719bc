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
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// retries is the most that a queue pair can be told. For a receiver that
	// is not ready it means no limit.
	retries = 7
	// rnrTimer encodes 0.32 ms: how long a sender waits when we have no receive
	// posted. rdma_cm's default is 655 ms.
	rnrTimer = 10
)

type endpoint struct {
	*manager
	device *device
	events chan event // has room for all that one handshake yields
	err    atomic.Pointer[error]
	// chores are calls made for those who must not wait for the device. They
	// start under the device's lock, while it tracks the endpoint.
	chores sync.WaitGroup

	// Guarded by the manager's lock.
	qp       *queuePair
	remoteQP uint32
	accepted bool // our reply has left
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
	case C.G_RDMA_CM_EVENT_ESTABLISHED:
		if e.remoteQP == 0 {
			e.remoteQP = ev.remoteQP
		}
		if e.id.qp != nil {
			// A failure costs only speed, and only under overload.
			C.g_ibv_modify_qp(e.id.qp, &C.struct_g_ibv_qp_attr{min_rnr_timer: rnrTimer}, C.G_IBV_QP_MIN_RNR_TIMER)
		}
	case C.G_RDMA_CM_EVENT_DISCONNECTED, C.G_RDMA_CM_EVENT_REJECTED:
		e.end(ErrDisconnected)
	case C.G_RDMA_CM_EVENT_ADDR_CHANGE, C.G_RDMA_CM_EVENT_UNREACHABLE:
		// On an established connection the latter says that the next hop has a new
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

// disconnect needs the manager's lock. It stops the queue pair even where
// rdma_cm has no connection to end.
func (e *endpoint) disconnect() {
	if e.id.qp != nil {
		C.g_rdma_disconnect(e.id)
	}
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
	e.setAckTimeout()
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
		e.disconnect()
		C.g_rdma_destroy_qp(e.id)
		e.qp.free()
	}
	e.close()
	return nil
}
