//go:build linux && !gords_portable && cgo

package verbs

// #include "calls.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

type system struct{}

// System returns the provider of this host's devices.
func System() Provider { return system{} }

type device struct {
	origin
	attributes Attributes
	context    *C.g_context
	shared     *sharedContext
	pd         unsafe.Pointer
	ethernet   bool
	// readsIn and readsOut are how many reads a queue pair can serve, and await.
	readsIn, readsOut C.uint8_t
	// setsLevel says that the service level of a route follows the type of
	// service. On Ethernet the interface's own mapping decides.
	setsLevel bool
	// anchor is bound to the address. It keeps librdmacm's context alive, and
	// hears of the device's removal.
	anchor *manager

	events  chan Event
	removed chan struct{}
	gone    atomic.Bool // the adapter itself, and not only the address

	mu        sync.Mutex            // guards the closing of removed, and endpoints
	endpoints map[*endpoint]uintptr // with the addresses of their queue pairs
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
	d := &device{events: make(chan Event, 16), removed: make(chan struct{}), endpoints: map[*endpoint]uintptr{}}
	d.origin = origin{d, local}
	if d.anchor, err = newManager(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = d.Close()
		}
	}()
	d.anchor.id, err = d.anchor.bind(netip.AddrPortFrom(local, 0))
	if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EADDRNOTAVAIL) || err == nil && d.anchor.id.verbs == nil {
		return nil, fmt.Errorf("%w: %v is on none of the RDMA devices %v; "+
			"use an address of an interface that \"rdma link\" lists", ErrUnavailable, local, names)
	}
	if err != nil {
		return nil, err
	}
	d.context = d.anchor.id.verbs
	if d.shared, err = joinContext(d); err != nil {
		return nil, err
	}
	if err := d.setUp(); err != nil {
		return nil, err
	}
	d.anchor.serve(d.handle)
	return d, nil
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
	d.attributes = Attributes{
		Name: name, Firmware: C.GoString(&attr.fw_ver[0]), Vectors: max(int(d.context.num_comp_vectors), 1),
		MaxWork: int(min(attr.max_qp_wr, attr.max_cqe)), MaxRegions: int(attr.max_mr),
	}
	if driver, err := os.Readlink("/sys/class/infiniband/" + name + "/device/driver"); err == nil {
		d.attributes.Driver = filepath.Base(driver)
	}
	d.readsIn, d.readsOut = C.uint8_t(min(attr.max_qp_rd_atom, math.MaxUint8)), C.uint8_t(min(attr.max_qp_init_rd_atom, math.MaxUint8))
	port, err := queryPort(d.context, d.anchor.id.port_num)
	if err != nil {
		return err
	}
	d.ethernet = port.link_layer == C.G_IBV_LINK_LAYER_ETHERNET
	d.setsLevel = !d.ethernet
	pd, errno := C.g_ibv_alloc_pd(d.context)
	if pd == nil {
		return failure("ibv_alloc_pd", errno)
	}
	d.pd = pd
	return nil
}

func (d *device) Attributes() Attributes {
	attributes := d.attributes
	attributes.LockedMemory = LockableMemory()
	return attributes
}

func (d *device) Removed() <-chan struct{} { return d.removed }
func (d *device) Events() <-chan Event     { return d.events }

func (d *device) report(e Event) {
	select {
	case d.events <- e:
	default:
	}
}

// passToEndpoint hands an event to the endpoint of a queue pair, if that is ours.
func (d *device) passToEndpoint(qp uintptr, e Event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for endpoint, own := range d.endpoints {
		if own == qp {
			endpoint.handleQPEvent(e)
		}
	}
}

// handle takes the anchor's events. Listeners and endpoints get their own.
func (d *device) handle(e event) {
	switch e.kind {
	case C.G_RDMA_CM_EVENT_DEVICE_REMOVAL:
		d.lose(true)
	case C.G_RDMA_CM_EVENT_ADDR_CHANGE:
		d.renew(func() error {
			next, err := d.bind(d.anchor, 0)
			if err == nil {
				d.anchor.replaceID(next)
			}
			return err
		})
	}
}

type origin struct {
	device *device
	local  netip.Addr
}

func (d *device) At(local netip.Addr) (Origin, error) {
	m, err := d.newManager()
	if err != nil {
		return nil, err
	}
	defer m.close()
	o := origin{d, local}
	m.id, err = o.bind(m, 0)
	if err != nil || local.IsLoopback() {
		return nil, fmt.Errorf("%w: %v is not on %s, the device that this node uses", ErrUnavailable, local, d.attributes.Name)
	}
	return o, nil
}

// bind binds a new identifier to the address, if that is still on this device.
func (o origin) bind(m *manager, port uint16) (*C.g_id, error) {
	id, err := m.bind(netip.AddrPortFrom(o.local, port))
	if err == nil && id.verbs != o.device.context {
		C.g_rdma_destroy_id(id)
		return nil, ErrRemoved
	}
	return id, err
}

// renew binds again after a bond has failed over. The protection domain and its
// keys stay, unless the address has moved to another device.
func (d *device) renew(bind func() error) {
	// The kernel updates the table of GIDs some time after it has told us.
	const attempts, pause = 10, 100 * time.Millisecond
	for range attempts {
		if bind() == nil {
			return
		}
		time.Sleep(pause)
	}
	d.lose(false)
}

func (d *device) isLost() bool {
	select {
	case <-d.removed:
		return true
	default:
		return false
	}
}

func (d *device) lose(gone bool) {
	if gone {
		d.gone.Store(true)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.isLost() {
		return
	}
	close(d.removed)
	for endpoint := range d.endpoints {
		endpoint.endSoon(ErrRemoved)
	}
}

func (d *device) newManager() (*manager, error) {
	if d.isLost() {
		return nil, ErrRemoved
	}
	return newManager()
}

func (d *device) Close() (err error) {
	d.anchor.stop()
	for d.anchor.takeEvent(func(e event) {
		if e.kind == C.G_RDMA_CM_EVENT_DEVICE_REMOVAL {
			d.gone.Store(true)
		}
	}) {
	}
	if d.pd != nil {
		result, errno := C.g_ibv_dealloc_pd(d.pd)
		err = check("ibv_dealloc_pd", result, errno)
	}
	if d.shared != nil {
		d.shared.leave(d, d.gone.Load())
	}
	d.anchor.close()
	return err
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

func (r *region) Disable(page []byte) error {
	const change = C.G_IBV_REREG_MR_CHANGE_TRANSLATION | C.G_IBV_REREG_MR_CHANGE_ACCESS
	if result, errno := C.g_ibv_rereg_mr(r.mr, change, nil, C.uintptr_t(Address(page)), C.size_t(len(page)), 0); result != 0 {
		return failure("ibv_rereg_mr", errno)
	}
	r.localKey, r.remoteKey = uint32(r.mr.lkey), uint32(r.mr.rkey)
	return nil
}

func (r *region) Close() error {
	result, errno := C.g_ibv_dereg_mr(r.mr)
	return check("ibv_dereg_mr", result, errno)
}
