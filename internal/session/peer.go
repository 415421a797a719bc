package session

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/rds"
)

const (
	// maxBacklog limits the datagrams that wait for room in the socket. Only peers
	// that ask for answers and do not read them get near it.
	maxBacklog = 1 << 17
	// maxJoined is the longest payload that is copied behind its header. A datagram
	// in one piece takes the socket's fast path.
	maxJoined = 2 << 10
)

// peer is the state for one remote socket.
type peer struct {
	mux  *Mux
	addr rds.Addr
	// backlogged is set while the backlog, whose head may be on its way, is not empty.
	backlogged atomic.Bool

	// Guarded by Mux.mu.
	dialled, accepted *Session
	waiters           wait.Queue // for the state of its sessions, or for room
	backlog           []*rds.Message
	stopDrain         context.CancelFunc
	unsettled         int // datagrams whose notification is still to come
	orphaned          int // ticks without a session
	heardAt           int // the tick of its last datagram
	// owed counts the deliveries whose data is on its way. Silence does not drop a peer that has some.
	owed    int
	dropped bool
}

// peer finds or makes the state for addr. It is called with mu held.
func (m *Mux) peer(addr rds.Addr) *peer {
	p := m.peers[addr]
	if p == nil {
		p = &peer{mux: m, addr: addr}
		m.peers[addr] = p
		if len(m.peers) == 1 {
			wait.Kick(m.kick)
		}
	}
	return p
}

func (p *peer) newSession(number uint64) *Session {
	p.orphaned = 0
	return &Session{
		peer: p, envelope: envelope{p.mux.protocol.Name, version, number}, health: health{activeAt: p.mux.now},
		exchanges: map[uint64]Exchange{}, deliveries: map[*Delivery]struct{}{},
	}
}

func (p *peer) sessions(yield func(*Session) bool) {
	for _, s := range [...]*Session{p.dialled, p.accepted} {
		if s != nil && !yield(s) {
			return
		}
	}
}

// outgoing is the scratch space of one send.
type outgoing struct {
	message rds.Message
	head    []byte
	more    [1][]byte
}

var scratch = sync.Pool{New: func() any { return new(outgoing) }}

// post sends d or adds it to the backlog. If done is not nil, it learns d's fate.
func (p *peer) post(e envelope, d *Datagram, op *rds.RDMA, done func(error)) {
	out := scratch.Get().(*outgoing)
	message := &out.message
	message.Addr, message.Flags, message.RDMA = p.addr, rds.DontWait, op
	out.head = append(appendHeader(out.head[:0], e, d), d.Prefix...)
	if len(d.Payload) <= maxJoined {
		out.head = append(out.head, d.Payload...)
	} else {
		out.more[0], message.More = d.Payload, out.more[:]
	}
	message.Data = out.head
	if done != nil {
		message.Flags |= rds.Notify
		message.Token = p.expect(done)
	}
	sent := false
	if !p.backlogged.Load() {
		sent = p.mux.socket.SendMsg(context.Background(), message) == nil
	}
	if !sent { // whatever the error, the backlog tries again and deals with it
		p.postpone(&rds.Message{
			Addr: p.addr, Data: slices.Concat(out.head, out.more[0]),
			Flags: message.Flags &^ rds.DontWait, RDMA: op, Token: message.Token,
		})
	}
	out.message, out.more[0] = rds.Message{}, nil
	scratch.Put(out)
}

func (p *peer) postpone(message *rds.Message) {
	m := p.mux
	var ended endings
	m.mu.Lock()
	if p.dropped {
		m.settle(message.Token, errReset, &ended)
	} else {
		p.backlog = append(p.backlog, message)
		if !p.backlogged.Load() {
			p.backlogged.Store(true)
			var ctx context.Context
			ctx, p.stopDrain = context.WithCancel(context.Background())
			go p.drain(ctx)
		}
		m.backlog++
		if m.backlog > m.maxBacklog {
			m.Refused.Add(1)
			m.longestBacklog().drop(errNotRead, &ended)
		}
	}
	m.mu.Unlock()
	ended.report()
}

func (m *Mux) longestBacklog() (longest *peer) {
	for _, p := range m.peers {
		if longest == nil || len(p.backlog) > len(longest.backlog) {
			longest = p
		}
	}
	return longest
}

// drain sends the backlog. It is a goroutine of its own, so that a peer that takes
// nothing delays no other.
func (p *peer) drain(ctx context.Context) {
	m := p.mux
	for more := true; more; {
		var ended endings
		m.mu.Lock()
		more = len(p.backlog) > 0
		if more {
			message := p.backlog[0]
			p.backlog[0], p.backlog = nil, p.backlog[1:]
			m.backlog--
			m.mu.Unlock()
			err := m.send(ctx, message)
			m.mu.Lock()
			if err != nil {
				if message.RDMA == nil {
					p.drop(err, &ended)
				}
				m.settle(message.Token, err, &ended)
			}
		} else {
			p.backlog = nil
			p.backlogged.Store(false)
			p.stopDrain()
			p.waiters.WakeAll()
		}
		m.mu.Unlock()
		ended.report()
	}
}

// send waits until the socket takes message.
func (m *Mux) send(ctx context.Context, message *rds.Message) error {
	for {
		err := m.socket.SendMsg(ctx, message)
		if !errors.Is(err, syscall.ENOSPC) {
			return err
		}
		time.Sleep(time.Millisecond) // until upkeep has read some notifications
	}
}

// drop gives up on the peer and on all that was sent to it. It is called with
// Mux.mu held, which keeps a successor's datagrams from being withdrawn too.
func (p *peer) drop(err error, ended *endings) {
	m := p.mux
	if p.dropped {
		return
	}
	p.dropped = true
	for s := range p.sessions {
		s.end(err, ended)
	}
	for _, message := range p.backlog {
		m.settle(message.Token, err, ended)
	}
	m.backlog -= len(p.backlog)
	p.backlog = nil
	if p.stopDrain != nil {
		p.stopDrain()
	}
	_ = m.socket.CancelSentTo(p.addr) // fails only if nothing can have been sent
	delete(m.peers, p.addr)
}
