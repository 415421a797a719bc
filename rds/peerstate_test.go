package rds_test

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func peerState(t *testing.T, s *rds.Socket, of rds.Addr) rds.PeerState {
	t.Helper()
	state, err := s.Peer(patient(t), of)
	must(t, err)
	return state
}

func TestPeerStateFollowsThePeer(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		s, to := start(1)[0].socket(), nowhere(t)
		must(t, s.SetPeerMonitor(true))
		if state := peerState(t, s, to); state != (rds.PeerState{Addr: to}) {
			t.Errorf("a stranger is %+v", state)
		}
		send(t, s, to, nil)
		for range 3 { // each redial has an outcome
			wantNotification(t, s, rds.PeerDown, to.IP)
			if state := peerState(t, s, to); state.Up || !errors.Is(state.Err, syscall.ECONNREFUSED) {
				t.Errorf("a peer that does not run is %+v", state)
			}
			_, err := s.Redial(patient(t), to)
			must(t, err)
		}
		wantNotification(t, s, rds.PeerDown, to.IP)
		embeddedHost(t, to.IP, &rds.Config{}).socketAt(to.Port)
		state, err := s.Redial(patient(t), to)
		must(t, errors.Join(err, state.Err))
		wantNotification(t, s, rds.PeerUp, to.IP)
		if state := peerState(t, s, to); state != (rds.PeerState{Addr: to, Up: true, LinkIP: to.IP}) {
			t.Errorf("a peer that runs is %+v", state)
		}
		_, err = s.Peer(patient(t), rds.Addr{})
		wantError(t, err, syscall.EINVAL)
	})
}

// named returns settings for a node that has a name and no address in its certificate.
func named(issuer, trusted *testcert.Authority, name string, peers map[netip.Addr]string) *rds.Config {
	template := testcert.Template()
	template.DNSNames = []string{name}
	return &rds.Config{
		TLS:        &tls.Config{RootCAs: trusted.Config().RootCAs, Certificates: []tls.Certificate{issuer.Sign(template)}},
		VerifyPeer: func(peer netip.Addr, c *x509.Certificate) error { return c.VerifyHostname(peers[peer]) },
	}
}

func TestPeersAreKnownByName(t *testing.T) {
	t.Parallel()
	for kind, newHost := range hostKinds {
		t.Run(kind, func(t *testing.T) {
			ca, ips := testcert.New(t), testnet.Addrs(t, 2)
			names := map[netip.Addr]string{ips[0]: "a.test", ips[1]: "b.test"}
			config := named(ca, ca, "a.test", names)
			h := newHost(t, ips[0], config)
			config.TLS, config.VerifyPeer = nil, nil // they are the node's business
			a, b := h.socket(), embeddedHost(t, ips[1], named(ca, ca, "b.test", names)).socket()
			send(t, b, a.Addr(), nil)
			expect(t, a, b.Addr(), nil)
			if c := peerState(t, a, b.Addr()).Certificate; c == nil || c.DNSNames[0] != "b.test" {
				t.Errorf("the certificate is %v", c)
			}
		})
	}
}

func TestClientAndWildcardAreKnownByName(t *testing.T) {
	t.Parallel()
	ca := testcert.New(t)
	listen := func(address, own, peer string) *rds.Socket {
		config := named(ca, ca, own, nil)
		config.VerifyPeer = func(_ netip.Addr, c *x509.Certificate) error { return c.VerifyHostname(peer) }
		s, err := config.Listen(address)
		must(t, err)
		t.Cleanup(func() { s.Close() })
		return s
	}
	server, client := listen(":4000@0", "server.test", "client.test"), listen(":0", "client.test", "server.test")
	to, request := server.Addr(), rds.Message{}
	to.IP = testnet.Addr(t)
	send(t, client, to, nil)
	must(t, server.RecvMsg(patient(t), &request))
	for name, state := range map[string]rds.PeerState{"client.test": peerState(t, server, request.Addr), "server.test": peerState(t, client, to)} {
		if !state.Up || !state.LinkIP.IsLoopback() || state.Certificate == nil || state.Certificate.DNSNames[0] != name {
			t.Errorf("%s is %+v", name, state)
		}
	}
	must(t, client.Close())
	testnet.WaitFor(t, "the client to be down", func() bool { return errors.Is(peerState(t, server, request.Addr).Err, syscall.ECONNREFUSED) })
}

