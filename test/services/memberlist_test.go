package services

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/stream"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
)

// gossip is a [memberlist.Transport]. That has one address for packets and streams,
// so streams take the next port.
type gossip struct {
	socket   *rds.Socket
	listener net.Listener
	packets  chan *memberlist.Packet
	streams  chan net.Conn
	running  sync.WaitGroup
}

func nextPort(a rds.Addr) string { return rds.Addr{IP: a.IP, Port: a.Port + 1}.String() }

func newGossip(t *testing.T, node *rds.Node) *gossip {
	g := &gossip{socket: sessiontest.Socket(t, node, 4000), packets: make(chan *memberlist.Packet), streams: make(chan net.Conn)}
	var err error
	g.listener, err = stream.Listen(nextPort(g.socket.Addr()))
	must(t, err)
	g.running.Go(func() {
		for {
			buf := make([]byte, 1<<16)
			n, from, err := g.socket.ReadFrom(buf)
			if err != nil {
				return
			}
			g.packets <- &memberlist.Packet{Buf: buf[:n], From: from, Timestamp: time.Now()}
		}
	})
	g.running.Go(func() {
		for {
			c, err := g.listener.Accept()
			if err != nil {
				return
			}
			g.streams <- c
		}
	})
	return g
}

func (g *gossip) PacketCh() <-chan *memberlist.Packet { return g.packets }
func (g *gossip) StreamCh() <-chan net.Conn           { return g.streams }

func (g *gossip) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return g.socket.Addr().IP.AsSlice(), int(g.socket.Addr().Port), nil
}

func (g *gossip) WriteTo(b []byte, address string) (time.Time, error) {
	to, err := rds.ResolveAddr(address)
	if err == nil {
		err = g.socket.SendMsg(context.Background(), &rds.Message{Addr: to, Data: b, Flags: rds.DontWait})
	}
	return time.Now(), err
}

func (g *gossip) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	to, err := rds.ResolveAddr(address)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return stream.Dial(ctx, g.listener.Addr().String(), nextPort(to))
}

func (g *gossip) Shutdown() error {
	defer g.running.Wait()
	g.socket.Close() // gossip that was not delivered is no error
	return g.listener.Close()
}

func TestMemberlist(t *testing.T) {
	var members []*memberlist.Memberlist
	allSee := func(want int) {
		testnet.WaitFor(t, "the members to agree", func() bool {
			for _, m := range members {
				if m.NumMembers() != want {
					return false
				}
			}
			return true
		})
	}
	for range 4 {
		node, config := sessiontest.Node(t), memberlist.DefaultLocalConfig()
		config.Name, config.Transport, config.LogOutput = node.IP().String(), newGossip(t, node), io.Discard
		config.TCPTimeout, config.ProbeInterval, config.PushPullInterval = testnet.Patience, 200*time.Millisecond, time.Second
		m, err := memberlist.Create(config)
		must(t, err)
		defer m.Shutdown() //nolint:errcheck // it only logs
		if members = append(members, m); len(members) > 1 {
			_, err = m.Join([]string{members[0].LocalNode().Address()})
			must(t, err)
		}
	}
	allSee(4)
	must(t, members[3].Shutdown())
	members = members[:3]
	allSee(3)
}
