//go:build linux && !gords_portable

package scenario

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/gords/gords/rds"
)

const (
	// A crowd is crowdSize sockets of one party. Linux picks a socket's path by a
	// hash of its port, and these ports cover all of them.
	crowdPort, crowdSize = 6000, 16
	kernelPaths          = 8
	// turn is how many datagrams each socket of a crowd sends at a time.
	turn = 40
)

// SendCrowd returns when each socket of the crowd has sent the stream.
func (p *Party) SendCrowd(s Stream, _ *None) error {
	ctx, cancel := p.patient()
	defer cancel()
	buffer := newBuffer()
	for number := s.First; number < s.First+s.Count; number++ {
		data := p.content.datagram(buffer, s.Sizes, number)
		for port := range uint16(crowdSize) {
			if err := p.sockets[crowdPort+port].send(ctx, s.To, data, true); err != nil {
				return fmt.Errorf("datagram %d of port %d: %w", number, crowdPort+port, err)
			}
		}
	}
	return nil
}

// crowd is the flows from all sockets of a crowd to one port.
type crowd struct {
	*flow
	next int
}

func newCrowd(t *testing.T, from, to *party) *crowd {
	t.Helper()
	c := &crowd{flow: newFlow(from, to, mainPort, Small)}
	c.stream.From = netip.AddrPortFrom(from.addr, 0)
	c.collect(t)
	// A kernel's socket sends on the first path until the count is known, and may
	// then overtake itself.
	ping(t, from, to)
	return c
}

func (c *crowd) sendTurn(t *testing.T) {
	t.Helper()
	s := c.stream
	s.First, s.Count = c.next, turn
	order(t, c.from, "SendCrowd", s)
	c.next += turn
}

// each waits for the last datagram of each socket, and passes on all that arrived from it.
func (c *crowd) each(t *testing.T, require func(arrived []int)) {
	t.Helper()
	var lists map[uint16][]int
	waitFor(t, fmt.Sprintf("datagram %d of each socket of %v", c.next-1, c), func() bool {
		lists = c.to.progress(t).Arrived
		done := 0
		for _, arrived := range lists {
			if slices.Contains(arrived, c.next-1) {
				done++
			}
		}
		return done == crowdSize
	})
	for _, arrived := range lists {
		require(arrived)
	}
}

func (c *crowd) requireAll(t *testing.T) {
	t.Helper()
	c.each(t, func(arrived []int) { c.requireExact(t, arrived, 0, c.next) })
}

// requireEveryStream sends a turn, and holds that each of eight streams carried
// that of at least one socket.
func (c *crowd) requireEveryStream(t *testing.T) {
	t.Helper()
	before := c.to.awaitPaths(t)
	c.sendTurn(t)
	c.each(t, func([]int) {})
	var frames []uint64
	for i, path := range c.to.awaitPaths(t) {
		frames = append(frames, path.NextRecv-before[i].NextRecv)
		if frames[i] < turn || !path.ConnectedAt.Equal(before[i].ConnectedAt) {
			t.Errorf("path %d carried %d frames: %+v", path.Path, frames[i], path)
		}
	}
	t.Logf("%v: the streams carried %v frames", c, frames)
}

func (p *party) awaitPaths(t *testing.T) (paths []rds.ConnectionState) {
	t.Helper()
	waitFor(t, p.name+" to have all paths up", func() bool {
		paths = slices.DeleteFunc(p.state(t).Connections, func(c rds.ConnectionState) bool { return c.State != "up" })
		return len(paths) == kernelPaths
	})
	return paths
}

func TestMultipath(t *testing.T) {
	p := kernelOverTCP(t)
	p.farStack.Crowd = true
	for _, p.layout = range []layout{ipv4Lower, ipv4Higher} {
		p.nearStack = Stack{Paths: 2}
		p.run(t, "EightPaths", eightPaths)
		t.Run(p.layout.name+"/HostMovesToGords", func(t *testing.T) { hostMovesToGords(t, p) })
	}
}

