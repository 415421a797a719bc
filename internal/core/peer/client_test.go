package peer

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/testnet"
)

func TestOnlyTheTokenProvesItsName(t *testing.T) {
	t.Parallel()
	own, nonce := newToken(), newNonce()
	said := wire.Introduction{Claims: wire.Client, From: netip.MustParseAddrPort("192.0.2.1:1"), To: netip.MustParseAddrPort("[2001:db8::1]:2")}
	proof := own.prove(asDialler, nonce, said)[wire.HeaderLen:]
	said.Name = own.name()
	if heard, err := verify(asDialler, nonce, proof); err != nil || *heard != said {
		t.Fatalf("%+v was heard as %+v: %v", said, heard, err)
	}
	if secret := own().Seed(); bytes.Contains(proof, secret) || bytes.Contains(fmt.Append(nil, own), fmt.Append(nil, secret)) {
		t.Error("the token shows")
	}
	refuse := func(what string, as role, nonce wire.Nonce, proof []byte) {
		if _, err := verify(as, nonce, proof); !errors.Is(err, transport.ErrUntrusted) {
			t.Errorf("a proof %s gave %v", what, err)
		}
	}
	refuse("from another link", asDialler, newNonce(), proof)
	refuse("of the other end", asAcceptor, nonce, proof)
	for i := range proof {
		changed := bytes.Clone(proof)
		changed[i] ^= 1
		refuse(fmt.Sprint("that differs in byte ", i), asDialler, nonce, changed)
		refuse(fmt.Sprint("of ", i, " bytes"), asDialler, nonce, proof[:i])
	}
}

// caller plays a client by hand.
type caller struct {
	t           *testing.T
	server      *node
	from        netip.Addr
	token       token
	incarnation uint64
}

// certified is a link on which TLS has verified a certificate.
type certified struct {
	transport.Link
	leaf *x509.Certificate
}

func (c certified) State() transport.LinkState { return transport.LinkState{Certificate: c.leaf} }

// certifying is a handler whose next link has the certificate that it is sent.
type certifying struct {
	transport.Handler
	leaves chan *x509.Certificate
}

func (c certifying) Accept(link transport.Link) { c.Handler.Accept(certified{link, <-c.leaves}) }

// dial returns a link that the server has admitted, and the name that it gave.
func (c *caller) dial() (transport.Link, wire.Name) {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), testnet.Patience)
	defer cancel()
	dialler, err := tcp.Listen(tcp.Config{Addr: c.from, DialOnly: true}, c.server.networks[0])
	must(c.t, err)
	defer dialler.Close()
	link, err := dialler.Dial(ctx, routeTo(c.server.env.Addr), 0)
	must(c.t, err)
	hello, _ := c.server.env.Inboxes.AppendMap((&wire.Header{Seq: c.incarnation, Len: 8192, Flags: wire.FlagMap, Ext: c.server.env.Offer.Encode()}).Append(nil))
	must(c.t, writeAll(ctx, link, hello))
	challenge, err := readFirstFrame(ctx, link, wire.OpChallenge)
	must(c.t, err)
	own := wire.Introduction{Claims: wire.Client, Nonce: newNonce()}
	must(c.t, writeAll(ctx, link, c.token.prove(asDialler, wire.Nonce(challenge.Frame[wire.HeaderLen:]), own)))
	n := &newcomer{Greeting: &path.Greeting{Link: link}}
	must(c.t, n.readIntroduction(ctx, asAcceptor, own.Nonce))
	return link, n.introduction.Name
}

func TestATokenIsBoundToTheNamesInItsCertificate(t *testing.T) {
	t.Parallel()
	addrs, leaves := testnet.Addrs(t, 2), make(chan *x509.Certificate, 1)
	server := onLinks(t, tcp.Config{Addr: addrs[0]}, Config{}, func(h transport.Handler) transport.Handler { return certifying{h, leaves} })
	c := &caller{t, server, addrs[1], newToken(), 1}
	connectionOf := func(leaf *x509.Certificate) wire.Name {
		leaves <- leaf
		link, name := c.dial()
		must(t, link.Close())
		return name
	}
	first := connectionOf(&x509.Certificate{Raw: []byte{1}, DNSNames: []string{"a.example"}})
	if connectionOf(&x509.Certificate{Raw: []byte{2}, DNSNames: []string{"b.example"}}) == first || connectionOf(nil) == first {
		t.Error("the token alone has taken a connection over")
	}
	if connectionOf(&x509.Certificate{Raw: []byte{3}, DNSNames: []string{"a.example"}}) != first {
		t.Error("a renewed certificate has lost its connection")
	}
}

func TestAClientThatVanishesIsNotDialledAndSoonForgotten(t *testing.T) {
	t.Parallel()
	for maxPeers, patience := range map[int]int{1000: clientTicks, 2: hurriedTicks} {
		addrs := testnet.Addrs(t, 2)
		server := onTCP(t, addrs[0], Config{MaxPeers: maxPeers})
		link, _ := (&caller{t, server, addrs[1], newToken(), 1}).dial()
		must(t, link.Close())
		testnet.WaitFor(t, "the link to end", func() (ended bool) {
			server.each(func(p *Peer) { ended = !p.linked() && p.lossReason != nil })
			return ended
		})
		server.tick(patience)
		if states := server.States(nil); len(states) != 1 || states[0].Attempts != 0 {
			t.Fatalf("after %d ticks the paths are %+v", patience, states)
		}
		server.tick(1)
		if len(server.all())+len(server.proven)+len(server.heldBy)+int(server.connections.Load()) != 0 {
			t.Errorf("the table still has %v, %v and %v", server.all(), server.proven, server.heldBy)
		}
	}
}

func routeTo(peer netip.Addr) transport.Route {
	return transport.Route{Remote: netip.AddrPortFrom(peer, 0)}
}
