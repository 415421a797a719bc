// Package transport is the boundary between the engine and the networks that
// carry it.
//
// A transport opens links, and a link is an ordered stream of encoded frames:
// header, payload, header, payload. Ordering across links, retransmission,
// reconnection and sockets are the engine's. No call on a link blocks except
// Wait, so that whichever goroutine has work for a link can do it itself.
package transport

import (
	"context"
	"crypto/x509"
	"errors"
	"net/netip"
	"time"

	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/mr"
)

// Opener starts a transport on a node's address. The engine calls it again
// some time after it failed, or after [Handler.Lost].
type Opener func(Handler) (Transport, error)

// Kind describes a transport to the engine, which takes a list of them, best
// first, and knows nothing else of any.
type Kind struct {
	Name string
	Open Opener
	// Optional means that a node starts without it, if it has another, and looks
	// for it again later.
	Optional bool
	// Streams means that links are byte streams as Linux's rds_tcp has them: the
	// lower address dials, the higher knocks, and the type of service is in the
	// greeting. Otherwise either end dials, after [Handler.Admit].
	Streams bool
	// Encrypts means that the transport demands TLS of the peers that need it.
	// Others are not used with those.
	Encrypts bool
	// HeadStart is how long lesser transports wait for this one, and MinBackoff
	// the pause after its first failure.
	HeadStart, MinBackoff time.Duration
}

// TCP is the kind of package tcp.
func TCP(open Opener) Kind {
	return Kind{Name: "tcp", Open: open, Streams: true, Encrypts: true, MinBackoff: 2 * time.Millisecond}
}

// RDMA is the kind of package ib.
func RDMA(open Opener) Kind {
	return Kind{Name: "rdma", Open: open, Optional: true, HeadStart: time.Second, MinBackoff: 50 * time.Millisecond}
}

// Route says between which addresses a link is to be dialled.
type Route struct {
	// Local matters to a transport with no single address. If it is invalid, the host picks.
	Local netip.Addr
	// Remote has the peer's link port, or 0 for the default.
	Remote netip.AddrPort
	// ByToken means that the dialler will prove who it is, and must not be taken for the
	// node at its address.
	ByToken bool
}

// Transport opens a node's links. It is safe for concurrent use.
type Transport interface {
	// Dial opens a link, or fails with the cause, at the latest when ctx ends.
	Dial(ctx context.Context, route Route, tos uint8) (Link, error)
	// Registrar returns the device that holds memory regions, or nil.
	Registrar() mr.Registrar
	// Close stops listening, and returns when no Handler call is in progress
	// or will follow. The engine first closes the links and releases the
	// registrations that it has; links handed over meanwhile it closes at once.
	Close() error
}

// PathDialer is a transport that can be one of the several paths of a kernel.
type PathDialer interface {
	// DialPath is Dial from a port that leaves path when divided by [wire.MaxPaths].
	DialPath(ctx context.Context, route Route, path uint8) (Link, error)
}

// Handler is the engine, as a transport sees it. Its methods are quick and safe
// for concurrent use. All but Count take locks under which the engine calls
// links: call them with no lock held that a link needs, and never from a method
// of a link.
type Handler interface {
	// Admit says whether to accept a request for an RDMA link, whose sender
	// can still be told no. TCP links are judged in Accept. The route is as this end
	// sees it, and has port 0 if the two have the same link port.
	Admit(route Route, tos uint8) error
	// Accept takes over a link that a peer opened.
	Accept(Link)
	// Failed records why an attempt to accept a link failed. The peer is
	// invalid if it is not known.
	Failed(peer netip.Addr, err error)
	// Lost says that the transport can do no more work: its device is gone.
	Lost(err error)
	// Count adds to the named counter of the node.
	Count(name string, delta uint64)
}

// ErrFull means that a link has no room at the moment. It is never wrapped.
var ErrFull = errors.New("link is full")

