package rds_test

import (
	"crypto/tls"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func TestSetTLSServesNewLinksAndKeepsOldOnes(t *testing.T) {
	eitherOrder(t, func(t *testing.T, ip, peerIP netip.Addr) {
		old, renewed := testcert.New(t), testcert.New(t)
		h, peer := embeddedHost(t, ip, &rds.Config{TLS: old.Config(ip)}), embeddedHost(t, peerIP, &rds.Config{TLS: old.Config(peerIP)})
		a, b := h.socket(), peer.socket()
		exchange := func() {
			t.Helper()
			send(t, a, b.Addr(), []byte("x"))
			expect(t, b, a.Addr(), []byte("x"))
		}
		exchange()
		wantError(t, h.node.SetTLS(nil), syscall.EINVAL)
		wantError(t, h.node.SetTLS(renewed.Config(peerIP)), syscall.EINVAL)
		must(t, h.node.Reset(peerIP, 0))
		exchange()

		must(t, h.node.SetTLS(renewed.Config(ip)))
		exchange()
		must(t, h.node.Reset(peerIP, 0))
		send(t, a, b.Addr(), []byte("waits"))
		h.awaitConnectError("authority")
		must(t, peer.node.SetTLS(renewed.Config(peerIP)))
		expect(t, b, a.Addr(), []byte("waits"))
	})
}

func TestSetTLSCannotTurnItOn(t *testing.T) {
	ip := testnet.Addr(t)
	wantError(t, embeddedHost(t, ip, nil).node.SetTLS(testcert.New(t).Config(ip)), syscall.EINVAL)
}

func TestCallbacksWinOverCertificatesInBothDirections(t *testing.T) {
	eitherOrder(t, func(t *testing.T, ip, peerIP netip.Addr) {
		ca := testcert.New(t)
		renewed := ca.Sign(testcert.Template(ip))
		config, peerConfig := presenting(ca.Config(), renewed), ca.Config(peerIP)
		config.Certificates = ca.Config(ip).Certificates
		var stale atomic.Bool
		peerConfig.VerifyConnection = func(c tls.ConnectionState) error {
			stale.CompareAndSwap(false, !c.PeerCertificates[0].Equal(renewed.Leaf))
			return nil
		}
		a, b := embeddedHost(t, ip, &rds.Config{TLS: config}).socket(), embeddedHost(t, peerIP, &rds.Config{TLS: peerConfig}).socket()
		send(t, a, b.Addr(), nil)
		if expect(t, b, a.Addr(), nil); stale.Load() {
			t.Error("the peer was shown the first certificate")
		}
	})
}

func TestExpiryIsThatOfTheCertificateOrItsAuthority(t *testing.T) {
	ip, ca := testnet.Addr(t), testcert.New(t) // which lasts for a day
	node := embeddedHost(t, ip, &rds.Config{TLS: ca.Config(ip)}).node
	for life, want := range map[time.Duration]time.Duration{time.Hour: time.Hour, 100 * time.Hour: 24 * time.Hour} {
		config, template := ca.Config(), testcert.Template(ip)
		template.NotAfter = time.Now().Add(life)
		config.Certificates[0] = ca.Sign(template)
		must(t, node.SetTLS(config))
		if left := time.Until(node.State(rds.StateQuery{}).TLSExpiresAt); left.Round(time.Hour) != want {
			t.Errorf("a certificate for %v expires in %v, want %v", life, left, want)
		}
	}
}
