//go:build linux && !gords_portable && cgo

package verbs

// #include "calls.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// watch is a goroutine that reads the events of one descriptor.
type watch struct {
	file *os.File
	done sync.WaitGroup
}

// newWatch takes over fd, unless it fails.
func newWatch(fd int) (*watch, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, fmt.Errorf("watch for RDMA events: %w", err)
	}
	return &watch{file: os.NewFile(uintptr(fd), "RDMA events")}, nil
}

// start calls take whenever there may be an event, until it reports that there was none.
func (w *watch) start(take func() bool) {
	w.done.Go(func() {
		raw, err := w.file.SyscallConn()
		if err != nil {
			return
		}
		_ = raw.Read(func(uintptr) bool {
			for take() {
			}
			return false // until the deadline
		})
	})
}

// stop ends the goroutine, and leaves the descriptor open.
func (w *watch) stop() {
	_ = w.file.SetReadDeadline(time.Unix(1, 0))
	w.done.Wait()
}

// manager is an rdma_cm event channel, with one identifier on it.
//
// Identifiers do not share channels, because taking an event may change the
// identifier and command the device to change its queue pair. So no other call on
// the identifier may run meanwhile, and no other event can be taken.
type manager struct {
	*watch
	channel *C.struct_g_rdma_event_channel

	mu sync.Mutex // held for every call on id, and while an event is handled
	id *C.g_id
}

// event is the part of an rdma_cm event that outlives its acknowledgement.
type event struct {
	id       *C.g_id
	kind     C.int
	status   int
	data     []byte
	remoteQP uint32
}

func newManager() (*manager, error) {
	channel, err := newEventChannel()
	if err != nil {
		return nil, err
	}
	w, err := newWatch(int(channel.fd))
	if err != nil {
		C.g_rdma_destroy_event_channel(channel)
		return nil, err
	}
	return &manager{watch: w, channel: channel}, nil
}

// serve passes each event to handle, with mu held.
func (m *manager) serve(handle func(event)) { m.start(func() bool { return m.takeEvent(handle) }) }

// takeEvent reports whether there may be more events.
func (m *manager) takeEvent(handle func(event)) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	var raw *C.struct_g_rdma_cm_event
	if result, errno := C.g_rdma_get_cm_event(m.channel, &raw); result != 0 {
		return errors.Is(errno, unix.EINTR)
	}
	param := raw.conn
	e := event{id: raw.id, kind: raw.event, status: int(raw.status), remoteQP: uint32(param.qp_num)}
	if param.private_data != nil {
		e.data = C.GoBytes(param.private_data, C.int(param.private_data_len))
	}
	C.g_rdma_ack_cm_event(raw)
	handle(e)
	return true
}

// locked makes a call on the identifier, unless that is gone.
func (m *manager) locked(call func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.id == nil {
		return os.ErrClosed
	}
	return call()
}

func (m *manager) newID() (id *C.g_id, err error) {
	result, errno := C.g_rdma_create_id(m.channel, &id, nil, C.G_RDMA_PS_TCP)
	return id, check("rdma_create_id", result, errno)
}

func (m *manager) bind(local netip.AddrPort) (*C.g_id, error) {
	address, err := encodeSockaddr(local)
	if err != nil {
		return nil, err
	}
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

// replaceID destroys the identifier. It needs mu.
func (m *manager) replaceID(next *C.g_id) {
	if m.id != nil {
		C.g_rdma_destroy_id(m.id)
	}
	m.id = next
}

func (m *manager) close() {
	m.stop()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.replaceID(nil)
	_ = m.file.Close()
	m.channel.fd = -1 // or it would be closed twice
	C.g_rdma_destroy_event_channel(m.channel)
}
