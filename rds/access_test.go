package rds_test

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func only(ip netip.Addr) []netip.Prefix { return []netip.Prefix{netip.PrefixFrom(ip, ip.BitLen())} }

// presenting returns settings that show a certificate which the node itself
// would not start with.
func presenting(config *tls.Config, certificate tls.Certificate) *tls.Config {
	config.Certificates = nil
	config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &certificate, nil }
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil }
	return config
}

// eitherOrder runs test with the first address below the second, and above it,
// because only the lower one's links carry frames and the higher one knocks.
func eitherOrder(t *testing.T, test func(t *testing.T, a, b netip.Addr)) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	t.Run("lower", func(t *testing.T) { test(t, ips[0], ips[1]) })
	t.Run("higher", func(t *testing.T) { test(t, ips[1], ips[0]) })
}

func (h *host) awaitConnectError(want string) {
	h.t.Helper()
	var got []rds.ConnectionState
	defer func() {
		if h.t.Failed() {
			h.t.Logf("connections: %+v", got)
		}
	}()
	testnet.WaitFor(h.t, "a connect error with "+want, func() bool {
		got = h.node.State(rds.StateQuery{}).Connections
		return len(got) == 1 && strings.Contains(got[0].ConnectError, want)
	})
}

func (h *host) awaitRefusal(peer netip.Addr, want string) {
	h.t.Helper()
	var got []rds.Refusal
	defer func() {
		if h.t.Failed() {
			h.t.Logf("refusals: %+v", got)
		}
	}()
	testnet.WaitFor(h.t, "a refusal with "+want, func() bool {
		got = h.node.State(rds.StateQuery{}).Refusals
		return slices.ContainsFunc(got, func(r rds.Refusal) bool { return r.Peer == peer && r.Count > 0 && strings.Contains(r.Reason, want) })
	})
}

func TestUnwelcomePeerReachesNothingAndBothSidesSeeWhy(t *testing.T) {
	ca, foreign := testcert.New(t), testcert.New(t)
	demandTLS := func(ip netip.Addr) *rds.Config { return &rds.Config{TLS: ca.Config(ip)} }
	allowOnlySelf := func(ip netip.Addr) *rds.Config { return &rds.Config{Allow: only(ip)} }
	plain := func(netip.Addr) *rds.Config { return nil }
	showing := func(issue func(netip.Addr) tls.Certificate) func(netip.Addr) *rds.Config {
		return func(ip netip.Addr) *rds.Config { return &rds.Config{TLS: presenting(ca.Config(), issue(ip))} }
	}
	for name, c := range map[string]struct {
		owner, visitor         func(netip.Addr) *rds.Config
		counter                string
		ownerSees, visitorSees string
	}{
		"outside the allow-list": {allowOnlySelf, plain, "conn_drop_not_allowed", "allow-list", "not in its allow-list"},
		"outside the allow-list, with a good certificate": {
			func(ip netip.Addr) *rds.Config { return &rds.Config{Allow: only(ip), TLS: ca.Config(ip)} }, demandTLS,
			"conn_drop_not_allowed", "allow-list", "not in its allow-list",
		},
		"plain text":            {demandTLS, plain, "conn_drop_untrusted", "plain text", "demands TLS"},
		"TLS to a node without": {plain, demandTLS, "conn_drop_untrusted", "TLS off", "has TLS off"},
		"no certificate": {
			demandTLS, showing(func(netip.Addr) tls.Certificate { return tls.Certificate{} }),
			"conn_drop_untrusted", "didn't provide a certificate", "certificate required",
		},
		"another authority": {
			demandTLS, showing(func(ip netip.Addr) tls.Certificate { return foreign.Sign(testcert.Template(ip)) }),
			"conn_drop_untrusted", "unknown authority", "unknown certificate authority",
		},
		"another node's certificate": {
			demandTLS, showing(func(netip.Addr) tls.Certificate { return ca.Sign(testcert.Template(netip.MustParseAddr("192.0.2.9"))) }),
			"conn_drop_untrusted", "valid for 192.0.2.9", "bad certificate",
		},
		"expired": {
			demandTLS, showing(func(ip netip.Addr) tls.Certificate {
				template := testcert.Template(ip)
				template.NotAfter = time.Now().Add(-time.Minute)
				return ca.Sign(template)
			}),
			"conn_drop_untrusted", "expired", "expired certificate",
		},
		"revoked": {
			func(ip netip.Addr) *rds.Config {
				config := demandTLS(ip)
				config.TLS.VerifyConnection = func(tls.ConnectionState) error { return errors.New("revoked") }
				return config
			}, demandTLS, "conn_drop_untrusted", "revoked", "bad certificate",
		},
	} {
		t.Run(name, func(t *testing.T) {
			eitherOrder(t, func(t *testing.T, ownerIP, visitorIP netip.Addr) {
				owner, visitor := embeddedHost(t, ownerIP, c.owner(ownerIP)), embeddedHost(t, visitorIP, c.visitor(visitorIP))
				target, source, memory := owner.socket(), visitor.socket(), make([]byte, 64)
				cookie, err := target.Register(rds.Region{Data: memory, Access: rds.RemoteWrite})
				must(t, err)
				must(t, source.SendMsg(patient(t), &rds.Message{
					Addr: target.Addr(), Data: []byte("x"), RDMA: &rds.RDMA{Op: rds.RemoteWrite, Cookie: cookie, Local: [][]byte{pattern(64, 1)}},
				}))

				visitor.awaitConnectError(c.visitorSees)
				owner.awaitRefusal(visitorIP, c.ownerSees)
				if owner.counter(c.counter) == 0 || visitor.counter("conn_refused_by_peer") == 0 {
					t.Errorf("the owner has no %s, or the visitor no conn_refused_by_peer", c.counter)
				}
				if state := owner.node.State(rds.StateQuery{}); state.Counters["recv_queued"] != 0 || len(state.Connections) != 0 {
					t.Errorf("the visitor got in: %+v", state)
				}
				if !bytes.Equal(memory, make([]byte, 64)) {
					t.Error("the visitor wrote to the region")
				}
			})
		})
	}
}

