package sim

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/dialect"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/core/protocol/gords"
	"github.com/gords/gords/internal/core/protocol/linux"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// dialPatience is how long a dial and a handshake may each take.
const dialPatience = 2 * time.Second

// loopPeer gets links for one path. The lower address dials, on either transport,
// and the higher knocks.
type loopPeer struct {
	*path.Path
	node      *loopNode
	presence  presence.Presence
	multipath linux.Multipath
	review    *turn
	status    path.Status
	absence   path.Absence
	// successor is a link that waits for the present one to close.
	successor *path.Greeting

	// summoned says that the peer has knocked or a link has broken, and dialling that an
	// attempt or the pause after one is in progress.
	summoned, dialling bool
	dial               *dial
	pause              time.Duration
	deviceFailed       bool
}

func (n *loopNode) peer(addr netip.Addr) *loopPeer {
	if i := slices.IndexFunc(n.peers, func(p *loopPeer) bool { return p.presence.Addr == addr }); i >= 0 {
		return n.peers[i]
	}
	p := &loopPeer{node: n}
	p.review, p.presence.Addr, p.presence.Watched = n.loop.newTurn(p.follow), addr, p.Changed
	p.Path = path.New(&n.env, p, addr, path.Key{}, path.NewIncarnation(n.env.Addr, n.random))
	n.peers = append(n.peers, p)
	return p
}

func (p *loopPeer) Changed() { p.review.wake() }

func (p *loopPeer) Presence() *presence.Presence { return &p.presence }

func (p *loopPeer) knocks() bool { return p.presence.Addr.Less(p.node.env.Addr) }

// follow does what the path's status calls for.
func (p *loopPeer) follow() {
	before, s := p.status, p.Status()
	if p.status = s; s.Restarts != before.Restarts {
		p.presence.Tell(endpoint.Restarted)
	}
	if s.Meetings != before.Meetings {
		p.setAbsence(path.Absence{})
		p.presence.Tell(endpoint.Up)
	}
	if s.State != path.Down || p.node.closing {
		return
	}
	if g := p.successor; g != nil {
		p.successor, p.summoned = nil, false
		p.node.links++
		p.Adopt(g)
		p.Start()
		p.Changed()
		return
	}
	if s.Drops != before.Drops {
		if p.summoned = true; errors.Is(s.DropReason, path.ErrPeerStopped) {
			p.setAbsence(path.Absence{Down: true, Gone: true, GiveUpAt: p.node.env.Now() + time.Second})
		}
	}
	if !p.dialling && (s.Wanted || p.summoned || p.presence.IsWatched()) {
		p.attempt()
	}
}

func (p *loopPeer) setAbsence(a path.Absence) {
	if a.Down == p.absence.Down {
		return
	}
	if p.absence = a; a.Down {
		p.presence.Tell(endpoint.Down)
	}
	p.SetAbsence(a)
}

func (p *loopPeer) attempt() {
	n := p.node
	d, patience := &dial{from: n.tcp, to: p.presence.Addr}, dialPatience
	if n.device != nil && !p.knocks() && !p.deviceFailed && n.random.IntN(4) > 0 {
		d.from, patience = n.device, time.Millisecond
	}
	end := func(err error) { p.endAttempt(d.from.verbs, err) }
	d.done = func(link transport.Link, err error) {
		switch {
		case err != nil:
			end(err)
		case p.knocks():
			end(link.Close())
		default:
			hello, version := p.Hello()
			n.shakeHands(&path.Greeting{Link: link, Dialed: true, MapVersion: version}, hello, end)
		}
	}
	p.dialling, p.dial = true, d
	n.network.request(d)
	n.loop.after(patience, func() {
		if n.network.claim(d) {
			end(os.ErrDeadlineExceeded)
		}
	})
}

