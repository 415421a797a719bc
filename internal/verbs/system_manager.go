//go:build cgo

package verbs

// #include "calls.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// manager is an rdma_cm event channel and the goroutine that reads it.
type manager struct {
	channel *C.struct_g_rdma_event_channel
	file    *os.File // a duplicate of the channel's descriptor, on Go's poller
	done    chan struct{}
	removed chan struct{}

	// mu guards the fields below, and is held for every call on an identifier,
	// because taking an event changes the identifier and its queue pair.
	mu         sync.Mutex
	endpoints  map[*C.g_id]*endpoint
	listeners  map[*C.g_id]*listener
	lost       bool // removed is closed
	deviceGone bool // and not for a mere change of address
}

// event is the part of an rdma_cm event that outlives its acknowledgement.
type event struct {
	kind   C.int
	status int
	data   []byte
}

func newManager() (*manager, error) {
	channel, err := newEventChannel()
	if err != nil {
		return nil, err
	}
	fd := -1
	if err = unix.SetNonblock(int(channel.fd), true); err == nil {
		fd, err = unix.FcntlInt(uintptr(channel.fd), unix.F_DUPFD_CLOEXEC, 0)
	}
	if err != nil {
		C.g_rdma_destroy_event_channel(channel)
		return nil, fmt.Errorf("watch rdma_cm: %w", err)
	}
	m := &manager{
		channel: channel, file: os.NewFile(uintptr(fd), "rdma_cm"),
		done: make(chan struct{}), removed: make(chan struct{}),
		endpoints: map[*C.g_id]*endpoint{}, listeners: map[*C.g_id]*listener{},
	}
	go m.run()
	return m, nil
}

func (m *manager) run() {
	defer close(m.done)
	raw, err := m.file.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Read(func(uintptr) bool {
		for m.takeEvent() {
		}
		return false // until the file is closed
	})
}

// stop ends the goroutine, and takes the events that it has not seen.
func (m *manager) stop() {
	_ = m.file.Close()
	<-m.done
	for m.takeEvent() {
	}
}

func (m *manager) close() { C.g_rdma_destroy_event_channel(m.channel) }

// takeEvent reports whether there may be more events.
func (m *manager) takeEvent() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	var raw *C.struct_g_rdma_cm_event
	if result, errno := C.g_rdma_get_cm_event(m.channel, &raw); result != 0 {
		return errors.Is(errno, unix.EINTR)
	}
	id, listenID, param := raw.id, raw.listen_id, raw.conn
	e := event{kind: raw.event, status: int(raw.status)}
	if param.private_data != nil {
		e.data = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	C.g_rdma_ack_cm_event(raw)

	switch e.kind {
	case C.G_RDMA_CM_EVENT_CONNECT_REQUEST:
		m.listeners[listenID].enqueue(id, e.data, uint32(param.qp_num))
	case C.G_RDMA_CM_EVENT_DEVICE_REMOVAL, C.G_RDMA_CM_EVENT_ADDR_CHANGE:
		m.deviceGone = m.deviceGone || e.kind == C.G_RDMA_CM_EVENT_DEVICE_REMOVAL
		m.lose()
	default:
		if endpoint := m.endpoints[id]; endpoint != nil {
			endpoint.handle(e, uint32(param.qp_num))
		}
	}
	return true
}

func (m *manager) lose() {
	if m.lost {
		return
	}
	m.lost = true
	close(m.removed)
	for _, endpoint := range m.endpoints {
		endpoint.end(ErrRemoved)
	}
}

// newID needs mu.
func (m *manager) newID() (id *C.g_id, err error) {
	if m.lost {
		return nil, ErrRemoved
	}
	result, errno := C.g_rdma_create_id(m.channel, &id, nil, C.G_RDMA_PS_TCP)
	return id, check("rdma_create_id", result, errno)
}

func (m *manager) bind(local netip.AddrPort) (*C.g_id, error) {
	address, err := encodeSockaddr(local)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	id, err := m.newID()
	if err != nil {
		return nil, err
	}
	if result, errno := C.g_rdma_bind_addr(id, unsafe.Pointer(address)); result != 0 {
		C.g_rdma_destroy_id(id)
		return nil, failure("rdma_bind_addr", errno)
	}
	return id, nil
}

// backlog is how many requests wait for [Listener.Next] before more are refused.
const backlog = 1024

type listener struct {
	device   *device
	id       *C.g_id
	requests chan request
}

type request struct {
	endpoint *endpoint
	data     []byte
}

func (d *device) Listen(port uint16) (Listener, error) {
	id, err := d.cm.bind(netip.AddrPortFrom(d.local, port))
	if err != nil {
		return nil, err
	}
	d.cm.mu.Lock()
	defer d.cm.mu.Unlock()
	if result, errno := C.g_rdma_listen(id, backlog); result != 0 {
		C.g_rdma_destroy_id(id)
		return nil, failure("rdma_listen", errno)
	}
	l := &listener{d, id, make(chan request, backlog)}
	d.cm.listeners[id] = l
	return l, nil
}

// enqueue needs the manager's lock. Destroying an identifier refuses its request.
func (l *listener) enqueue(id *C.g_id, data []byte, remoteQP uint32) {
	if l == nil || len(l.requests) == cap(l.requests) {
		C.g_rdma_destroy_id(id)
		return
	}
	endpoint := l.device.newEndpoint(id)
	endpoint.remoteQP = remoteQP
	l.requests <- request{endpoint, data}
}

func (l *listener) Next(ctx context.Context) (Endpoint, []byte, error) {
	select {
	case r := <-l.requests:
		return r.endpoint, r.data, nil
	case <-l.device.cm.removed:
		return nil, nil, ErrRemoved
	case <-ctx.Done():
		return nil, nil, context.Cause(ctx)
	}
}

func (l *listener) Close() error {
	m := l.device.cm
	m.mu.Lock()
	delete(m.listeners, l.id)
	C.g_rdma_destroy_id(l.id)
	m.mu.Unlock()
	for len(l.requests) > 0 {
		_ = (<-l.requests).endpoint.Close()
	}
	return nil
}
