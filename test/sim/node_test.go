package sim

import (
	"context"
	"net/netip"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/mr"
)

// node is what programs use of an [engine.Node].
type node interface {
	Start() error
	bind(number uint16) (port, error)
	Reset(peer netip.Addr, tos uint8) error
	State(datagrams bool) engine.State
	Regions() *mr.Table
	Close()
}

// port is what they use of an [engine.Port].
type port interface {
	Set(endpoint.Option, int64) error
	Connect(address.Socket) error
	Close() ([]endpoint.Failure, error)

	Send(context.Context, endpoint.Outgoing) error
	SendBatch(context.Context, []endpoint.Outgoing) (int, error)
	SendPlain(netip.AddrPort, address.ID, []byte) bool
	SendRun(address.Socket, int, func(*sendq.Run))
	Atomic(context.Context, endpoint.Atomic) (uint64, endpoint.Status, error)
	Flush(context.Context) ([]endpoint.Failure, error)
	Cancel(address.Socket) error

	Recv(context.Context, endpoint.Payload, endpoint.Flags) (endpoint.Receipt, error)
	RecvBatch(context.Context, []endpoint.Incoming, endpoint.Flags) (int, error)
	RecvPlain([]byte) (netip.AddrPort, address.ID, int)
	RecvRuns(func(*inbox.Arrived)) bool
	RecvNotification(context.Context, endpoint.Flags) (endpoint.Notification, error)

	Register([]byte, mr.Access, bool) (mr.Cookie, error)
	Unregister(mr.Cookie) error
}

type engineNode struct{ *engine.Node }

func (n engineNode) bind(number uint16) (port, error) { return n.Bind(number) }
