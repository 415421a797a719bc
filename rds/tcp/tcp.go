// Package tcp carries RDS over TCP, as Linux's rds_tcp does: each link is one
// stream of frames, and a peer is known by the stream's source address.
// Between gords nodes a stream can be under mutual TLS, on the same port.
//
// Programs do not use it directly; package rds starts it for each node.
package tcp

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/transport"
)

const defaultPort = 16385

// Config says where to listen.
type Config struct {
	Addr netip.Addr
	// Port is that of this node and of its peers. Zero means 16385.
	Port uint16
	// TLS, if set, is demanded of all peers outside Plaintext. Package rds
	// documents and checks both.
	TLS       *tls.Config
	Plaintext []netip.Prefix
}

// The keepalive of Linux's RDS. It is all that finds a dead, idle kernel peer.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 5}

type listener struct {
	config  Config
	handler transport.Handler
	socket  *net.TCPListener
	closing chan struct{}
	done    chan struct{}
	spare   sparePipe
}

// Listen starts accepting links for handler.
func Listen(config Config, handler transport.Handler) (transport.Transport, error) {
	if config.Port == 0 {
		config.Port = defaultPort
	}
	address := netip.AddrPortFrom(config.Addr, config.Port)
	options := net.ListenConfig{KeepAliveConfig: keepAlive}
	options.SetMultipathTCP(false)
	socket, err := options.Listen(context.Background(), "tcp", address.String())
	if err != nil {
		return nil, explainListen(address, err)
	}
	l := &listener{
		config: config, handler: handler, socket: socket.(*net.TCPListener),
		closing: make(chan struct{}), done: make(chan struct{}),
	}
	go l.accept()
	if config.TLS != nil {
		return secureListener{l}, nil
	}
	return l, nil
}

func (l *listener) accept() {
	defer close(l.done)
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
	link, err := newLink(conn, l.config.Addr.Zone())
	if err != nil {
		return err
	}
	if l.config.TLS != nil {
		l.handler.Accept(pending{link, &l.config})
	} else {
		l.handler.Accept(l.plain(link))
	}
	return nil
}

func (l *listener) Dial(ctx context.Context, peer netip.Addr, _ uint8) (transport.Link, error) {
	link, err := l.connect(ctx, peer)
	if err != nil {
		return nil, err
	}
	return l.plain(link), nil
}

func (l *listener) plain(link *link) *plainLink { return &plainLink{link: link, owner: l} }

func (l *listener) connect(ctx context.Context, peer netip.Addr) (*link, error) {
	dialer := net.Dialer{KeepAliveConfig: keepAlive, Control: deferPortChoice}
	conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(l.config.Addr, 0), netip.AddrPortFrom(peer, l.config.Port))
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil, fmt.Errorf("%w; nothing speaks RDS there yet", err)
	} else if err != nil {
		return nil, err
	}
	return newLink(conn, l.config.Addr.Zone())
}

// deferPortChoice lets streams to different peers share a source port, which
// binding the source address would otherwise prevent.
func deferPortChoice(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
	})
}

func (*listener) Registrar() mr.Registrar { return nil }

func (l *listener) Close() error {
	close(l.closing)
	err := l.socket.Close()
	<-l.done
	l.spare.close()
	return err
}
