//go:build linux && !gords_portable

package stack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
)

// The default buffers of a socket, which are only ever raised.
const (
	defaultReadBuffer  = 4 << 20
	defaultWriteBuffer = 12 << 20
)

// stateTimeout bounds the wait for another process's node to describe itself.
const stateTimeout = 10 * time.Second

var stateQuery = rds.StateQuery{Regions: true}

// gordsStack is a node of our own, or one that another process runs.
type gordsStack struct {
	listen func(port uint16) (*rds.Socket, error)
	state  func() (rds.NodeState, error)
	close  func() error
}

func findNode(local address.Node, config rds.Config) (control.Node, error) {
	return control.Find(netip.AddrPortFrom(local.IP, cmp.Or(local.ID.LinkPort(), config.Port, rds.DefaultPort)))
}

func openGords(local address.Node, config rds.Config) (Stack, error) {
	if running, err := findNode(local, config); err == nil {
		return attach(running, local, config)
	}
	node, err := rds.NewNode(local.String(), &config)
	if err != nil {
		return nil, err
	}
	state := func() (rds.NodeState, error) { return node.State(stateQuery), nil }
	return gordsStack{node.Listen, state, node.Close}, nil
}

func attach(node control.Node, local address.Node, config rds.Config) (Stack, error) {
	if err := checkSettings(node, local.IP, config); err != nil {
		return nil, err
	}
	config.AttachEmbedded = true
	config.Transport = rds.TransportAuto // a node that has no device has just passed for TCP
	return gordsStack{
		listen: func(port uint16) (*rds.Socket, error) { return config.Listen(local.Socket(port).String()) },
		state:  func() (rds.NodeState, error) { return stateOf(node, stateQuery) },
		close:  func() error { return nil },
	}, nil
}

func stateOf(node control.Node, query rds.StateQuery) (rds.NodeState, error) {
	ctx, cancel := context.WithTimeout(context.Background(), stateTimeout)
	defer cancel()
	return control.State[rds.NodeState](ctx, node, query)
}

// checkSettings refuses flags that a running node would not honour, since the
// results would then be put down to the wrong settings.
func checkSettings(node control.Node, ip netip.Addr, config rds.Config) error {
	wanted := cmp.Or(config.Transport, rds.TransportAuto)
	if wanted == rds.TransportAuto && !config.LazyInvalidation && config.Paths == 0 {
		return nil
	}
	state, err := stateOf(node, rds.StateQuery{})
	onlyTCP := state.Transport == rds.TransportAuto && state.RDMAError != ""
	switch {
	case err != nil:
		return err
	case wanted != rds.TransportAuto && wanted != state.Transport && (wanted != rds.TransportTCP || !onlyTCP):
		return fmt.Errorf("%v has a node already (pid %d), whose transport is %s; leave out --transport",
			ip, node.PID, control.Printable(string(state.Transport)))
	case config.Paths != 0 && config.Paths != max(state.Paths, 1):
		return fmt.Errorf("%v has a node already (pid %d), with --paths %d; leave out --paths", ip, node.PID, max(state.Paths, 1))
	case config.LazyInvalidation && !state.LazyInvalidation:
		return fmt.Errorf("%v has a node already (pid %d), which invalidates keys at once; leave out --lazy-invalidation", ip, node.PID)
	}
	return nil
}

func (g gordsStack) Close() error { return g.close() }

func (g gordsStack) Listen(port uint16, settings Settings) (Socket, error) {
	s, err := g.listen(port)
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
	node, err := g.state()
	if err != nil {
		return State{}, err
	}
	state := State{Counters: node.Counters, Regions: map[uint16]int{}}
	for _, c := range node.Connections {
		state.Links = append(state.Links, Link{c.Peer, c.TOS, control.Printable(c.Transport), control.Printable(c.ConnectError)})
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
