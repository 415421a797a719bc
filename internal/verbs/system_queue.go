//go:build linux && !gords_portable && cgo

package verbs

/*
#cgo nocallback g_post_send
#cgo nocallback g_post_recv
#cgo nocallback g_poll
#cgo nocallback g_arm
#cgo nocallback g_next_cq
#include <stdlib.h>
#include "calls.h"
*/
import "C"

import (
	"encoding/binary"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

type channel struct {
	raw    *C.struct_g_ibv_comp_channel
	vector int

	mu     sync.Mutex
	queues []*completionQueue
}

func (d *device) NewChannel(vector int) (Channel, error) {
	raw, errno := C.g_ibv_create_comp_channel(d.context)
	if raw == nil {
		return nil, failure("ibv_create_comp_channel", errno)
	}
	c := &channel{raw: raw, vector: vector}
	if err := unix.SetNonblock(c.Descriptor(), true); err != nil {
		_ = c.Close()
		return nil, failure("fcntl", err)
	}
	return c, nil
}

func (c *channel) Descriptor() int { return int(c.raw.fd) }

func (c *channel) Next() (CQ, error) {
	event := C.g_next_cq(c.raw)
	if errno := unix.Errno(event.error); errno != 0 && errno != unix.EAGAIN && errno != unix.EINTR {
		return nil, failure("ibv_get_cq_event", errno)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, q := range c.queues {
		if q.raw == event.cq {
			return q, nil
		}
	}
	return nil, nil
}

func (c *channel) Close() error {
	result, errno := C.g_ibv_destroy_comp_channel(c.raw)
	return check("ibv_destroy_comp_channel", result, errno)
}

type completionQueue struct {
	channel *channel
	raw     *C.struct_g_ibv_cq
	polled  []C.struct_g_ibv_wc
}

const pollBatch = 32

func (c *channel) NewCQ(entries int) (CQ, error) {
	raw, errno := C.g_ibv_create_cq(c.raw.context, C.int(entries), nil, c.raw, C.int(c.vector))
	if raw == nil {
		return nil, failure("ibv_create_cq", errno)
	}
	q := &completionQueue{c, raw, make([]C.struct_g_ibv_wc, pollBatch)}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queues = append(c.queues, q)
	return q, nil
}

func (q *completionQueue) Poll(dst []Completion) (int, error) {
	total := 0
	for total < len(dst) {
		want := min(len(dst)-total, pollBatch)
		n := int(C.g_poll(q.raw, C.int(want), &q.polled[0]))
		if n < 0 {
			return total, failure("ibv_poll_cq", nil)
		}
		for i := range n {
			wc := &q.polled[i]
			dst[total+i] = Completion{
				ID: uint64(wc.wr_id), Status: Status(wc.status), Len: uint32(wc.byte_len),
				Immediate: binary.BigEndian.Uint32(immediate(&wc.imm_data)),
			}
		}
		total += n
		if n < want {
			break
		}
	}
	return total, nil
}

func immediate(field *[4]C.uint8_t) []byte { return (*[4]byte)(unsafe.Pointer(field))[:] }

func (q *completionQueue) Arm() error { return check("ibv_req_notify_cq", C.g_arm(q.raw), nil) }

func (q *completionQueue) Close() error {
	c := q.channel
	c.mu.Lock()
	c.queues = slices.DeleteFunc(c.queues, func(other *completionQueue) bool { return other == q })
	c.mu.Unlock()
	result, errno := C.g_ibv_destroy_cq(q.raw)
	return check("ibv_destroy_cq", result, errno)
}

// postBatch is the most requests that go to the device in one call.
const postBatch = 64

// chains is where requests are built. It is C memory, since it points into itself.
type chains struct {
	sends              [postBatch]C.struct_g_ibv_send_wr
	recvs              [postBatch]C.struct_g_ibv_recv_wr
	sendSGEs, recvSGEs [postBatch]C.struct_g_ibv_sge
}

type queuePair struct {
	raw       *C.struct_g_ibv_qp
	stopped   func()
	maxInline int
	*chains
}

// inlineSizes are tried in turn, since a device tells its limit only by refusing. More
// would make each entry of a send queue larger than 256 bytes.
var inlineSizes = [...]C.uint32_t{192, 96, 0}

func (d *device) createQP(attr C.struct_g_ibv_qp_init_attr) (raw *C.struct_g_ibv_qp, maxInline int, errno error) {
	for _, size := range inlineSizes {
		granted := attr
		granted.cap.max_inline_data = size
		raw, errno = C.g_ibv_create_qp(d.pd, &granted)
		if raw != nil {
			return raw, int(size), nil
		}
	}
	return nil, 0, failure("ibv_create_qp", errno)
}

func (e *endpoint) CreateQP(config QPConfig) (QP, error) {
	sendCQ, sendOK := config.SendCQ.(*completionQueue)
	recvCQ, recvOK := config.RecvCQ.(*completionQueue)
	if !sendOK || !recvOK {
		return nil, failure("ibv_create_qp", unix.EINVAL)
	}
	attr := C.struct_g_ibv_qp_init_attr{
		send_cq: sendCQ.raw, recv_cq: recvCQ.raw, qp_type: C.G_IBV_QPT_RC,
		cap: C.struct_g_ibv_qp_cap{
			max_send_wr: C.uint32_t(config.SendSlots), max_recv_wr: C.uint32_t(config.RecvSlots),
			max_send_sge: 1, max_recv_sge: 1,
		},
	}
	memory := C.calloc(1, C.size_t(unsafe.Sizeof(chains{})))
	if memory == nil {
		return nil, failure("calloc", unix.ENOMEM)
	}
	qp := &queuePair{stopped: config.Stopped, chains: (*chains)(memory)}
	err := e.locked(func() error {
		raw, maxInline, err := e.device.createQP(attr)
		if err != nil {
			return err
		}
		qp.raw, qp.maxInline = raw, maxInline
		if err := e.moveTo(qp, C.G_IBV_QPS_INIT); err != nil {
			C.g_ibv_destroy_qp(raw)
			return err
		}
		e.qp = qp
		e.device.track(e, uintptr(unsafe.Pointer(qp.raw)))
		return nil
	})
	if err != nil {
		qp.free()
		return nil, err
	}
	return qp, nil
}

func (q *queuePair) free() { C.free(unsafe.Pointer(q.chains)) }

func (q *queuePair) Number() uint32 { return uint32(q.raw.qp_num) }

func (q *queuePair) MaxInline() int { return q.maxInline }

func (w *Work) sge() C.struct_g_ibv_sge {
	return C.struct_g_ibv_sge{addr: C.uint64_t(Address(w.Buf)), length: C.uint32_t(len(w.Buf)), lkey: C.uint32_t(w.LocalKey)}
}

func (q *queuePair) PostSend(work []Work) error {
	for len(work) > 0 {
		n := min(len(work), postBatch)
		var next *C.struct_g_ibv_send_wr
		for i := n - 1; i >= 0; i-- {
			w, wr := &work[i], &q.sends[i]
			q.sendSGEs[i] = w.sge()
			wr.wr_id, wr.next, wr.sg_list, wr.num_sge = C.uint64_t(w.ID), next, &q.sendSGEs[i], C.int(min(len(w.Buf), 1))
			binary.BigEndian.PutUint32(immediate(&wr.imm_data), w.Immediate)
			wr.opcode, wr.send_flags = C.uint32_t(w.Op), C.uint32_t(w.Flags)
			wr.remote_addr, wr.rkey = C.uint64_t(w.RemoteAddr), C.uint32_t(w.RemoteKey)
			next = wr
		}
		if err := check("ibv_post_send", C.g_post_send(q.raw, next), nil); err != nil {
			return err
		}
		work = work[n:]
	}
	return nil
}

func (q *queuePair) PostRecv(work []Work) error {
	for len(work) > 0 {
		n := min(len(work), postBatch)
		var next *C.struct_g_ibv_recv_wr
		for i := n - 1; i >= 0; i-- {
			w, wr := &work[i], &q.recvs[i]
			q.recvSGEs[i] = w.sge()
			wr.wr_id, wr.next, wr.sg_list, wr.num_sge = C.uint64_t(w.ID), next, &q.recvSGEs[i], 1
			next = wr
		}
		if err := check("ibv_post_recv", C.g_post_recv(q.raw, next), nil); err != nil {
			return err
		}
		work = work[n:]
	}
	return nil
}
