//go:build cgo

package verbs

// #include "calls.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

type system struct{}

// System returns the provider of this host's devices.
func System() Provider { return system{} }

type device struct {
	local      netip.Addr
	attributes Attributes
	context    *C.g_context
	pd         unsafe.Pointer
	// anchor is bound to the address. It keeps librdmacm's context alive, and
	// hears of the device's removal.
	anchor *C.g_id
	cm     *manager
}

func (system) Open(local netip.Addr) (_ Device, err error) {
	if local.IsLoopback() {
		return nil, fmt.Errorf("%w: %v is a loopback address; use an address of an RDMA interface", ErrUnavailable, local)
	}
	if _, err := loadLibraries(); err != nil {
		return nil, err
	}
	var names []string
	err = visitDevices(func(d *C.struct_g_ibv_device) { names = append(names, C.GoString(&d.name[0])) })
	if err != nil {
		return nil, err
	}
	d := &device{local: local}
	if d.cm, err = newManager(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = d.Close()
		}
	}()
	d.anchor, err = d.cm.bind(netip.AddrPortFrom(local, 0))
	if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EADDRNOTAVAIL) || err == nil && d.anchor.verbs == nil {
		return nil, fmt.Errorf("%w: %v is on none of the RDMA devices %v; "+
			"use an address of an interface that \"rdma link\" lists", ErrUnavailable, local, names)
	}
	if err != nil {
		return nil, err
	}
	d.context = d.anchor.verbs
	contexts.hold(d.context)
	return d, d.setUp()
}

func (d *device) setUp() error {
	name := C.GoString(&d.context.device.name[0])
	if d.context.device.transport_type == C.G_IBV_TRANSPORT_IWARP {
		return fmt.Errorf("%w: %s is an iWARP device; RDS needs InfiniBand or RoCE", ErrUnavailable, name)
	}
	attr, err := queryDevice(d.context)
	if err != nil {
		return err
	}
	d.attributes = Attributes{Name: name, MaxWork: int(min(attr.max_qp_wr, attr.max_cqe)), MaxRegions: int(attr.max_mr)}
	pd, errno := C.g_ibv_alloc_pd(d.context)
	if pd == nil {
		return failure("ibv_alloc_pd", errno)
	}
	d.pd = pd
	return nil
}

func (d *device) Attributes() Attributes {
	attributes := d.attributes
	attributes.LockedMemory = lockedMemoryLimit()
	return attributes
}

func (d *device) Removed() <-chan struct{} { return d.cm.removed }

func (d *device) Close() (err error) {
	d.cm.stop()
	if d.pd != nil {
		result, errno := C.g_ibv_dealloc_pd(d.pd)
		err = check("ibv_dealloc_pd", result, errno)
	}
	if d.context != nil {
		contexts.release(d.context, d.cm.deviceGone)
	}
	if d.anchor != nil {
		C.g_rdma_destroy_id(d.anchor)
	}
	d.cm.close()
	return err
}

// contextUsers counts the devices that share each of librdmacm's contexts.
type contextUsers struct {
	mu    sync.Mutex
	count map[*C.g_context]int
}

var contexts = contextUsers{count: map[*C.g_context]int{}}

func (u *contextUsers) hold(context *C.g_context) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.count[context]++
}

// release lets go of a context, which the caller's anchor still keeps alive.
//
// The kernel finishes removing some devices, Soft-RoCE among them, only when
// their last descriptor closes, and librdmacm closes a context only once it has
// seen another device. So the last user of a removed device puts /dev/null in
// the place of its descriptors, whose numbers remain librdmacm's to close.
func (u *contextUsers) release(context *C.g_context, removed bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.count[context]--; u.count[context] > 0 {
		return
	}
	delete(u.count, context)
	if !removed {
		return
	}
	null, err := unix.Open("/dev/null", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(null)
	for _, fd := range []C.int{context.cmd_fd, context.async_fd} {
		_ = unix.Dup3(null, int(fd), unix.O_CLOEXEC)
	}
}

type region struct {
	mr                  *C.struct_g_ibv_mr
	localKey, remoteKey uint32
}

func (d *device) Register(buf []byte, iova uint64, access Access) (Region, error) {
	mr, errno := C.g_ibv_reg_mr_iova(d.pd, C.uintptr_t(Address(buf)), C.size_t(len(buf)), C.uint64_t(iova), C.int(access))
	if mr == nil {
		return nil, failure("ibv_reg_mr_iova", errno)
	}
	return &region{mr, uint32(mr.lkey), uint32(mr.rkey)}, nil
}

func (r *region) LocalKey() uint32  { return r.localKey }
func (r *region) RemoteKey() uint32 { return r.remoteKey }

func (r *region) Close() error {
	result, errno := C.g_ibv_dereg_mr(r.mr)
	return check("ibv_dereg_mr", result, errno)
}
