//go:build linux && !gords_portable

package scenario

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gords/gords/rds"
)

// Ask sends a datagram to the ping port of an address, and checks where it comes back from.
func (p *Party) Ask(at netip.Addr, _ *None) error {
	ctx, cancel := p.patient()
	defer cancel()
	to := netip.AddrPortFrom(at, pingPort)
	if err := p.sockets[pingPort].send(ctx, to, []byte(at.String()), true); err != nil {
		return err
	}
	answer, err := p.sockets[pingPort].receive(ctx)
	if err == nil && (!sameAddr(answer.from, to) || string(answer.data) != at.String()) {
		return fmt.Errorf("the answer to %v is %q, from %v", to, answer.data, answer.from)
	}
	return err
}

// Answer has a gords node send one such datagram back.
func (p *Party) Answer(None, *None) error {
	ctx, cancel := p.patient()
	defer cancel()
	s, m := p.sockets[pingPort].(*gordsSocket), rds.Message{Data: make([]byte, 100)}
	if err := s.RecvMsg(ctx, &m); err != nil {
		return err
	}
	return s.SendMsg(ctx, &rds.Message{Addr: m.Addr, Data: m.Data[:m.N]})
}

// Greet has a gords node send an empty datagram, and returns its fate.
func (p *Party) Greet(peer netip.Addr, _ *None) error {
	if err := p.sockets[mainPort].send(p.life, netip.AddrPortFrom(peer, mainPort), nil, true); err != nil {
		return err
	}
	return p.Flush(None{}, nil)
}

// askedAtALaterAddress gives a wildcard a second address, above its peer's.
func askedAtALaterAddress(t *testing.T, us, peer *party) {
	later := us.addr.Next().Next()
	us.guest.shell(t, addressCommand("replace", later))
	t.Cleanup(func() { us.guest.shell(t, addressCommand("delete", later)) })
	for _, at := range []netip.Addr{later, us.addr, later} {
		answered := make(chan error, 1)
		go func() { answered <- try(us.remote, "Party.Answer", None{}, &None{}) }()
		order(t, peer, "Ask", at)
		check(t, <-answered)
	}
	// Linux 7 opens further paths on each connection.
	first := slices.DeleteFunc(us.state(t).Connections, func(c rds.ConnectionState) bool { return c.Path != 0 })
	if len(first) != 2 || first[0].LocalIP == first[1].LocalIP {
		t.Errorf("connections: %+v", first)
	}
}

func TestWildcardAndKernelOverTCP(t *testing.T) {
	p := kernelOverTCP(t)
	p.nearStack.Wildcard = true
	for _, p.layout = range []layout{ipv4Lower, ipv6Higher} {
		p.run(t, "DatagramsAndALaterAddress", func(t *testing.T, us, kernel *party) {
			bothWays(ping)(t, us, kernel)
			datagramsBothWays(t, us, kernel)
			askedAtALaterAddress(t, us, kernel)
		})
	}
}

func TestOtherLinkPortAndKernelOverTCP(t *testing.T) {
	p := kernelOverTCP(t)
	p.nearStack.LinkPort = 20001
	for _, p.layout = range []layout{ipv4Lower, ipv4Higher} {
		p.run(t, "IsToldWhy", func(t *testing.T, us, kernel *party) {
			if err := try(us.remote, "Party.Greet", kernel.addr, &None{}); err == nil || !strings.Contains(err.Error(), "link port") {
				t.Errorf("got %v", err)
			}
		})
	}
}

func wildcardOnRoCE(t *testing.T, p pairing) {
	p.nearStack.Wildcard = true
	for _, p.layout = range []layout{ipv4Lower, ipv6Higher} {
		p.run(t, "TransfersAndALaterAddress", func(t *testing.T, us, peer *party) {
			bothWays(ping)(t, peer, us)
			us.awaitLink(t, rds.TransportRDMA)
			bothWays(readsAndWrites)(t, us, peer)
			askedAtALaterAddress(t, us, peer)
		})
	}
}

func TestWildcardOverRoCE(t *testing.T) { wildcardOnRoCE(t, onRoCE(t, rds.TransportRDMA)) }

func TestKernelAndWildcardOverRoCE(t *testing.T) {
	p := onRoCE(t, rds.TransportRDMA)
	p.far.load(t, "rds_rdma")
	p.farStack.Kernel = true
	wildcardOnRoCE(t, p)
}
