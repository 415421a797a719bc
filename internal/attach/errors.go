package attach

import (
	"errors"
	"net"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/mr"
)

// sentinels keep their identity across processes. A reply names one by its index
// plus one, so the order is part of the layout.
var sentinels = [...]error{
	endpoint.ErrEmpty, endpoint.ErrFull, endpoint.ErrCongested, endpoint.ErrNoRDMA,
	mr.ErrPoolFull, mr.ErrUnknownKey, mr.ErrAccess, net.ErrClosed,
	endpoint.ErrExpired, endpoint.ErrUnreachable,
}

// wrappedSentinel is an error of the node that said more than its sentinel does.
type wrappedSentinel struct {
	text     string
	sentinel error
}

func (e *wrappedSentinel) Error() string { return e.text }
func (e *wrappedSentinel) Unwrap() error { return e.sentinel }

func (r *reply) setError(err error) {
	r.errno, r.sentinel, r.textSize = 0, 0, 0
	if err == nil {
		return
	}
	r.errno = uint16(syscall.EIO)
	for i, sentinel := range sentinels {
		if errors.Is(err, sentinel) {
			r.sentinel = uint8(i + 1)
		}
		if err == sentinel { //nolint:errorlint // a bare one needs no text, and so no allocation
			return
		}
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok && errno != 0 {
		r.errno = uint16(errno)
	}
	r.textSize = uint16(copy(r.text[:], err.Error()))
}

func (r *reply) err() error {
	if r.errno == 0 {
		return nil
	}
	text, index := string(r.text[:min(int(r.textSize), len(r.text))]), int(r.sentinel)-1
	switch {
	case index < 0 || index >= len(sentinels):
		return &endpoint.Error{Errno: syscall.Errno(r.errno), Text: text}
	case text == "" || text == sentinels[index].Error():
		return sentinels[index]
	default:
		return &wrappedSentinel{text, sentinels[index]}
	}
}

// addFailures lists those of one epoch, and reports whether they fit. One report alone does.
func (r *reply) addFailures(epoch uint32, failures []endpoint.Failure) bool {
	listed := int(r.listed)
	if listed+len(failures) > len(r.entries) {
		return false
	}
	for i, f := range failures {
		r.entries[listed+i] = entry{value: uint64(f.Count), epoch: epoch, to: packAddress(f.To), status: f.Status}
	}
	r.listed = uint16(listed + len(failures))
	return true
}

func (r *reply) list() []entry { return r.entries[:min(int(r.listed), len(r.entries))] }

func entryOf(n endpoint.Notification) entry {
	e := entry{token: n.Token, value: n.Value, to: packAddress(n.Peer), status: n.Status, news: n.News}
	if n.Uncongested {
		e.uncongested = 1
	}
	return e
}

func (e *entry) notification(zone string) endpoint.Notification {
	return endpoint.Notification{
		Peer: e.to.unpack(zone), Token: e.token, Value: e.value, Status: e.status, News: e.news, Uncongested: e.uncongested != 0,
	}
}
