// Package tcp carries RDS over TCP, as Linux's rds_tcp does: each link is one
// stream of frames, and a peer is known by the stream's source address.
// Between gords nodes a stream can be under mutual TLS, on the same port.
//
// It is a part of package rds, and may change with any release.
package tcp

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/mr"
)

const defaultPort = wire.DefaultLinkPort

// Config says where to listen.
type Config struct {
	// Addr is unspecified for all addresses, of both families.
	Addr netip.Addr
	// Port is that of this node and of its peers. Zero means 16385.
	Port uint16
	// ListenPort, if it is set, replaces Port for this node.
	ListenPort uint16
	// DialOnly means that the node accepts no links, and takes no port.
	DialOnly bool
	// CurrentTLS, if set, is asked anew for each link. TLS is then demanded of all
	// peers outside Plaintext. Package rds documents and checks both.
	CurrentTLS func() *tls.Config
	Plaintext  []netip.Prefix
	// VerifyPeer, if set, replaces the rule that a certificate names the peer's address.
	VerifyPeer func(netip.Addr, *x509.Certificate) error
}

// The keepalive of Linux's RDS. It is all that finds a dead, idle kernel peer.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 5}

type listener struct {
	config  Config
	handler transport.Handler
	socket  *net.TCPListener // nil if it only dials
	closing chan struct{}
	running sync.WaitGroup
	holes   blackHoles
	linkShared
}

// Listen starts accepting links for handler.
func Listen(config Config, handler transport.Handler) (transport.Transport, error) {
	if config.Port == 0 {
		config.Port = defaultPort
	}
	l := &listener{config: config, handler: handler, closing: make(chan struct{})}
	if err := l.listen(); err != nil {
		return nil, err
	}
	if config.CurrentTLS != nil {
		return secureListener{l}, nil
	}
	return l, nil
}

func (l *listener) listen() error {
	if l.config.DialOnly {
		return nil
	}
	socket, bound, err := openSocket(netip.AddrPortFrom(l.config.Addr, cmp.Or(l.config.ListenPort, l.config.Port)))
	if err != nil {
		return err
	}
	l.socket = socket
	l.running.Go(l.accept)
	if bound.Zone() != "" {
		l.running.Go(func() { l.watchInterface(bound) })
	}
	return nil
}

func (l *listener) accept() {
	const minPause, maxPause = 20 * time.Millisecond, 500 * time.Millisecond
	pause := minPause
	for {
		err := l.acceptOne()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil {
			pause = minPause
			continue
		}
		// Descriptors or memory ran out. Trying again at once would spin.
		l.handler.Count("tcp_accept_failed", 1)
		l.handler.Failed(netip.Addr{}, fmt.Errorf("%w (if descriptors ran out, raise ulimit -n)", err))
		select {
		case <-time.After(pause):
			pause = min(2*pause, maxPause)
		case <-l.closing:
			return
		}
	}
}

func (l *listener) acceptOne() error {
	conn, err := l.socket.AcceptTCP()
	if err != nil {
		return err
	}
	link, err := l.newLink(conn)
	if err != nil {
		return err
	}
	// Only the end that dials can choose the size of segments.
	if l.holes.marked(link.Peer()) {
		l.handler.Failed(link.Peer(), errBlackHole)
	}
	if l.config.CurrentTLS != nil {
		l.handler.Accept(pending{link})
	} else {
		l.handler.Accept(&plainLink{link: link})
	}
	return nil
}

func (l *listener) Dial(ctx context.Context, route transport.Route, _ uint8) (transport.Link, error) {
	return l.dialFrom(ctx, route, 0)
}

// DialPath implements [transport.PathDialer]. If it finds no such port free, any has to do.
func (l *listener) DialPath(ctx context.Context, route transport.Route, path uint8) (transport.Link, error) {
	for _, port := range sourcePorts(path) {
		link, err := l.dialFrom(ctx, route, port)
		if !errors.Is(err, syscall.EADDRINUSE) {
			return link, err
		}
	}
	return l.dialFrom(ctx, route, 0)
}

// dialFrom uses TLS unless the peer may do without. No kernel speaks that, so the port is then of no use.
func (l *listener) dialFrom(ctx context.Context, route transport.Route, port uint16) (transport.Link, error) {
	if l.config.CurrentTLS != nil && !transport.Listed(l.config.Plaintext, route.Remote.Addr()) {
		return secureListener{l}.DialTLS(ctx, route)
	}
	link, err := l.connect(ctx, route, port)
	if err != nil {
		return nil, err
	}
	return &plainLink{link: link}, nil
}

func (l *listener) connect(ctx context.Context, route transport.Route, port uint16) (*link, error) {
	if !l.config.Addr.IsUnspecified() {
		route.Local = l.config.Addr
	}
	peer, mss := route.Remote.Addr(), 0
	local, localErr := hostaddr.NumberZone(route.Local)
	remote, remoteErr := hostaddr.NumberZone(peer)
	if err := cmp.Or(localErr, remoteErr); err != nil {
		return nil, err
	}
	if l.holes.marked(peer) {
		mss = reducedMSS
	}
	dialer := net.Dialer{KeepAliveConfig: keepAlive, Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { mss = prepareDial(fd, mss) })
	}}
	conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(local, port), netip.AddrPortFrom(remote, cmp.Or(route.Remote.Port(), l.config.Port)))
	if err != nil {
		return nil, explainDial(route.Local, peer, err)
	}
	link, err := l.newLink(conn)
	if err == nil {
		link.reducedMSS = mss
	}
	return link, err
}

func (*listener) Registrar() mr.Registrar { return nil }

func (l *listener) Close() (err error) {
	close(l.closing)
	if l.socket != nil {
		err = l.socket.Close()
	}
	l.running.Wait()
	l.release()
	return err
}