func (p *loopPeer) endAttempt(verbs bool, err error) {
	if p.deviceFailed = verbs && err != nil; !p.deviceFailed {
		p.summoned = p.summoned && err == nil && !p.knocks()
	}
	gone := errors.Is(err, syscall.ECONNREFUSED)
	if (gone || errors.Is(err, os.ErrDeadlineExceeded)) && !verbs && p.Status().State == path.Down && p.successor == nil {
		p.setAbsence(path.Absence{Down: true, Gone: gone})
	}
	if p.pause = min(4*p.pause+time.Millisecond, time.Second); err == nil && !p.knocks() {
		p.pause = 0
	}
	p.node.loop.after(p.pause, func() {
		p.dialling = false
		p.Changed()
	})
}

func (p *loopPeer) succeed(g *path.Greeting) {
	if p.successor != nil {
		_ = p.successor.Link.Close() // it cannot fail
	}
	p.successor = g
}

func (p *loopPeer) stop() {
	p.node.network.claim(p.dial)
	p.succeed(nil)
	p.Stop()
}

// Accept implements [transport.Handler].
func (n *loopNode) Accept(link transport.Link) {
	p := n.peer(link.Peer())
	if p.knocks() && !n.closing {
		n.shakeHands(&path.Greeting{Link: link}, nil, func(error) {})
		return
	}
	_ = link.Close() // it cannot fail
	p.summoned = true
	p.Doubt()
	p.Changed()
}

// handshake writes our greeting, if we dialled, and reads the peer's.
type handshake struct {
	*path.Greeting
	node  *loopNode
	hello []byte
	got   int
	end   func(error) // nil once it has ended
}

func (n *loopNode) shakeHands(g *path.Greeting, hello []byte, end func(error)) {
	h := &handshake{Greeting: g, node: n, hello: hello, end: end}
	h.Frame = make([]byte, wire.HeaderLen+cong.Size)
	n.handshakes = append(n.handshakes, h)
	turn := n.loop.newTurn(h.advance)
	endOf(g.Link).watcher = turn.wake
	turn.wake()
	n.loop.after(dialPatience, func() { h.fail(os.ErrDeadlineExceeded) })
}

func (h *handshake) advance() {
	var n int
	var err error
	for h.end != nil && err == nil && len(h.hello) > 0 && endOf(h.Link).writable() {
		n, err = h.Link.Write([][]byte{h.hello})
		if h.hello = h.hello[n:]; errors.Is(err, transport.ErrFull) {
			err = nil
		}
	}
	for n = 1; h.end != nil && err == nil && n > 0 && h.got < len(h.Frame); h.got += n {
		n, err = h.Link.Read([][]byte{h.Frame[h.got:]})
	}
	if err != nil {
		h.fail(err)
	} else if h.end != nil && h.got == len(h.Frame) {
		h.admit()
	}
}

func (h *handshake) admit() {
	n := h.node
	_, verbs := h.Link.(transport.Verbs)
	if verbs && n.device == nil {
		h.fail(net.ErrClosed)
		return
	}
	h.Header.Parse(h.Frame)
	offer, _ := ext.ParseOffer(&h.Header.Ext)
	agreed, err := ext.Negotiate(n.env.Offer, offer)
	if err != nil {
		panic(err)
	}
	h.Dialect, h.Closed = dialect.Choose(agreed, verbs), func() { n.links-- }
	if h.TransportName = "tcp"; verbs {
		h.TransportName = "rdma"
	}
	p := n.peer(h.Link.Peer())
	h.Protocol = linux.Protocol{Agreement: agreed, QueuePair: verbs, Multipath: &p.multipath}
	if h.Dialect.Controls {
		h.Protocol = gords.Protocol{Agreement: agreed, QueuePair: verbs, Incarnation: h.Header.Seq}
	}
	p.succeed(h.Greeting)
	p.Replace()
	p.Changed()
	h.finish(nil)
}

func (h *handshake) fail(err error) {
	if h.end != nil {
		_ = h.Link.Close() // it cannot fail
		h.finish(err)
	}
}

func (h *handshake) finish(err error) {
	end := h.end
	h.end, h.node.handshakes = nil, slices.DeleteFunc(h.node.handshakes, func(other *handshake) bool { return other == h })
	end(err)
}
