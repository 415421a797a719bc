package endpoint

import (
	"syscall"

	"github.com/gords/gords/internal/syserr"
)

// The errors of calls that must not wait. They are fixed values because
// programs meet them in their steady state.
var (
	ErrEmpty = syserr.New(syscall.EAGAIN, "nothing to receive yet; try again, or wait by leaving out DontWait")
	ErrFull  = syserr.New(syscall.EAGAIN,
		"send buffer is full; try again when the peer has acknowledged more, or raise it with SetWriteBuffer")
	ErrCongested = syserr.New(syscall.ENOBUFS,
		"destination port is congested; try again when its owner has read more (see SetCongestionMonitor)")
)

// ErrRecvFlags is the answer to a receive with a flag of sends.
var ErrRecvFlags = syserr.New(syscall.EOPNOTSUPP, "a receive takes no flags but DontWait, Peek and Standby")

// ErrNoRDMA is the answer to an RDMA operation or a cookie for a peer that could
// do nothing with it.
var ErrNoRDMA = syserr.New(syscall.EOPNOTSUPP, "the peer is a kernel, which does RDMA only on a device and with keys that "+
	"a device holds; give both hosts an RDMA device and take the region from rds.Alloc, or run gords on the peer")

// ErrKernelLimit is the answer to an operation that takes a gords node at the other end.
var ErrKernelLimit = syserr.New(syscall.EOPNOTSUPP, "the peer is a kernel, which takes no atomics and no RDMA operation "+
	"over 1 MiB; run gords on the peer, or split the operation")

// ErrExpired is the fate of a datagram that had not left by its expiry.
var ErrExpired = syserr.New(syscall.ETIME, "it had not left by its Expiry; send a fresh one, and check that the peer runs and reads")

// ErrUnreachable is the answer to a datagram for which there is no room, and no
// prospect of any.
var ErrUnreachable = syserr.New(syscall.EHOSTUNREACH, "the peer is down, and the socket's buffer for such peers is full; "+
	"send again after PeerUp, and free the buffer with CancelSentTo or Message.Expiry")

// ErrClientGone is the fate of a datagram for a client that has left.
var ErrClientGone = syserr.New(syscall.EHOSTUNREACH, "the client has left, and its address will not be used again; forget it")

// ErrNoClients is the fate of a client's datagram for a peer that knows nodes only by their addresses.
var ErrNoClients = syserr.New(syscall.EOPNOTSUPP, "this socket is a client or on another link port, and the peer knows of neither: "+
	"it is a kernel, a program under rds-run, an older gords, or a proxy with no node behind it; "+
	"bind an address of this host that no other process has, with the peer's link port, or run rdsd here, or upgrade the peer")

// ErrRestarted tells a port that outlives its node of what was lost with it.
var ErrRestarted = syserr.New(syscall.ENETRESET,
	"rdsd has restarted, and the datagrams and keys that it held may be lost; repeat what does no harm twice")

// Following is a flag for a receive that adds to a batch, and whose error is not
// passed on. It leaves [ErrRestarted] to the next.
const Following Flags = 1 << 31

// WouldWait reports whether err is that of a call which would have had to wait.
func WouldWait(err error) bool {
	return err == ErrEmpty || err == ErrFull || err == ErrCongested //nolint:errorlint // they come bare
}
