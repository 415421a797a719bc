//go:build linux && !gords_portable && cgo

package verbs

// An endpoint takes its queue pair through its states itself. librdmacm would do
// that too, but it opens every queue pair to the peer's reads and writes.

// #include "calls.h"
import "C"

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// rnrTimer encodes 0.32 ms: how long a sender waits when we have no receive
// posted. rdma_cm's default is 655 ms.
const rnrTimer = 10

func (q *queuePair) modify(attr *C.struct_g_ibv_qp_attr, mask C.int) error {
	result, errno := C.g_ibv_modify_qp(q.raw, attr, mask)
	return check("ibv_modify_qp", result, errno)
}

// attributesFor returns what the connection manager has agreed for a state. It
// needs the manager's lock.
func (e *endpoint) attributesFor(state C.int) (attr C.struct_g_ibv_qp_attr, mask C.int, err error) {
	attr.qp_state = state
	result, errno := C.g_rdma_init_qp_attr(e.id, &attr, &mask)
	return attr, mask, check("rdma_init_qp_attr", result, errno)
}

// moveTo needs the manager's lock.
func (e *endpoint) moveTo(q *queuePair, state C.int) error {
	attr, mask, err := e.attributesFor(state)
	if err != nil {
		return err
	}
	attr.qp_access_flags, attr.min_rnr_timer = C.uint32_t(e.remoteAccess), rnrTimer
	attr.max_dest_rd_atomic = min(attr.max_dest_rd_atomic, e.device.readsIn)
	attr.max_rd_atomic = min(attr.max_rd_atomic, e.device.readsOut)
	return q.modify(&attr, mask)
}

// makeReady lets the queue pair send and receive. It needs the manager's lock.
func (e *endpoint) makeReady() error {
	// The first state comes again, because only now is the partition known.
	for _, state := range [...]C.int{C.G_IBV_QPS_INIT, C.G_IBV_QPS_RTR, C.G_IBV_QPS_RTS} {
		if err := e.moveTo(e.qp, state); err != nil {
			return err
		}
	}
	e.ready = true
	return nil
}

// checkMTU fails for a request whose packets this port cannot take. The dialler
// chooses the path's MTU alone, and on Ethernet knows only its own. It needs the
// manager's lock.
func (e *endpoint) checkMTU() error {
	path, _, err := e.attributesFor(C.G_IBV_QPS_RTR)
	if err != nil {
		return err
	}
	port, err := queryPort(e.device.context, e.id.port_num)
	if err == nil && path.path_mtu > port.active_mtu {
		return fmt.Errorf("the dialler's RDMA MTU is %d and the listener's %d; give both interfaces one MTU: %w",
			mtuBytes(path.path_mtu), mtuBytes(port.active_mtu), unix.EMSGSIZE)
	}
	return err
}

func (e *endpoint) AllowRemoteAccess() error {
	return e.locked(func() error {
		e.remoteAccess = RemoteRead | RemoteWrite
		if !e.ready {
			return nil
		}
		return e.qp.modify(&C.struct_g_ibv_qp_attr{qp_access_flags: C.uint32_t(e.remoteAccess)}, C.G_IBV_QP_ACCESS_FLAGS)
	})
}

// disconnect needs the manager's lock. It stops the queue pair even where
// rdma_cm has no connection to end.
func (e *endpoint) disconnect() {
	if e.qp == nil {
		return
	}
	e.ready = false
	_ = e.qp.modify(&C.struct_g_ibv_qp_attr{qp_state: C.G_IBV_QPS_ERR}, C.G_IBV_QP_STATE) // only a device that is gone fails
	C.g_rdma_disconnect(e.id)
	if e.qp.stopped != nil {
		e.qp.stopped()
	}
}