func eightPaths(t *testing.T, us, kernel *party) {
	theirs, ours := newCrowd(t, kernel, us), newFlow(us, kernel, mainPort, Small)
	ours.collect(t)
	ours.send(t, 0, 0)
	theirs.sendTurn(t) // while the further paths come up
	theirs.requireAll(t)
	theirs.requireEveryStream(t)
	theirs.requireAll(t)
	arrived, end := ours.finish(t)
	ours.requireExact(t, arrived, 0, end)

	// The two ends may pair the new streams in another way. The kernel forgets what
	// TCP has acknowledged, so an abort may lose some of its datagrams. And it may
	// take ours again, if they come on another of its paths.
	ours.send(t, end, 0)
	for _, aborting := range []*party{us, kernel} {
		theirs.sendTurn(t)
		aborting.guest.shell(t, abortLinks(us, kernel))
		theirs.sendTurn(t)
		theirs.each(t, func([]int) {})
	}
	theirs.sendTurn(t)
	theirs.sendTurn(t)
	theirs.each(t, func(arrived []int) { theirs.requireOrdered(t, arrived, theirs.next) })
	arrived, end = ours.finish(t)
	var fresh []int
	for _, number := range arrived {
		if number >= len(fresh) {
			fresh = append(fresh, number)
		}
	}
	ours.requireExact(t, fresh, 0, end)
	t.Logf("%v: all %d arrived, and %d of them again", ours, end, len(arrived)-end)
}

// hostMovesToGords has the peer keep the eight paths that it agreed with the
// host's kernel, with datagrams waiting on each. Gords runs with its defaults.
func hostMovesToGords(t *testing.T, p pairing) {
	p.near.shell(t, "modprobe rds_tcp")
	t.Cleanup(func() { p.near.shell(t, "[ ! -d /sys/module/rds ] || rmmod rds_tcp rds") })
	p.nearStack = Stack{Kernel: true}
	host, peer := p.start(t)
	theirs := newCrowd(t, peer, host)
	theirs.sendTurn(t)
	theirs.requireAll(t)

	host.kill(t)
	host.guest.shell(t, "rmmod rds_tcp rds")
	// The peer must not find the node before that has bound its ports.
	peer.guest.shell(t, "ip route add unreachable "+host.addr.String())
	theirs.sendTurn(t)
	host = host.start(t, Stack{})
	theirs.to = host
	theirs.collect(t)
	peer.guest.shell(t, "ip route delete unreachable "+host.addr.String())

	ours := newFlow(host, peer, mainPort, Small)
	ours.collect(t)
	ours.send(t, 0, 0)
	theirs.sendTurn(t)
	theirs.each(t, func([]int) {})
	theirs.requireEveryStream(t)
	// The peer may repeat the end of what the host's kernel had received.
	theirs.each(t, func(arrived []int) { theirs.requireExact(t, arrived, min(arrived[0], turn), theirs.next) })
	ours.finishExact(t)
}

// A kernel that names its paths by source port remembers eight, and dials each again
// after a random pause. So an idle node that restarts meets them in any order, and
// hears what kind of kernel it is only when the first path comes.
func TestRestartsBesideEightPaths(t *testing.T) {
	const restarts = 8
	p := kernelOverTCP(t)
	p.layout, p.farStack.Crowd = ipv4Higher, true
	us, kernel := p.start(t)
	theirs, ours := newCrowd(t, kernel, us), newFlow(us, kernel, mainPort, Small)
	ours.collect(t)
	us.awaitPaths(t)
	for life := range restarts {
		us.kill(t)
		// The kernel must not find the node before that has bound its ports.
		kernel.guest.shell(t, "ip route add unreachable "+us.addr.String())
		us = us.start(t, us.stack)
		theirs.to, ours.from = us, us
		theirs.collect(t)
		first := theirs.next
		theirs.sendTurn(t)
		ours.send(t, first, 3*turn)
		kernel.guest.shell(t, "ip route delete unreachable "+us.addr.String())

		theirs.sendTurn(t)
		us.awaitPaths(t)
		theirs.sendTurn(t)
		// The kernel may repeat the end of what the last life had received.
		theirs.each(t, func(arrived []int) { theirs.requireExact(t, arrived, min(arrived[0], first), theirs.next) })
		ours.await(t, theirs.next-1)
		order(t, us, "Flush", None{})
		ours.requireCount(t, theirs.next)
		if resets := us.state(t).Counters["conn_reset"]; resets != 0 {
			t.Errorf("life %d dropped %d links", life, resets)
		}
	}
}
