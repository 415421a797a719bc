package rds

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
)

// Socket is a bound RDS port. It is a [net.PacketConn], and a [net.Conn] once
// connected. It is safe for concurrent use.
type Socket struct {
	port endpoint.Port
	// embedded is port, if its node is in this process.
	embedded *engine.Port
	// attached is port, if its node is in another.
	attached attachedPort
	local    Addr
	// remote is nil unless the socket is connected.
	remote atomic.Pointer[Addr]
	// sources spares ReadFrom an allocation for each datagram.
	sources [sourceSlots]atomic.Pointer[boxedAddr]
	// errEmpty spares a polling loop the same.
	errEmpty error
	// release tells the node that the socket has closed.
	release func()
	// closeMu makes a second Close wait for the first, which may be lingering.
	closeMu sync.Mutex
}

var (
	_ net.PacketConn = (*Socket)(nil)
	_ net.Conn       = (*Socket)(nil)
)

func newSocket(port endpoint.Port, release func()) *Socket {
	s := &Socket{port: port, local: addrFrom(port.Addr()), release: sync.OnceFunc(release)}
	switch port := port.(type) {
	case *engine.Port:
		s.embedded = port
	case attachedPort:
		s.attached = port
	}
	s.errEmpty = opError("read", s.local, Addr{}, endpoint.ErrEmpty)
	return s
}

func (s *Socket) fail(op string, remote Addr, err error) error {
	if err == endpoint.ErrEmpty { //nolint:errorlint // only the bare value has a ready wrapper
		return s.errEmpty
	}
	return opError(op, s.local, remote, err)
}

// followingFlags are those of a receive that adds to a batch.
func (s *Socket) followingFlags() Flags {
	if s.attached != nil {
		return DontWait | Flags(endpoint.Following)
	}
	return DontWait
}

// Addr returns the address that the socket is bound to.
func (s *Socket) Addr() Addr { return s.local }

// LocalAddr returns the same as [Socket.Addr].
func (s *Socket) LocalAddr() net.Addr { return s.local }

// RemoteAddr returns the connected peer, or nil.
func (s *Socket) RemoteAddr() net.Addr {
	if remote := s.remote.Load(); remote != nil {
		return *remote
	}
	return nil
}

// Connect makes peer the default destination, and refuses datagrams from all
// other sources from now on. It sends nothing. The zero Addr undoes it.
func (s *Socket) Connect(peer Addr) error {
	peer.IP = peer.IP.Unmap()
	if err := s.port.Connect(peer.socket()); err != nil {
		return s.fail("connect", peer, err)
	}
	if peer.IP.IsValid() {
		s.remote.Store(&peer)
	} else {
		s.remote.Store(nil)
	}
	return nil
}

// Flush waits until every datagram sent so far is acknowledged or has failed,
// or until ctx or the write deadline ends. Acknowledged means queued at the
// destination socket, not read. If time runs out, the error's text names a
// destination that it was waiting for, and why. Those datagrams stay queued.
//
// It reports, as [DeliveryError] values, the failures of those datagrams, except
// of messages that asked for a notification. It leaves out what a Flush had already
// returned when it was called, so calls that overlap may each report the same failure.
func (s *Socket) Flush(ctx context.Context) error {
	return s.fail("flush", Addr{}, joinFailures(s.port.Flush(ctx)))
}

// CancelSentTo withdraws the socket's unacknowledged datagrams to one
// destination, which frees their share of the send buffer. They fail with
// [ErrCanceled]; those that had left may still arrive.
func (s *Socket) CancelSentTo(to Addr) error {
	return s.fail("cancel", to, s.port.Cancel(to.socket()))
}

// Close ends blocked calls, discards unread datagrams and waits, for the time
// set with [Socket.SetLinger], until sent ones are acknowledged. Then it frees
// the port and its regions, and reports failures as [Socket.Flush] does, along
// with those in unread notifications. Further calls return [net.ErrClosed].
//
// Whatever it returns, no region or operation of the socket touches memory afterwards.
func (s *Socket) Close() error {
	s.closeMu.Lock()
	defer s.closeMu.Unlock()
	defer s.release()
	return s.fail("close", Addr{}, joinFailures(s.port.Close()))
}

// SetLinger sets how long [Socket.Close] waits for acknowledgements. The
// default is 3 s, and 0 means not at all.
func (s *Socket) SetLinger(d time.Duration) error { return s.set(endpoint.Linger, int64(d)) }

// SetReadBuffer sets how many unread bytes make the port congested, which holds
// back its senders. The default is 4 MiB. A datagram counts as its payload plus
// 48 bytes. Datagrams already on their way are still queued, up to the hard limit
// that docs/reliability.md gives.
func (s *Socket) SetReadBuffer(bytes int) error { return s.set(endpoint.ReadBuffer, int64(bytes)) }

// SetWriteBuffer sets how many bytes may await acknowledgement, and so the
// largest datagram if that is below [MaxDatagram]. The default is 12 MiB. A
// datagram counts as its payload plus 48 bytes. One destination gets at most
// half of what the others leave free, so that a dead one cannot stop the rest.
func (s *Socket) SetWriteBuffer(bytes int) error { return s.set(endpoint.WriteBuffer, int64(bytes)) }

// SetTOS sets the type of service, which selects a separate connection to each
// peer. It must come before the first send.
func (s *Socket) SetTOS(tos uint8) error { return s.set(endpoint.TOS, int64(tos)) }

// SetTimestamps turns the recording of [Message.Time] on or off.
func (s *Socket) SetTimestamps(on bool) error { return s.setFlag(endpoint.Timestamps, on) }

func (s *Socket) set(option endpoint.Option, value int64) error {
	return s.fail("set", Addr{}, s.port.Set(option, value))
}

func (s *Socket) setFlag(option endpoint.Option, on bool) error {
	if on {
		return s.set(option, 1)
	}
	return s.set(option, 0)
}

// SetDeadline sets both the read and the write deadline.
func (s *Socket) SetDeadline(t time.Time) error {
	if err := s.SetReadDeadline(t); err != nil {
		return err
	}
	return s.SetWriteDeadline(t)
}

// SetReadDeadline makes receives fail with [os.ErrDeadlineExceeded] from time t
// on, blocked ones too. The zero time means never.
func (s *Socket) SetReadDeadline(t time.Time) error {
	return s.fail("set", Addr{}, s.port.SetReadDeadline(t))
}

// SetWriteDeadline does the same for sends and [Socket.Flush].
func (s *Socket) SetWriteDeadline(t time.Time) error {
	return s.fail("set", Addr{}, s.port.SetWriteDeadline(t))
}
