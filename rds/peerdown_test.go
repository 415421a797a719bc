package rds_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestPeerDownTellsARefusalFromSilence(t *testing.T) {
	addrs := testnet.Addrs(t, 3)
	absent, mute := addrs[1], addrs[2]
	listener, err := net.Listen("tcp", netip.AddrPortFrom(mute, rds.DefaultPort).String())
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	s, err := (&rds.Config{Transport: rds.TransportTCP, PeerTimeout: 300 * time.Millisecond}).Listen(rds.Addr{IP: addrs[0]}.String())
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	if err := errors.Join(s.SetLinger(0), s.SetPeerMonitor(true), s.SetDeadline(time.Now().Add(testnet.Patience))); err != nil {
		t.Fatal(err)
	}
	for peer, want := range map[netip.Addr]error{absent: syscall.ECONNREFUSED, mute: nil} {
		if _, err := s.WriteTo(nil, rds.Addr{IP: peer, Port: 9}); err != nil {
			t.Fatal(err)
		}
		n, err := s.RecvNotification(t.Context(), 0)
		if err != nil || n.Kind != rds.PeerDown || n.Addr.IP != peer || !errors.Is(n.Err, want) {
			t.Errorf("got %+v and %v, want %v to be down with the cause %v", n, err, peer, want)
		}
	}
}