func TestNothingIsSentToAPeerWithAWrongCertificate(t *testing.T) {
	eitherOrder(t, func(t *testing.T, senderIP, impostorIP netip.Addr) {
		ca := testcert.New(t)
		sender := embeddedHost(t, senderIP, &rds.Config{TLS: ca.Config(senderIP)})
		impostor := embeddedHost(t, impostorIP, &rds.Config{TLS: presenting(ca.Config(), ca.Sign(testcert.Template(senderIP)))})
		send(t, sender.socket(), impostor.socket().Addr(), []byte("secret"))
		sender.awaitConnectError("not " + impostorIP.String())
		impostor.awaitRefusal(senderIP, "bad certificate")
		if sender.counter("conn_drop_untrusted") == 0 || impostor.counter("conn_refused_by_peer") == 0 || impostor.counter("recv_queued") != 0 {
			t.Errorf("wrong counters: %v", impostor.node.State(rds.StateQuery{}).Counters)
		}
	})
}

func TestPlainTextIsOnlyForPeersThatListEachOther(t *testing.T) {
	ca := testcert.New(t)
	off := func(_, _ netip.Addr) *rds.Config { return nil }
	strict := func(ip, _ netip.Addr) *rds.Config { return &rds.Config{TLS: ca.Config(ip)} }
	lenient := func(ip, peer netip.Addr) *rds.Config { return &rds.Config{TLS: ca.Config(ip), Plaintext: only(peer)} }
	for name, c := range map[string]struct {
		a, b func(ip, peer netip.Addr) *rds.Config
		tls  bool
	}{
		"off to lenient": {off, lenient, false}, "lenient to off": {lenient, off, false}, "both lenient": {lenient, lenient, false},
		"lenient to strict": {lenient, strict, true}, "strict to lenient": {strict, lenient, true}, "both strict": {strict, strict, true},
	} {
		t.Run(name, func(t *testing.T) {
			eitherOrder(t, func(t *testing.T, a, b netip.Addr) {
				hosts := []*host{embeddedHost(t, a, c.a(a, b)), embeddedHost(t, b, c.b(b, a))}
				from, to := hosts[0].socket(), hosts[1].socket()
				send(t, from, to.Addr(), []byte("hello"))
				expect(t, to, from.Addr(), []byte("hello"))
				for _, h := range hosts {
					conn := h.node.State(rds.StateQuery{}).Connections[0]
					if conn.Link.TLS != c.tls || name == "both strict" && !strings.Contains(conn.TransportReason, "TLS is on") {
						t.Errorf("got %+v, want TLS %v", conn, c.tls)
					}
				}
			})
		})
	}
}

