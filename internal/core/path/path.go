// Package path is one sequence space to a peer: the send queue, the receiver's
// filter, and the link that carries them at the moment.
//
// A datagram goes out through [Flow.Send] (send.go), the queue, and [Path.Write]
// (write.go). It comes in through [Path.Read] (read.go) and receive.go to its inbox.
// What differs between peers is left to the link's [protocol.Session].
//
// Path.mu guards a path, its link and its flows. The exported methods of Path and Flow
// take it, and all others are called with it unless they say otherwise. It is not held
// while a link is read or written, which happens under the lock of its input or output.
// It is held during short calls that move no data: to change what a link is polled
// for, to query, limit or shut down a link, and to map the pages for splicing.
package path

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
)

// Key tells the paths of a peer apart, except a kernel's two transports.
type Key struct{ TOS, Index uint8 }

// Peer is the owner of a path.
type Peer interface {
	// Changed says that the path's Status has. It is called under locks.
	Changed()
	Presence() *presence.Presence
	Abandoned() *Abandoned
}

// Path is safe for concurrent use.
type Path struct {
	Key
	env         *Env
	peer        Peer // nil for a loopback
	task        Task
	source      inbox.Source
	incarnation uint64
	// readMu lets one goroutine at a time into Read. It comes before mu.
	readMu sync.Mutex

	mu     sync.Mutex
	link   *link
	loop   *loopback
	remote remote

	queue   sendq.Queue
	burst   burst
	waiting waiting
	timerAt time.Duration // when the task is next due for a timer
	// hasAbandoned means that the path counts in its peer's Abandoned, and abandonedTicks is
	// for how long it has done so without a link.
	hasAbandoned   bool
	abandonedTicks int

	rx            sequence.Receiver
	invalidations invalidations

	history  history
	admitted admitted
}

// remote is the other end of the link, or of the last one.
type remote struct {
	protocol  protocol.Protocol // nil if none has been met
	terms     protocol.Terms
	transport int
}

// history is what the peer and operators are told of the past.
type history struct {
	protocol.History
	connectedAt, droppedAt time.Time
	dropReason             error
	far                    FarEnd
	wasUseful              bool
	drops                  uint32
}

// admitted counts what senders have queued.
type admitted struct {
	frames, payload int    // that have yet to be added to the node's counters
	total, atTick   uint64 // bytes
}

// New returns a path with no link.
func New(env *Env, peer Peer, addr address.Peer, key Key, incarnation uint64) *Path {
	p := &Path{Key: key, env: env, peer: peer, incarnation: incarnation}
	p.source = inbox.Source{Addr: addr, TOS: key.TOS, Presence: peer.Presence()}
	p.task = env.NewTask(p)
	p.source.Task, _ = p.task.(*shard.Task)
	// A kernel never learns that we restarted. Starting from the clock keeps it from
	// taking our datagrams for repeats of the last process's. Its further paths carry
	// none, and stay below, in case it pairs one of them with the first.
	var lastSeq uint64
	if key.Index == 0 {
		lastSeq = uint64(time.Now().UnixMicro())
	}
	p.queue.Init(lastSeq, env.Counters)
	return p
}

// originShift is where an incarnation has a digest of the address that its node
// believes it has, which tells nodes behind one NAT address apart.
const originShift = 40

// NewIncarnation returns one for the paths to a peer. It stands for their state: a
// peer that sees a new one knows that we have lost all that it told us. Its first
// byte is zero, so that a link never starts like a TLS handshake.
func NewIncarnation(own netip.Addr, random *rand.Rand) uint64 {
	var digest uint16
	for b := own.AsSlice(); len(b) > 0; b = b[2:] {
		digest ^= binary.BigEndian.Uint16(b)
	}
	return uint64(digest)<<originShift | (1 + random.Uint64N(1<<originShift-1))
}

// Hello returns our greeting for a link that we dial, and the version of its map.
func (p *Path) Hello() ([]byte, uint64) { return p.appendMap(nil, true) }

// appendMap adds this node's congestion map to b. The first on a link is also our
// greeting. It needs no lock.
func (p *Path) appendMap(b []byte, first bool) ([]byte, uint64) {
	h := wire.Header{Len: cong.Size, Flags: wire.FlagMap}
	if offer := p.env.Offer; first && offer.Version != 0 {
		offer.TOS = p.TOS
		h.Seq, h.SrcPort, h.Ext = p.incarnation, uint16(p.Index), offer.Encode()
	}
	p.count(stats.CongUpdateQueued)
	return p.env.Inboxes.AppendMap(h.Append(b))
}

