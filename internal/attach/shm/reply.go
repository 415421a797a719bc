//go:build linux && !gords_portable

package shm

import (
	"errors"
	"net"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/syserr"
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

func (r *Reply) SetError(err error) {
	r.Errno, r.Sentinel, r.TextSize = 0, 0, 0
	if err == nil {
		return
	}
	r.Errno = uint16(syscall.EIO)
	for i, sentinel := range sentinels {
		if errors.Is(err, sentinel) {
			r.Sentinel = uint8(i + 1)
		}
		if err == sentinel { //nolint:errorlint // a bare one needs no text, and so no allocation
			return
		}
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok && errno != 0 {
		r.Errno = uint16(errno)
	}
	r.TextSize = uint16(copy(r.Text[:], err.Error()))
}

func (r *Reply) Err() error {
	if r.Errno == 0 {
		return nil
	}
	text, index := string(r.Text[:min(int(r.TextSize), len(r.Text))]), int(r.Sentinel)-1
	switch {
	case index < 0 || index >= len(sentinels):
		return syserr.New(syscall.Errno(r.Errno), text)
	case text == "" || text == sentinels[index].Error():
		return sentinels[index]
	default:
		return &wrappedSentinel{text, sentinels[index]}
	}
}

// AddFailures lists those of one epoch, and reports whether they fit. One report alone does.
func (r *Reply) AddFailures(epoch uint32, failures []endpoint.Failure) bool {
	listed := int(r.Listed)
	if listed+len(failures) > len(r.Entries) {
		return false
	}
	for i, f := range failures {
		r.Entries[listed+i] = Entry{Value: uint64(f.Count), Epoch: epoch, To: Pack(f.To), Status: f.Status}
	}
	r.Listed = uint16(listed + len(failures))
	return true
}

func (r *Reply) List() []Entry { return r.Entries[:min(int(r.Listed), len(r.Entries))] }

// EntryOf is the inverse of [Entry.Notification].
func EntryOf(n endpoint.Notification) Entry {
	e := Entry{Token: n.Token, Value: n.Value, To: Pack(n.Peer), Status: n.Status, News: n.News}
	if n.Uncongested {
		e.Uncongested = 1
	}
	return e
}

func (e *Entry) Notification(zone string) endpoint.Notification {
	return endpoint.Notification{
		Peer: e.To.Unpack(zone), Token: e.Token, Value: e.Value, Status: e.Status, News: e.News, Uncongested: e.Uncongested != 0,
	}
}
