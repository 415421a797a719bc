//go:build linux && !gords_portable

package shm

import (
	"bytes"
	"crypto/x509"
	"syscall"
	"unsafe"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/syserr"
)

// The Value of an OpPeer.
const (
	// PeerRedial also redials the peer.
	PeerRedial = 1
	// PeerAwaited asks, in place of To, about a destination that a flush of the epoch in Offset has to wait for.
	PeerAwaited = 2
)

// The low byte of the Value that answers an OpPeer.
const peerUp, peerDown = 1, 2

// certificateRoom is all entries but the first two, as bytes.
func (r *Reply) certificateRoom() []byte {
	rest := r.Entries[2:]
	return unsafe.Slice((*byte)(unsafe.Pointer(&rest[0])), len(rest)*int(unsafe.Sizeof(rest[0])))
}

// SetPeer answers an OpPeer, and returns the error that the reply is to have.
func (r *Reply) SetPeer(p endpoint.Peer) error {
	var der []byte
	if p.Certificate != nil {
		der = p.Certificate.Raw
	}
	room := r.certificateRoom()
	if len(der) > len(room) {
		return syserr.Errorf(syscall.EMSGSIZE, "the peer's certificate has %d bytes, and rdsd passes on %d; issue a smaller one", len(der), len(room))
	}
	r.Value = uint64(copy(room, der)) << 8
	if p.Up {
		r.Value |= peerUp
	} else if p.Err != nil {
		r.Value |= peerDown
	}
	r.Entries[0], r.Entries[1] = Entry{To: Pack(p.Addr)}, Entry{To: Pack(address.Socket{IP: p.LinkIP})}
	return p.Err
}

// PeerAnswer is a copy of the reply to an OpPeer.
type PeerAnswer struct {
	state       uint8
	addr, link  Address
	certificate []byte
	err         error
}

// Peer copies what SetPeer has written.
func (r *Reply) Peer() *PeerAnswer {
	room := r.certificateRoom()
	return &PeerAnswer{uint8(r.Value), r.Entries[0].To, r.Entries[1].To, bytes.Clone(room[:min(r.Value>>8, uint64(len(room)))]), r.Err()}
}

// Unpack returns the peer, or why the call failed.
func (a *PeerAnswer) Unpack(zone string) (p endpoint.Peer, err error) {
	if a.err != nil && a.state != peerDown {
		return p, a.err
	}
	p = endpoint.Peer{Addr: a.addr.Unpack(zone), Up: a.state == peerUp, Err: a.err, LinkIP: a.link.Unpack(zone).IP}
	if len(a.certificate) > 0 {
		p.Certificate, err = x509.ParseCertificate(a.certificate)
	}
	return p, err
}