// Link carries the frames of one connection for a while.
//
// The engine reads from one goroutine at a time and writes from one at a time,
// the two concurrently. It calls Close when neither is in progress.
type Link interface {
	// Peer returns the address of the other end, without an IPv4 mapping.
	Peer() netip.Addr
	// Local returns that of this end, with its port if the link is a stream.
	Local() netip.AddrPort

	// Read fills bufs in order with the next bytes of the stream, and returns
	// 0, nil if there are none yet. After a call that left room in bufs,
	// Descriptor becomes readable when there is more to do. The engine may
	// also call it in a tight loop. At the end of the stream it returns io.EOF.
	// An error may come with the last bytes.
	Read(bufs [][]byte) (int, error)

	// Write takes the next bytes of the stream from bufs, which may begin and
	// end anywhere in a frame, and keeps no reference to them. It returns
	// ErrFull, with the number of bytes taken, if it must be called again even
	// when that is all of them. The engine calls it again after Descriptor was
	// writable, and after each Read.
	Write(bufs [][]byte) (int, error)

	// Descriptor returns a file descriptor for level-triggered polling, which
	// is valid until Close and is not registered with Go's own poller. A [Signaller] has none.
	Descriptor() int

	// Wait blocks until Read may make progress or, if write is set, Write may.
	// It serves the handshake, before the link joins the engine's poller.
	Wait(ctx context.Context, write bool) error

	// Shutdown ends the stream once what was written has reached the peer.
	// Read returns an error when that is so.
	Shutdown()

	// Close frees the link in bounded time, without waiting on the peer.
	Close() error

	// State describes the link for operators. It may be called at any time
	// before Close.
	State() LinkState
}

// Limiter is a link with a buffer in which nothing can overtake.
type Limiter interface {
	// LimitUnsent has the link count as full while more than so many bytes wait
	// in that buffer. Zero lifts the limit.
	LimitUnsent(bytes int)
}

// Sealer is a link whose network acknowledges bytes that have yet to be read.
type Sealer interface {
	// Seal ends the stream in both directions. Read still returns all that was
	// acknowledged, and nothing more is.
	Seal()
}

// Waker is a link that can end while its descriptor stays quiet.
type Waker interface {
	// OnStop has wake called once, in a goroutine of its own, when Read has the
	// link's end to report. Cancel reports whether it has prevented that.
	OnStop(wake func()) (cancel func() bool)
}

// Splicer is a link that can send memory without copying it.
type Splicer interface {
	Link

	// Splice is Write, except that it may keep the pages of the last buffer. The
	// peer gets what those hold whenever it reads them, even after Close.
	Splice(bufs [][]byte) (int, error)
}

// Verbs is a link over a queue pair.
//
// For a kernel it fragments frames, checksums their headers, and puts the highest
// acknowledgement written so far in every fragment. In the stream that it
// returns, each frame is whole and has one header; an acknowledgement that
// came between or on later fragments follows the frame as a bare one.
type Verbs interface {
	Link

	// TOS returns the type of service that the link was opened for.
	TOS() uint8

	// SetSpinning is a reader's call. While it is on, a Read that finds nothing may
	// leave Descriptor readable, which spares the device an event for the next bytes.
	SetSpinning(on bool)

	// Post starts t after all that was written, and before all that will be.
	// It is a writer's call, made between frames. It returns ErrFull if
	// nothing was started and the call must be repeated, as for Write. Any
	// other error means that t was not started and the link is unharmed.
	Post(t *Transfer) error

	// Completions appends the transfers that have ended to dst. The engine
	// calls it after each Read and Write and after Close, possibly from two
	// goroutines at once. Each posted transfer ends exactly once, at the latest
	// in Close, and its memory is not touched afterwards. If one ends outside
	// those calls, Descriptor becomes readable.
	Completions(dst []Completion) []Completion
}

// Transfer is an RDMA read or write of at most 1 MiB.
type Transfer struct {
	ID     uint64
	Write  bool
	Key    uint32
	Offset uint64   // the remote address of the first byte
	Local  [][]byte // any memory; borrowed until completion
}

// Completion is the end of a [Transfer].
type Completion struct {
	ID uint64
	// Err is nil, or matches ErrRemoteAccess, or else means that the transfer
	// was cut off and may have happened in full, in part or not at all.
	Err error
}

// ErrRemoteAccess means that the peer's device refused a transfer's key,
// range or rights.
var ErrRemoteAccess = errors.New("remote access error")

// LinkState is what operators see of a link, and what only the engine needs.
type LinkState struct {
	snapshot.LinkState
	// Measured is set if Unconfirmed means something: some sandboxes cannot tell.
	Measured bool
	// Version is the one agreed in the connection's private data, as major<<8|minor.
	Version uint16
	// Certificate is the peer's verified one, under TLS.
	Certificate *x509.Certificate
}
