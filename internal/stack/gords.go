package stack

import (
	"cmp"
	"context"
	"errors"
	"net/netip"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
)

// The default buffers of a socket, which are only ever raised.
const (
	defaultReadBuffer  = 4 << 20
	defaultWriteBuffer = 8 << 20
)

type gordsStack struct{ *rds.Node }

func findNode(ip netip.Addr, config rds.Config) (control.Node, error) {
	return control.Find(netip.AddrPortFrom(ip, cmp.Or(config.Port, rds.DefaultPort)))
}

func openGords(ip netip.Addr, config rds.Config) (Stack, error) {
	node, err := rds.NewNode(ip.String(), &config)
	if err != nil {
		return nil, err
	}
	return gordsStack{node}, nil
}

func (g gordsStack) Listen(port uint16, settings Settings) (Socket, error) {
	s, err := g.Node.Listen(port)
	if err != nil {
		return nil, err
	}
	err = errors.Join(s.SetLinger(0), s.SetTOS(settings.TOS), s.SetCongestionMonitor(settings.CongestionMonitor))
	if err == nil && settings.Buffer > defaultReadBuffer {
		err = s.SetReadBuffer(settings.Buffer)
	}
	// One destination gets at most half of the send buffer.
	if err == nil && 2*settings.Buffer > defaultWriteBuffer {
		err = s.SetWriteBuffer(2 * settings.Buffer)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return &gordsSocket{Socket: s}, nil
}

func (g gordsStack) State() (State, error) {
	node := g.Node.State(rds.StateQuery{Regions: true})
	state := State{Counters: node.Counters, Regions: map[uint16]int{}}
	for _, c := range node.Connections {
		state.Links = append(state.Links, Link{c.Peer, c.TOS, c.Transport, c.ConnectError})
	}
	for _, region := range node.Regions {
		if region.State != "dirty" {
			state.Regions[region.Port]++
		}
	}
	return state, nil
}

type gordsSocket struct {
	*rds.Socket
	// awaited is the notification that Await took, if its Kind is not zero.
	awaited rds.Notification
}

func (s *gordsSocket) Await(ctx context.Context, _ []rds.Message) (_ int, err error) {
	if s.awaited.Kind == 0 {
		s.awaited, err = s.RecvNotification(ctx, 0)
	}
	return 0, err
}

func (s *gordsSocket) Notification() (rds.Notification, bool) {
	if n := s.awaited; n.Kind != 0 {
		s.awaited = rds.Notification{}
		return n, true
	}
	// Any error but "none yet" shows in the next send or receive too.
	n, err := s.RecvNotification(context.Background(), rds.DontWait)
	return n, err == nil
}
