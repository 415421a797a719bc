//go:build linux && !gords_portable && cgo

package verbs

// #include "calls.h"
import "C"

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

// sharedContext is one of librdmacm's open adapters, which serves all devices of
// this process that are on it. Its events come through one descriptor, and pile
// up in the kernel unless they are read.
type sharedContext struct {
	raw    *C.g_context
	events *watch

	mu      sync.Mutex
	devices map[*device]struct{} // changed under contexts.mu as well
}

var contexts = struct {
	mu    sync.Mutex
	byRaw map[*C.g_context]*sharedContext
}{byRaw: map[*C.g_context]*sharedContext{}}

func joinContext(d *device) (*sharedContext, error) {
	contexts.mu.Lock()
	defer contexts.mu.Unlock()
	c := contexts.byRaw[d.context]
	if c == nil {
		fd, err := unix.FcntlInt(uintptr(d.context.async_fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return nil, failure("fcntl", err)
		}
		c = &sharedContext{raw: d.context, devices: map[*device]struct{}{}}
		if c.events, err = newWatch(fd); err != nil {
			_ = unix.Close(fd)
			return nil, err
		}
		c.events.start(c.takeEvent)
		contexts.byRaw[c.raw] = c
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.devices[d] = struct{}{}
	return c, nil
}

// takeEvent reports whether there may be more events.
func (c *sharedContext) takeEvent() bool {
	var raw C.struct_g_ibv_async_event
	if result, errno := C.g_ibv_get_async_event(c.raw, &raw); result != 0 {
		return errors.Is(errno, unix.EINTR)
	}
	// Until then its queue pair cannot be destroyed, nor the address used again.
	defer C.g_ibv_ack_async_event(&raw)
	c.mu.Lock()
	defer c.mu.Unlock()
	for d := range c.devices {
		if raw.event_type >= C.G_IBV_EVENT_QP_FATAL && raw.event_type <= C.G_IBV_EVENT_PATH_MIG_ERR {
			d.passToEndpoint(uintptr(raw.element), Event(raw.event_type))
		} else {
			d.report(Event(raw.event_type))
		}
	}
	return true
}

// leave lets go of a context, which the caller's anchor still keeps alive.
//
// The kernel finishes removing some devices, Soft-RoCE among them, only when
// their last descriptor closes, and librdmacm closes a context only once it has
// seen another device. So the last user of a removed device puts /dev/null in
// the place of its descriptors, whose numbers remain librdmacm's to close.
func (c *sharedContext) leave(d *device, removed bool) {
	contexts.mu.Lock()
	defer contexts.mu.Unlock()
	c.mu.Lock()
	delete(c.devices, d)
	c.mu.Unlock()
	if len(c.devices) > 0 {
		return
	}
	delete(contexts.byRaw, c.raw)
	c.events.stop()
	_ = c.events.file.Close()
	if !removed {
		return
	}
	null, err := unix.Open("/dev/null", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(null)
	for _, fd := range []C.int{c.raw.cmd_fd, c.raw.async_fd} {
		_ = unix.Dup3(null, int(fd), unix.O_CLOEXEC)
	}
}