func TestTLSCarriesAllSizesBothWaysThroughResets(t *testing.T) {
	t.Parallel()
	ips, ca, random := testnet.Addrs(t, 2), testcert.New(t), testnet.Rand(t)
	hosts := []*host{embeddedHost(t, ips[0], &rds.Config{TLS: ca.Config(ips[0])}), embeddedHost(t, ips[1], &rds.Config{TLS: ca.Config(ips[1])})}
	sockets := []*rds.Socket{hosts[0].socket(), hosts[1].socket()}
	sizes := []int{0, 1, 16<<10 - 48, 16 << 10, 64<<10 - 48, 64 << 10, 1 << 20, 1 << 20, 1 << 20, 1 << 20}
	for range 300 {
		sizes = append(sizes, random.IntN(1<<random.IntN(19)))
	}
	data, failed := pattern(1<<20+len(sizes), 0), make(chan error, 2)
	for side, s := range sockets {
		go func() {
			var err error
			for i := 0; i < len(sizes) && err == nil; i++ {
				err = s.SendMsg(t.Context(), &rds.Message{Addr: sockets[1-side].Addr(), Data: data[i:][:sizes[i]]})
			}
			failed <- err
		}()
	}
	for i, size := range sizes {
		for side, s := range sockets {
			expect(t, s, sockets[1-side].Addr(), data[i:][:size])
		}
		if i%30 == 7 {
			_ = hosts[i/30%2].node.Reset(ips[1-i/30%2], 0) // the last reset may not be over
		}
	}
	must(t, errors.Join(<-failed, <-failed))
	if hosts[0].counter("conn_reset")+hosts[1].counter("conn_reset") == 0 {
		t.Error("no link was reset")
	}
}

func TestBadAccessSettingsNameCauseAndRemedy(t *testing.T) {
	t.Parallel()
	ip, ca := testnet.Addr(t), testcert.New(t)
	changed := func(change func(*tls.Config)) rds.Config {
		config := ca.Config(ip)
		change(config)
		return rds.Config{TLS: config}
	}
	issued := func(change func(*x509.Certificate)) rds.Config {
		template := testcert.Template(ip)
		change(template)
		return changed(func(c *tls.Config) { c.Certificates[0] = ca.Sign(template) })
	}
	for want, config := range map[string]rds.Config{
		"write it like":       {Allow: []netip.Prefix{netip.MustParsePrefix("::ffff:10.0.0.0/104")}},
		"which is off":        {Plaintext: only(ip)},
		"only over TCP":       {TLS: ca.Config(ip), Transport: rds.TransportRDMA},
		"trusts no authority": changed(func(c *tls.Config) { c.RootCAs = nil }),
		"signs your nodes'":   changed(func(c *tls.Config) { c.RootCAs = x509.NewCertPool() }),
		"own private key":     changed(func(c *tls.Config) { c.Certificates[0].PrivateKey = ca.Config(ip).Certificates[0].PrivateKey }),
		"one direction only":  changed(func(c *tls.Config) { c.GetCertificate = presenting(ca.Config(), c.Certificates[0]).GetCertificate }),
		"no peer can answer":  {PeerTimeout: 10},
		"could weaken":        changed(func(c *tls.Config) { c.InsecureSkipVerify = true }),
		"exactly one":         changed(func(c *tls.Config) { c.Certificates = nil }),
		"damaged":             changed(func(c *tls.Config) { c.Certificates[0].Certificate[0] = []byte("x") }),
		"subjectAltName=IP:":  issued(func(c *x509.Certificate) { c.IPAddresses = nil }),
		"renew it":            issued(func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Minute) }),
		"serverAuth,client":   issued(func(c *x509.Certificate) { c.ExtKeyUsage = c.ExtKeyUsage[:1] }),
	} {
		_, err := rds.NewNode(ip.String(), &config)
		if wantError(t, err, syscall.EINVAL); !strings.Contains(err.Error(), want) {
			t.Errorf("got %q, want %q in it", err, want)
		}
	}
}
