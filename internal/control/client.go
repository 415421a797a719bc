//go:build linux && !gords_portable

package control

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/syserr"
)

const (
	// frozenAfter is how long an operator waits for a greeting. It keeps a whole
	// run of rds-info within a second.
	frozenAfter = 900 * time.Millisecond
	// conversationTimeout ends a conversation, at either end.
	conversationTimeout = 10 * time.Second
)

var (
	// ErrFrozen means that a node's process exists but does not answer.
	ErrFrozen = syserr.Errorf(syscall.ETIMEDOUT, "does not answer; it is stopped, in a debugger or starved of CPU")
	// ErrUntrusted means that the caller will not attach to a node of that user.
	ErrUntrusted = syserr.Errorf(syscall.EACCES,
		"a program attaches only to a node of its own user, of root, or of a system account whose group it is in; "+
			"name another user in "+trustEnv+", or the directory of rdsd --control-dir in "+DirEnv)
)

func frozen(node Node) error { return fmt.Errorf("%v %w", node, ErrFrozen) }

// State asks a node for a snapshot, as in
//
//	control.State[rds.NodeState](ctx, node, rds.StateQuery{Regions: true})
//
// It fails with [ErrFrozen] in under a second if the node does not greet it,
// with [ErrNoNode] if the node has gone, and with EACCES if it is another
// user's. All text in the result is the other process's: see [Printable].
func State[S, Q any](ctx context.Context, node Node, query Q) (state S, err error) {
	state, _, err = Snapshot[S](ctx, node, query)
	return state, err
}

// Snapshot is [State] that also returns the owners of attached ports, for [PIDs].
func Snapshot[S, Q any](ctx context.Context, node Node, query Q) (state S, owners Owners, err error) {
	encoded, err := json.Marshal(query)
	if err != nil {
		return state, nil, err
	}
	answer, err := ask[S](ctx, node, request{Op: opState, Query: encoded})
	return answer.Result, answer.Owners, err
}

// Reset makes a node break its link to a peer. With no such link up, the error
// matches ENOTCONN.
func Reset(ctx context.Context, node Node, peer netip.Addr, tos uint8) error {
	_, err := ask[nothing](ctx, node, request{Op: opReset, Peer: peer, TOS: tos})
	return err
}

func ask[T any](ctx context.Context, node Node, r request) (result reply[T], err error) {
	conn, _, err := connect(node)
	if err != nil {
		return result, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	result, err = converse[T](conn, node, r, frozenAfter, nil)
	if err != nil && ctx.Err() != nil {
		err = ctx.Err()
	}
	return result, err
}

// Acceptor judges a node by its settings.
type Acceptor func(Node, Settings) error

// Attach binds a port of the daemon that serves addr or, if embedded is set and there is
// no daemon, of another program's node. It returns the address that was bound and
// the connection, which from now on speaks the given layout of shared memory.
// Unless accept is nil, nothing is bound if that returns an error for the node's settings.
func Attach(addr netip.AddrPort, want Binding, embedded bool, accept Acceptor) (*net.UnixConn, Node, address.Socket, error) {
	want.IP, want.Process = addr.Addr(), ownProcess()
	// A burst of callers is no reason to fail, since each takes the node only a moment.
	giveUp := time.Now().Add(conversationTimeout)
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		conn, node, bound, err := attachOnce(addr, request{Op: opAttach, Binding: want}, embedded, accept)
		if !errors.Is(err, syscall.EAGAIN) && !errors.Is(err, errBacklog) || time.Now().After(giveUp) {
			return conn, node, bound, err
		}
		time.Sleep(pause + rand.N(pause))
	}
}

func attachOnce(addr netip.AddrPort, r request, embedded bool, accept Acceptor) (*net.UnixConn, Node, address.Socket, error) {
	var node Node
	var conn *net.UnixConn
	var peer credentials
	var err error
	for _, node = range candidates(addr, embedded) {
		conn, peer, err = connect(node)
		if !errors.Is(err, ErrNoNode) {
			break
		}
	}
	if err != nil {
		return nil, node, address.Socket{}, err
	}
	node.PID, node.UID = peer.pid, peer.uid

	var answer reply[attached]
	if err = checkTrust(conn, node, peer); err == nil {
		answer, err = converse[attached](conn, node, r, conversationTimeout, accept)
	}
	if err == nil {
		err = conn.SetDeadline(time.Time{})
	}
	if err != nil {
		conn.Close()
		return nil, node, address.Socket{}, err
	}
	rememberAttached(node)
	return conn, node, address.Socket{IP: r.IP, Port: answer.Result.Port, ID: answer.Result.ID}, nil
}

func checkTrust(conn *net.UnixConn, node Node, peer credentials) error {
	named, err := namedUsers()
	if err != nil {
		return err
	}
	self := ownCredentials()
	// Root's tools reach every user's embedded node, as they were asked to.
	if self.trusts(peer, named) || self.uid == 0 && !node.Daemon && peer.uid != unknownID {
		return nil
	}
	if peer.uid == unknownID {
		_ = conn.SetDeadline(time.Now().Add(conversationTimeout)) // the connection is open
		uid, err := greetedAs(conn)
		if err != nil {
			return frozen(node)
		}
		if uid == self.uid {
			return nil
		}
	}
	return fmt.Errorf("%v runs as %s, and %w", node, node.User(), ErrUntrusted)
}

func converse[T any](conn net.Conn, node Node, r request, patience time.Duration, accept Acceptor) (result reply[T], err error) {
	reader := bufio.NewReaderSize(conn, maxRequest)
	_ = conn.SetDeadline(time.Now().Add(patience)) // on a closed connection the read fails too
	hello, err := readReply[nothing](reader, maxRequest)
	if err == nil && accept != nil {
		if err := accept(node, hello.Settings); err != nil {
			return result, err
		}
	}
	if err == nil {
		_ = conn.SetDeadline(time.Now().Add(conversationTimeout))
		r.Version = version
		err = json.NewEncoder(conn).Encode(r)
	}
	if err == nil {
		result, err = readReply[T](reader, maxReply)
	}

	var refusal *syserr.Error
	switch {
	case err == nil || errors.As(err, &refusal):
		return result, err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return result, frozen(node)
	default:
		return result, fmt.Errorf("%v hung up (%s): %w", node, Printable(err.Error()), ErrNoNode)
	}
}

func readReply[T any](reader *bufio.Reader, limit int) (result reply[T], err error) {
	line, err := readLine(reader, limit)
	if err != nil {
		return result, err
	}
	var r reply[T]
	if err := json.Unmarshal(line, &r); err != nil {
		return result, syserr.Errorf(syscall.EPROTO, "the answer is not that of a gords node: %s", Printable(err.Error()))
	}
	if r.Error != nil {
		return result, syserr.New(r.Error.Errno, Printable(r.Error.Text))
	}
	return r, nil
}