// lock takes mu, and queues the run that a sender has left open.
func (p *Path) lock() {
	p.mu.Lock()
	if p.burst.open != nil {
		p.closeRun(p.burst.open)
	}
}

func (p *Path) count(which stats.Counter) { p.env.Counters.Inc(which) }

func (p *Path) log(message string, fields ...zap.Field) {
	if p.Index != 0 {
		fields = append(fields, zap.Uint8("path", p.Index))
	}
	p.env.Log.Info(message, append(fields, zap.Stringer("peer", p.source.Addr), zap.Uint8("tos", p.TOS))...)
}

// isNew reports whether a link comes from another process than the last one did.
func (p *Path) isNew(terms protocol.Terms) bool {
	return p.remote.terms.Stack != terms.Stack || p.remote.terms.Incarnation != terms.Incarnation
}

// meet records who is at the other end of the link, and lets datagrams go there.
func (p *Path) meet(g *Greeting) {
	terms := g.Protocol.Terms()
	if p.remote.protocol != nil && p.isNew(terms) {
		p.count(stats.ConnPeerRestarted)
		p.log("peer restarted")
		p.history.Restarts++
		p.restart()
	}
	p.remote = remote{g.Protocol, terms, g.Transport}
	p.waiting.absence = Absence{}
	p.history.Meetings++
	p.queue.Link(terms.Sending, p.env.Regions.Table.Domain())
	p.setStuck(false)
	p.peer.Changed()
}

// restart forgets what was shared with the peer's last process.
func (p *Path) restart() {
	p.rx = sequence.Receiver{}
	p.remote = remote{transport: p.remote.transport}
	p.queue.Restart()
	p.follow()
}

// Restart is for a path with no link, whose peer another path has found to be a
// new process. With stranger it is another node, which must get nothing that was
// queued for the last.
func (p *Path) Restart(stranger bool) {
	p.lock()
	defer p.mu.Unlock()
	for _, f := range p.queue.Flows() {
		p.withdraw(f, endpoint.PeerRestarted, func(*sendq.Entry) bool { return stranger })
	}
	if p.link == nil {
		p.restart()
		p.takeMap(make([]byte, cong.Size))
	}
}

func (p *Path) takeMap(bitmap []byte) {
	_ = p.queue.Congestion.Replace(bitmap) // its length is what made it a map
	p.mapChanged()
}

func (p *Path) mapChanged() {
	p.waiting.stalled.Wake(&p.queue.Congestion, p.resume)
	for i, flows := 0, p.queue.Flows(); i < len(flows) && p.queue.Congestion.Len() > 0; i++ {
		if f := flowOf(flows[i]); p.queue.Congestion.Congested(f.To.Port) {
			f.revokeAllowance()
		}
	}
	p.follow()
}

// follow does what a change in the queue calls for.
func (p *Path) follow() {
	p.reportAbandoned()
	if resumes := p.queue.Resumes(); resumes != p.waiting.resumes {
		p.waiting.resumes = resumes
		p.waiting.stalled.Wake(&p.queue.Congestion, p.resume)
	}
	if l := p.link; l != nil && p.queue.Due() && l.unproven == nil && l.session.Ready() {
		p.schedule()
	}
}

// schedule has Write called soon or, without a link, the peer look for one.
func (p *Path) schedule() {
	switch {
	case p.link == nil && p.loop == nil:
		if !p.waiting.reported {
			p.waiting.reported = true
			p.peer.Changed()
		}
	case !p.burst.scheduled:
		p.burst.scheduled = true
		p.task.Schedule()
	}
}

// scheduleAt has Write called at the given time, unless that is 0.
func (p *Path) scheduleAt(at, now time.Duration) {
	if at != 0 && (p.timerAt <= now || at < p.timerAt) {
		p.timerAt = at
		p.task.ScheduleAfter(at - now)
	}
}

// Tick is called for each period of the slow clock.
func (p *Path) Tick() {
	p.lock()
	defer p.mu.Unlock()
	p.publish()
	if p.admitted.total == p.admitted.atTick {
		p.queue.Shrink()
	}
	p.admitted.atTick = p.admitted.total
	if p.queue.Congestion.Len() == 0 {
		p.queue.Congestion = cong.Map{} // or each peer that was ever congested would cost a bitmap
	}
	p.expireAbandoned()
	if l := p.link; l != nil && l.state != Closing {
		l.tick()
	}
}

func (p *Path) publish() {
	p.env.Counters.Add(stats.SendQueued, p.admitted.frames)
	p.env.Counters.Add(stats.CopyFromUser, p.admitted.payload)
	p.admitted.frames, p.admitted.payload = 0, 0
}