func TestNameAndChainMustBothHold(t *testing.T) {
	for why, spoil := range map[string]func(ca *testcert.Authority, own, peer *rds.Config){
		"valid for other.test": func(ca *testcert.Authority, _, peer *rds.Config) { peer.TLS = named(ca, ca, "other.test", nil).TLS },
		"unknown authority": func(ca *testcert.Authority, _, peer *rds.Config) {
			peer.TLS = named(testcert.New(t), ca, "node.test", nil).TLS
		},
		"revoked": func(_ *testcert.Authority, own, _ *rds.Config) {
			own.TLS.VerifyPeerCertificate = func(_ [][]byte, chains [][]*x509.Certificate) error {
				return errors.New(strings.Repeat("revoked", len(chains)))
			}
		},
	} {
		t.Run(why, func(t *testing.T) {
			eitherOrder(t, func(t *testing.T, a, b netip.Addr) {
				ca, names := testcert.New(t), map[netip.Addr]string{a: "node.test", b: "node.test"}
				own, peer := named(ca, ca, "node.test", names), named(ca, ca, "node.test", names)
				spoil(ca, own, peer)
				s, to := embeddedHost(t, a, own).socket(), embeddedHost(t, b, peer).socket().Addr()
				must(t, s.SetPeerMonitor(true))
				send(t, s, to, nil)
				wantNotification(t, s, rds.PeerDown, b)
				if state := peerState(t, s, to); !errors.Is(state.Err, syscall.ECONNREFUSED) || !strings.Contains(state.Err.Error(), why) {
					t.Errorf("the peer is %+v", state)
				}
			})
		})
	}
}

func TestHeldDatagramsLeaveWithAPushOrAFlush(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		for _, release := range []func(){a.Push, a.Push, func() { must(t, a.Flush(patient(t))) }} {
			for i := range 3 {
				must(t, a.SendMsg(patient(t), &rds.Message{Addr: b.Addr(), Data: pattern(100, i), Flags: rds.Hold}))
			}
			release()
			must(t, b.RecvMsg(patient(t), &rds.Message{Flags: rds.Peek}))
			if !b.Readable() {
				t.Error("a socket with a datagram is not readable")
			}
			for i := range 3 {
				expect(t, b, a.Addr(), pattern(100, i))
			}
			if b.Readable() {
				t.Error("an empty socket is readable")
			}
		}
	})
}

func TestBuffersKeepTheirDatagramsUntilReleased(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		kept := map[int]rds.Buffer{}
		for _, size := range []int{0, 100, 16 << 10, 20_000, 20_001, 100_000, 100_001, rds.MaxDatagram} {
			send(t, a, b.Addr(), pattern(size, size))
			m := rds.Message{Data: make([]byte, size)}
			buffer, err := b.RecvBuffer(patient(t), &m)
			must(t, err)
			lent := buffer.Bytes() != nil
			if lent {
				kept[size] = buffer
			}
			if lent != (size >= 20_000 && !b.Attached()) || m.Size != size || m.Addr != a.Addr() || !lent && !bytes.Equal(m.Data[:m.N], pattern(size, size)) {
				t.Errorf("%d bytes came as %d of %d from %v, and %d in a buffer", size, m.N, m.Size, m.Addr, len(buffer.Bytes()))
			}
		}
		for size, buffer := range kept {
			if !bytes.Equal(buffer.Bytes(), pattern(size, size)) {
				t.Errorf("the buffer of %d bytes has changed", size)
			}
			buffer.Release()
			buffer.Release()
		}
	})
}

func TestStandbyGetsWhatNobodyElseWaitsFor(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		for range 20 {
			woken := make(chan error, 1)
			go func() { woken <- b.RecvMsg(patient(t), &rds.Message{Flags: rds.Standby | rds.Peek}) }()
			go func() {
				_, _ = a.WriteTo(make([]byte, 100_000), b.Addr())
				_, _ = a.WriteTo([]byte("left"), b.Addr())
			}()
			must(t, b.RecvMsg(patient(t), &rds.Message{Data: make([]byte, 100_000)}))
			must(t, <-woken)
			expect(t, b, a.Addr(), []byte("left"))
		}
	})
}
