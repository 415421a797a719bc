package stream

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
)

// closers are the calls that wait for a stream's bytes.
var closers = map[string]func(*side, net.Conn) error{
	"Close":          func(_ *side, c net.Conn) error { return c.Close() },
	"CloseWrite":     func(_ *side, c net.Conn) error { return closeWrite(c) },
	"Endpoint.Close": func(s *side, _ net.Conn) error { return s.Close() },
}

func TestNothingIsLostToAnExitAfterClose(t *testing.T) {
	t.Parallel()
	for name, closer := range closers {
		t.Run(name, func(t *testing.T) {
			client, server := twoSides(t, Config{})
			a, b := connect(t, client, server)
			const writes = firstWindow / 16
			for range writes {
				write(t, a, "0123456789abcdef")
			}
			must(t, closer(client, a))
			client.socket.Close() // which does not linger
			got, err := io.ReadAll(b)
			if len(got) != firstWindow || (err != nil) != (name == "Endpoint.Close") {
				t.Errorf("read %d of %d bytes, and then %v", len(got), firstWindow, err)
			}
		})
	}
}

func TestCloseReportsBytesThatNoPeerTook(t *testing.T) {
	t.Parallel()
	for name, closer := range closers {
		for fault, end := range map[string]func(*testing.T, *side){
			"program dies": func(_ *testing.T, s *side) { s.socket.Close() },
			"node stops":   func(_ *testing.T, s *side) { s.node.Close() },
			"program restarts": func(t *testing.T, s *side) {
				s.socket.Close()
				newSide(t, s.node, s.Addr().Port, Config{})
			},
		} {
			for _, when := range []string{"at once", "after the reset"} {
				t.Run(name+"/"+fault+"/"+when, func(t *testing.T) {
					t.Parallel()
					client, server := twoSides(t, Config{})
					a, _ := connect(t, client, server)
					end(t, server)
					if _, err := a.Write([]byte("lost")); err != nil {
						wantError(t, err, syscall.ECONNRESET)
						return
					}
					if when != "at once" {
						wantRest(t, a, "", syscall.ECONNRESET)
					}
					if closer(client, a) == nil {
						t.Error("it reported no loss")
					}
				})
			}
		}
	}
}

func TestCloseReportsBytesOfAStreamThatWasNeverAccepted(t *testing.T) {
	t.Parallel()
	client, server := twoSides(t, Config{})
	a, err := client.Dial(sessiontest.Context(t), server.Addr().String())
	must(t, err)
	write(t, a, "lost")
	must(t, server.listener.Close())
	wantRest(t, a, "", syscall.ECONNRESET)
	wantError(t, a.Close(), syscall.ECONNRESET)
}

func TestCloseIsNilIfThePeerLeftWithEveryByte(t *testing.T) {
	t.Parallel()
	for name, closer := range closers {
		t.Run(name, func(t *testing.T) {
			client, server := twoSides(t, Config{})
			a, b := connect(t, client, server)
			write(t, a, "?")
			_, err := b.Read(make([]byte, 1))
			must(t, errors.Join(err, closer(server, b)))
			server.socket.Close()
			must(t, errors.Join(a.Close(), client.Close()))
		})
	}
}

// deafPeer opens a stream to l from a socket that takes nothing more until it is read.
func deafPeer(t *testing.T, node *rds.Node, l net.Listener) (*sessiontest.Peer, net.Conn) {
	p := sessiontest.Dial(t, sessiontest.Node(t), l.Addr().(rds.Addr), protocolName)
	p.Send(kindOpen, 1, 0, nil)
	c, err := l.Accept()
	must(t, err)
	p.Congest(node, func() { _, _ = c.Write(make([]byte, sessiontest.Congesting)) })
	write(t, c, "last words")
	return p, c
}

func TestDeliveryGoesOnAfterCloseFoundThePeerSilent(t *testing.T) {
	t.Parallel()
	for name, closer := range closers {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := newSide(t, sessiontest.Node(t), 0, Config{Timeout: 2 * time.Second})
			p, c := deafPeer(t, server.node, server.listener)
			wantError(t, closer(server, c), syscall.ETIMEDOUT)
			time.Sleep(3 * time.Second) // the silence outlasts the session
			p.Expect(kindData)
			if _, offset := p.Expect(kindData); offset != sessiontest.Congesting {
				t.Errorf("the last words came at %d", offset)
			}
			server.Close()
			testnet.WaitFor(t, "the socket to close", func() bool { return len(server.node.State(rds.StateQuery{}).Sockets) == 0 })
		})
	}
}

func TestSharedSocketOutlivesItsUsersUntilAllHasArrived(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	l, err := Listen(node.IP().String() + ":4000")
	must(t, err)
	p, c := deafPeer(t, node, l)
	must(t, l.Close())
	wantError(t, c.Close(), syscall.ETIMEDOUT)
	l, err = Listen(l.Addr().String())
	must(t, err)
	must(t, l.Close())
	if _, length := p.Expect(kindClose); length != sessiontest.Congesting+uint64(len("last words")) {
		t.Errorf("the stream ended at %d", length)
	}
	testnet.WaitFor(t, "the socket to close", func() bool { return len(node.State(rds.StateQuery{}).Sockets) == 0 })
}

// A single datagram takes longer here than Close ever waits for a silent peer.
func TestCloseWaitsOnASlowLink(t *testing.T) {
	if !testnet.Isolated(t, "tc") {
		return
	}
	testnet.Shell(t, "ip link set lo mtu 1500 gso_max_segs 1")
	client, server := twoSides(t, Config{})
	a, b := connect(t, client, server)
	testnet.Shell(t, `tc qdisc add dev lo root handle 1: htb
		tc class add dev lo parent 1: classid 1:1 htb rate 160kbit
		tc qdisc add dev lo parent 1:1 pfifo limit 20
		tc filter add dev lo parent 1: protocol ip u32 match ip dst `+server.node.IP().String()+` flowid 1:1`)
	_, err := a.Write(make([]byte, firstWindow))
	must(t, errors.Join(err, a.Close()))
	client.socket.Close()
	wantRest(t, b, string(make([]byte, firstWindow)), nil)
}
