package main

import (
	"context"
	"encoding/binary"
	"net/netip"

	"github.com/gords/gords/rds"
)

const blockSize = 8 << 10

// The operations.
const (
	opFetch = iota
	opStore
)

// request is the payload of a request, and comes back as that of its reply.
type request struct {
	// ID tells the requests of a client apart.
	ID    uint64
	Op    uint8
	Block uint32
	// A cookie is a plain number. With its owner's address, any node can use it.
	Cookie    rds.Cookie
	OwnerIP   [16]byte
	OwnerPort uint16
}

func (r *request) owner() rds.Addr {
	return rds.Addr{IP: netip.AddrFrom16(r.OwnerIP).Unmap(), Port: r.OwnerPort}
}

func (r *request) encode() []byte {
	b, _ := binary.Append(nil, binary.BigEndian, r) // fails only for types of no fixed size
	return b
}

// receive returns the next datagram that is a request or a reply.
func receive(ctx context.Context, s *rds.Socket) (r request, from rds.Addr, err error) {
	m := rds.Message{Data: make([]byte, binary.Size(r))}
	for m.Size != len(m.Data) {
		if err := s.RecvMsg(ctx, &m); err != nil {
			return r, from, err
		}
	}
	_, err = binary.Decode(m.Data, binary.BigEndian, &r)
	return r, m.Addr, err
}
