//go:build linux && !gords_portable && cgo

package verbs

/*
#cgo nocallback g_bind_mw
#include "calls.h"
*/
import "C"

import "golang.org/x/sys/unix"

type window struct{ raw *C.struct_g_ibv_mw }

func (d *device) NewWindow() (Window, error) {
	raw, errno := C.g_alloc_mw(d.context, d.pd)
	if raw == nil {
		return nil, failure("ibv_alloc_mw", errno)
	}
	return window{raw}, nil
}

func (w window) Key() uint32  { return uint32(w.raw.rkey) }
func (w window) Close() error { return check("ibv_dealloc_mw", C.g_dealloc_mw(w.raw), nil) }

func (q *queuePair) PostBind(target Window, b Binding) error {
	w, windowOK := target.(window)
	r, regionOK := b.Region.(*region)
	if !windowOK || !regionOK {
		return failure("ibv_bind_mw", unix.EINVAL)
	}
	bind := C.struct_g_ibv_mw_bind{
		send_flags: C.uint32_t(Signaled),
		mr:         r.mr, addr: C.uint64_t(b.Address), length: C.uint64_t(b.Size), mw_access_flags: C.uint32_t(b.Access),
	}
	return check("ibv_bind_mw", C.g_bind_mw(q.raw, w.raw, bind), nil)
}
