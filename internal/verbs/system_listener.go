//go:build linux && !gords_portable && cgo

package verbs

// #include "calls.h"
import "C"

import (
	"context"
	"unsafe"
)

// backlog is how many requests wait for [Listener.Next] before more are refused.
const backlog = 1024

type listener struct {
	*manager
	origin   origin
	device   *device
	port     uint16
	requests chan request
}

type request struct {
	endpoint *endpoint
	data     []byte
}

func (o origin) Listen(port uint16) (Listener, error) {
	m, err := o.device.newManager()
	if err != nil {
		return nil, err
	}
	l := &listener{m, o, o.device, port, make(chan request, backlog)}
	if err := l.listen(); err != nil {
		m.close()
		return nil, err
	}
	l.port = (*sockaddr)(unsafe.Pointer(&l.id.src)).decode("").Port()
	m.serve(l.handle)
	return l, nil
}

// listen replaces the identifier, which needs mu once events are served.
func (l *listener) listen() (err error) {
	l.replaceID(nil)
	if l.id, err = l.origin.bind(l.manager, l.port); err != nil {
		return err
	}
	result, errno := C.g_rdma_listen(l.id, backlog)
	return check("rdma_listen", result, errno)
}

func (l *listener) handle(e event) {
	switch e.kind {
	case C.G_RDMA_CM_EVENT_CONNECT_REQUEST:
		if !l.enqueue(e) {
			C.g_rdma_destroy_id(e.id) // which refuses the request
		}
	case C.G_RDMA_CM_EVENT_ADDR_CHANGE:
		l.device.renew(l.listen)
	case C.G_RDMA_CM_EVENT_DEVICE_REMOVAL:
		l.device.lose(true)
	}
}

// enqueue moves the identifier of a request to an endpoint, if there is room.
func (l *listener) enqueue(e event) bool {
	if len(l.requests) == cap(l.requests) {
		return false
	}
	m, err := l.device.newManager()
	if err != nil {
		return false
	}
	if C.g_rdma_migrate_id(e.id, m.channel) != 0 {
		m.close()
		return false
	}
	m.id = e.id
	l.requests <- request{l.device.newEndpoint(m, e.remoteQP), e.data}
	return true
}

func (l *listener) Port() uint16 { return l.port }

func (l *listener) Next(ctx context.Context) (Endpoint, []byte, error) {
	select {
	case r := <-l.requests:
		return r.endpoint, r.data, nil
	case <-l.device.removed:
		return nil, nil, ErrRemoved
	case <-ctx.Done():
		return nil, nil, context.Cause(ctx)
	}
}

func (l *listener) Close() error {
	l.close()
	for len(l.requests) > 0 {
		_ = (<-l.requests).endpoint.Close()
	}
	return nil
}
