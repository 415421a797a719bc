//go:build linux && !gords_portable

package softdev

import (
	"context"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
)

// What a real connection over Ethernet has too.
const (
	MaxRequestData = 56 // the most private data that a request carries
	AckTimeout     = 4096 * time.Nanosecond << 17
)

const maxReplyData = 196

// padded returns data as the connection manager delivers it.
func padded(data []byte, size int) []byte {
	b := make([]byte, size)
	copy(b, data)
	return b
}

type listener struct {
	resource
	device   *device
	local    netip.AddrPort
	requests chan *endpoint
}

func (o origin) Listen(port uint16) (verbs.Listener, error) {
	d := o.device
	if err := d.enter(CallListen, netip.Addr{}); err != nil {
		return nil, err
	}
	defer d.unlock()
	if port == 0 {
		port = d.freePort()
	}
	local := netip.AddrPortFrom(o.local, port)
	if d.listeners[local] != nil {
		return nil, unix.EADDRINUSE
	}
	l := &listener{d.child("listener", &d.usage.Listeners), d, local, make(chan *endpoint, 1024)}
	d.listeners[local] = l
	return l, nil
}

func (a *Adapter) freePort() uint16 {
	a.nextPort = max(a.nextPort+1, 32768)
	return a.nextPort
}

func (l *listener) Port() uint16 { return l.local.Port() }

func (l *listener) Next(ctx context.Context) (verbs.Endpoint, []byte, error) {
	select {
	case e := <-l.requests:
		return e, e.request, nil
	case <-l.device.removed:
		return nil, nil, verbs.ErrRemoved
	case <-ctx.Done():
		return nil, nil, context.Cause(ctx)
	}
}

func (l *listener) Close() error {
	l.lock()
	defer l.unlock()
	if l.listeners[l.local] == l {
		delete(l.listeners, l.local)
	}
	for len(l.requests) > 0 {
		_ = (<-l.requests).close()
	}
	return l.release()
}

type endpoint struct {
	resource
	device  *device
	route   verbs.Route
	qp      *queuePair
	peer    *endpoint
	request []byte      // on the passive side
	answers chan answer // on the active side; the first counts
	err     error
	open    bool // to the peer's reads and writes
}

type answer struct {
	data []byte
	err  error
}

func (d *device) newEndpoint(local, peer netip.AddrPort) *endpoint {
	return &endpoint{
		resource: d.child("endpoint", &d.usage.Endpoints), device: d,
		route: verbs.Route{
			Local: local, Remote: peer, Port: 1, AckTimeout: AckTimeout,
			LocalGID: netip.AddrFrom16(local.Addr().As16()), RemoteGID: netip.AddrFrom16(peer.Addr().As16()),
		},
	}
}

func (o origin) Resolve(_ context.Context, peer netip.AddrPort, _ uint8) (verbs.Endpoint, error) {
	d := o.device
	if err := d.enter(CallResolve, peer.Addr()); err != nil {
		return nil, err
	}
	defer d.unlock()
	e := d.newEndpoint(netip.AddrPortFrom(o.local, d.freePort()), peer)
	e.answers = make(chan answer, 1)
	return e, nil
}

func (e *endpoint) Route() verbs.Route {
	e.lock()
	defer e.unlock()
	_ = e.usable()
	return e.route
}

// Connect gets no answer from an address with no adapter, as on a real network.
func (e *endpoint) Connect(ctx context.Context, data []byte) ([]byte, error) {
	if err := e.sendRequest(data); err != nil {
		return nil, err
	}
	select {
	case a := <-e.answers:
		return a.data, a.err
	case <-e.device.removed:
		return nil, verbs.ErrRemoved
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (e *endpoint) sendRequest(data []byte) error {
	if err := e.device.enter(CallConnect, e.route.Remote.Addr()); err != nil {
		return err
	}
	defer e.unlock()
	if e.qp == nil || len(data) > MaxRequestData {
		return unix.EINVAL
	}
	far := e.fabric.adapters[e.route.Remote.Addr()]
	if far == nil || far.gone {
		return nil
	}
	l := far.listeners[e.route.Remote]
	if l == nil || len(l.requests) == cap(l.requests) {
		return &verbs.RejectError{Reason: verbs.RejectNoListener}
	}
	e.peer = l.device.newEndpoint(l.local, e.route.Local)
	e.peer.peer, e.peer.request, e.peer.route.RemoteQP = e, padded(data, MaxRequestData), e.qp.number
	l.requests <- e.peer
	return nil
}

func (e *endpoint) answer(a answer) {
	select {
	case e.peer.answers <- a:
	default:
	}
}

func (e *endpoint) Accept(_ context.Context, data []byte) error {
	if err := e.device.enter(CallAccept, e.route.Remote.Addr()); err != nil {
		return err
	}
	defer e.unlock()
	switch {
	case e.qp == nil, e.request == nil, len(data) > maxReplyData:
		return unix.EINVAL
	case e.peer.closed, e.peer.qp.failed:
		return verbs.ErrDisconnected
	}
	e.qp.peer, e.peer.qp.peer = e.peer.qp, e.qp
	e.peer.route.RemoteQP = e.qp.number
	if e.Adapter != e.peer.Adapter {
		e.stats.Connections++
		e.peer.stats.Connections++
	}
	e.answer(answer{data: padded(data, maxReplyData)})
	return nil
}

func (e *endpoint) AllowRemoteAccess() error {
	if err := e.command(CallAllow, e.route.Remote.Addr()); err != nil {
		return err
	}
	e.lock()
	defer e.unlock()
	e.open = true
	return e.usable()
}

func (e *endpoint) Reject(data []byte) error {
	e.lock()
	defer e.unlock()
	if e.request == nil || len(data) > verbs.MaxRejectData {
		return unix.EINVAL
	}
	e.reject(data)
	return e.usable()
}

func (e *endpoint) reject(data []byte) {
	e.answer(answer{err: &verbs.RejectError{Reason: verbs.RejectConsumer, Data: padded(data, verbs.MaxRejectData)}})
}

func (e *endpoint) Disconnect() {
	_ = e.command(CallDisconnect, netip.Addr{})
	e.lock()
	defer e.unlock()
	if e.usable() == nil {
		e.disconnect()
	}
}

func (e *endpoint) disconnect() {
	if e.qp == nil {
		return
	}
	e.qp.fail()
	if e.qp.peer != nil && e.err == nil {
		e.peer.end(verbs.ErrDisconnected)
	}
}

func (e *endpoint) end(cause error) {
	if e.err == nil {
		e.err = cause
	}
	e.qp.fail()
}

func (e *endpoint) Err() error {
	e.lock()
	defer e.unlock()
	_ = e.usable()
	return e.err
}

func (e *endpoint) Close() error {
	_ = e.command(CallDestroy, netip.Addr{})
	e.lock()
	defer e.unlock()
	return e.close()
}

func (e *endpoint) close() error {
	if err := e.usable(); err != nil {
		return err
	}
	if e.qp != nil {
		e.qp.destroy()
		e.disconnect()
	}
	if e.request != nil && (e.qp == nil || e.qp.peer == nil) {
		e.reject(nil)
	}
	return e.release()
}
