package rds

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/mr"
)

// The reasons why a datagram that a send accepted may fail. They come in a
// [DeliveryError] or a [Notification].
var (
	// ErrRefused means that the destination port was not bound, or that its
	// socket is connected to someone else. It matches ECONNREFUSED.
	ErrRefused = syserr.New(syscall.ECONNREFUSED, "no socket took it; bind the destination port before sending to it")
	// ErrPeerRestarted means that the datagram was in flight when its peer
	// restarted, and may or may not have arrived. It matches ECONNRESET.
	ErrPeerRestarted = syserr.New(syscall.ECONNRESET,
		"the peer restarted while it was in flight; send it again if a repeat does no harm")
	// ErrCanceled means that [Socket.CancelSentTo] withdrew the datagram. If
	// it had left, it may still arrive. It matches ECANCELED.
	ErrCanceled = syserr.New(syscall.ECANCELED, "canceled by the sender")
	// ErrUndelivered means that the datagram was not yet acknowledged when
	// [Socket.Close] stopped lingering. It matches ETIMEDOUT.
	ErrUndelivered = syserr.New(syscall.ETIMEDOUT,
		"not acknowledged when the socket closed; check that the peer runs and reads, or Flush before Close")
	// ErrRemoteAccess means that the owner refused an RDMA operation. The
	// datagram was not delivered, and no memory was touched unless the region was
	// freed during a write. It matches EREMOTEIO, or EIO on macOS.
	ErrRemoteAccess = syserr.New(syserr.RemoteIO,
		"the peer refused the RDMA operation; check its port, that the key is live and its own, and the range and rights")
	// ErrExpired means that the datagram had not left by its [Message.Expiry], and
	// will never arrive. A send that is still blocked then returns it. It
	// matches ETIME.
	ErrExpired = endpoint.ErrExpired
	// ErrUnreachable means that the peer is down, and that the socket's buffer for such
	// peers is full. The datagram will not arrive, unless it had left before. A send
	// returns it too, instead of blocking on such a peer. It matches EHOSTUNREACH.
	ErrUnreachable = endpoint.ErrUnreachable
	// ErrClientGone means that the destination was a client, which has closed or has
	// been away for too long. The datagram will not arrive, unless it had left before.
	// It matches EHOSTUNREACH.
	ErrClientGone = endpoint.ErrClientGone
	// ErrDropped means that a link to a kernel broke during an RDMA operation. It may
	// have moved all, some or none of its data, and is not repeated. It matches ECONNABORTED.
	ErrDropped = syserr.New(syscall.ECONNABORTED,
		"the link broke during the RDMA operation; ask the peer for a new key and repeat it")
)

// ErrPoolFull means that the node has reached its limit of regions, or of their bytes:
// see [Config.MaxRegions]. Registering works again once some are freed or spent. It
// matches EAGAIN.
var ErrPoolFull = mr.ErrPoolFull

// ErrNodeRestarted is how a socket with [Config.Reattach] reports a restart of
// rdsd. It matches ENETRESET, and comes
//   - in a [DeliveryError] or a [Notification], for datagrams that may or may not have arrived;
//   - in a [RegionLost] notification for each region;
//   - from a call that was at work on a peer's memory, such as [Socket.ReadRemote];
//   - from one receive, even a [Peek], at the place where datagrams may be missing. The next one works again.
var ErrNodeRestarted = endpoint.ErrRestarted

var errPeerGone = syserr.New(syscall.ECONNREFUSED, "the peer's node has stopped or refuses links; check that it runs and allows this one")

var statusErrors = map[endpoint.Status]error{
	endpoint.Refused:       ErrRefused,
	endpoint.PeerRestarted: ErrPeerRestarted,
	endpoint.Canceled:      ErrCanceled,
	endpoint.RemoteError:   ErrRemoteAccess,
	endpoint.Dropped:       ErrDropped,
	endpoint.NodeRestarted: ErrNodeRestarted,
	endpoint.Expired:       ErrExpired,
	endpoint.Unreachable:   ErrUnreachable,
	endpoint.ClientGone:    ErrClientGone,
	endpoint.NoClients:     endpoint.ErrNoClients,
	endpoint.KernelLimit:   endpoint.ErrKernelLimit,
	endpoint.Unsupported:   endpoint.ErrNoRDMA,
}

func statusError(status endpoint.Status) error {
	if status == endpoint.Delivered {
		return nil
	}
	return cmp.Or(statusErrors[status], ErrUndelivered)
}

// DeliveryError reports datagrams to one destination that failed for one
// reason. [Socket.Flush] and [Socket.Close] may return several, joined.
type DeliveryError struct {
	// Addr is the destination. It is the zero value in a report that sums up
	// further destinations, when very many failed.
	Addr  Addr
	Count int
	// Err is one of this package's Err values, or matches EOPNOTSUPP if the
	// peer turned out not to do RDMA, or to take no clients.
	Err error
}

func (e *DeliveryError) Error() string {
	noun, to := "datagrams", "other destinations"
	if e.Count == 1 {
		noun = "datagram"
	}
	if e.Addr.IP.IsValid() {
		to = e.Addr.String()
	}
	return fmt.Sprintf("%d %s to %s: %v", e.Count, noun, to, e.Err)
}

// Unwrap returns Err.
func (e *DeliveryError) Unwrap() error { return e.Err }

func joinFailures(failures []endpoint.Failure, err error) error {
	if len(failures) == 0 {
		return err
	}
	errs := []error{err}
	for _, f := range failures {
		errs = append(errs, &DeliveryError{addrFrom(f.To), f.Count, statusError(f.Status)})
	}
	return errors.Join(errs...)
}

// opError builds every error of this package's calls, or returns nil for nil.
func opError(op string, local, remote Addr, err error) error {
	if err == nil {
		return nil
	}
	e := &net.OpError{Op: op, Net: network, Err: err}
	if remote.IP.IsValid() {
		e.Source, e.Addr = local, remote
	} else if local.IP.IsValid() {
		e.Addr = local
	}
	return e
}
