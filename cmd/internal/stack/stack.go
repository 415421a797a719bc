//go:build linux && !gords_portable

// Package stack puts gords and the kernel's RDS behind one interface, so that
// rds-stress and rds-ping do the same work on both.
package stack

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
)

// TransportKernel, in place of a transport of gords, selects the kernel's RDS.
const TransportKernel rds.Transport = "kernel"

// ErrKernelLinkPort is the error for a link port together with [TransportKernel].
var ErrKernelLinkPort = errors.New("the kernel's RDS knows only the link port 16385; leave out the @, or choose another transport")

// Stack is RDS on one local address.
type Stack interface {
	// Listen binds a socket. Port 0 picks a free port.
	Listen(port uint16, settings Settings) (Socket, error)
	State() (State, error)
	Close() error
}

// Settings are those of one socket.
type Settings struct {
	TOS uint8
	// Buffer is how many bytes must fit in each direction.
	Buffer            int
	CongestionMonitor bool
}

// State is what the commands report about a stack.
type State struct {
	Counters map[string]uint64
	Links    []Link
	// Regions counts the live memory regions of each port. It is nil if the
	// stack does not tell.
	Regions map[uint16]int
}

// Link describes the connection to one peer for one type of service.
type Link struct {
	Peer      netip.Addr
	TOS       uint8
	Transport string
	// Problem says why the link is down, if it is and the stack tells.
	Problem string
}

// Link returns what is known of one link, or the zero value. Towards a kernel
// over TCP, the link of type 0 carries every type of service.
func (s *State) Link(peer netip.Addr, tos uint8) (found Link) {
	for _, link := range s.Links {
		if link.Peer.WithZone("") != peer.WithZone("") {
			continue
		}
		if link.TOS == tos {
			return link
		}
		if link.TOS == 0 {
			found = link
		}
	}
	return found
}

// Socket is the part of [rds.Socket] that the commands use. One goroutine may
// send while another receives. Messages have no More, and Close does not linger.
type Socket interface {
	SendBatch(ctx context.Context, batch []rds.Message) (int, error)
	// RecvBatch may return no datagram and no error, if a notification came.
	RecvBatch(ctx context.Context, batch []rds.Message) (int, error)
	// Await waits until there is a notification. The kernel has one queue for
	// everything, so there it may return datagrams in batch instead.
	Await(ctx context.Context, batch []rds.Message) (int, error)
	// Notification takes the next one without waiting. An [rds.Uncongested]
	// one may stand for several destinations, and so may name none.
	Notification() (rds.Notification, bool)
	Register(region rds.Region) (rds.Cookie, error)
	Unregister(cookie rds.Cookie) error
	FetchAdd(ctx context.Context, to rds.Addr, c rds.Cookie, offset, delta uint64) (old uint64, err error)
	CompareSwap(ctx context.Context, to rds.Addr, c rds.Cookie, offset, compare, swap uint64) (old uint64, err error)
	ReadRemote(ctx context.Context, owner rds.Addr, ranges ...rds.Range) error
	WriteRemote(ctx context.Context, owner rds.Addr, ranges ...rds.Range) error
	CancelSentTo(to rds.Addr) error
	Close() error
}

// Open starts to use RDS on a local address. If a gords node runs there, in
// rdsd or in another program, sockets attach to it.
func Open(local address.Node, config rds.Config) (Stack, error) {
	if config.Transport == TransportKernel {
		if local.ID != 0 {
			return nil, ErrKernelLinkPort
		}
		if config.TLS != nil || len(config.Allow) > 0 {
			return nil, errors.New("the kernel's RDS has no TLS and no allow-list; leave out those flags, or choose another transport")
		}
		return openKernel(local.IP)
	}
	return openGords(local, config)
}

// Reset makes the running node of a local address break its link to a peer.
func Reset(ctx context.Context, local, peer netip.Addr, tos uint8, config rds.Config) error {
	if config.Transport == TransportKernel {
		return errors.New("only Oracle's kernels can reset a connection; for a link over TCP, use ss --kill")
	}
	node, err := findNode(address.Node{IP: local}, config)
	if err == nil {
		err = control.Reset(ctx, node, peer, tos)
	}
	if err != nil {
		return fmt.Errorf("reset the link from %v to %v: %w", local, peer, err)
	}
	return nil
}
