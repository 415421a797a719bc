package session

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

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
	mux        *Mux
	addr       rds.Addr
	backlogged atomic.Bool // drain is running

	dialled, accepted *Session
	waiters           map[*Waiter]bool // for the state of its sessions, or for room
	backlog           []*rds.Message
	stopSend          context.CancelFunc
	withdraw, dropped bool // drain is to cancel what the socket holds; no session has begun since
	unsettled         int  // datagrams whose notification is still to come
	orphaned          int  // ticks without a session
	heardAt           int  // the tick of its last datagram
	owed              int  // deliveries whose data is on its way, for which silence does not drop it
}

func nodeOf(addr rds.Addr) rds.Addr {
	addr.Port = 0
	return addr
}

// peer finds or makes the state for addr.
func (m *Mux) peer(addr rds.Addr) *peer {
	p, node := m.peers[addr], nodeOf(addr)
	if p == nil {
		p = &peer{mux: m, addr: addr, waiters: map[*Waiter]bool{}, stopSend: func() {}}
		if m.nodes[node] == nil {
			m.nodes[node] = map[*peer]bool{}
		}
		m.peers[addr], m.nodes[node][p] = p, true
		if len(m.peers) == 1 {
			time.AfterFunc(m.period, m.tick)
		}
	}
	return p
}

func (p *peer) newSession(number uint64) *Session {
	m := p.mux
	p.orphaned, p.dropped = 0, false
	return &Session{
		mux: m, peer: p, envelope: envelope{m.protocol.Name, version, number}, heardAt: m.now, activeAt: m.now, beatAt: m.now,
		exchanges: map[uint64]Exchange{}, deliveries: map[uint64]*Delivery{},
	}
}

func (p *peer) sessions(yield func(*Session) bool) {
	if p.dialled != nil && !yield(p.dialled) || p.accepted == nil {
		return
	}
	yield(p.accepted)
}

func (p *peer) wakeAll() {
	for w := range p.waiters {
		p.mux.wake(w)
	}
}

// outgoing is the scratch space of one send.
type outgoing struct {
	message rds.Message
	head    []byte
	more    [1][]byte
}

var scratch = sync.Pool{New: func() any { return new(outgoing) }}

// post sends d or adds it to the backlog. It is called with no lock.
func (p *peer) post(e envelope, d *Datagram, op *rds.RDMA, token uint64) {
	out := scratch.Get().(*outgoing)
	out.head = append(appendHeader(out.head[:0], e, d), d.Prefix...)
	message := &out.message
	if len(d.Payload) <= maxJoined {
		out.head = append(out.head, d.Payload...)
	} else {
		out.more[0], message.More = d.Payload, out.more[:]
	}
	message.Addr, message.Data, message.Flags, message.RDMA, message.Token = p.addr, out.head, rds.DontWait, op, token
	if token != 0 {
		message.Flags |= rds.Notify
	}
	if d.Hold {
		message.Flags |= rds.Hold
		defer p.mux.held.Store(true)
	}
	// Whatever the error, the backlog tries again and deals with it.
	if p.backlogged.Load() || p.mux.socket.SendMsg(*p.mux.untilTick.Load(), message) != nil {
		p.postpone(&rds.Message{
			Addr: p.addr, Data: slices.Concat(out.head, out.more[0]), Flags: message.Flags & rds.Notify, RDMA: op, Token: token,
		})
	}
	out.message, out.more[0] = rds.Message{}, nil
	scratch.Put(out)
}

func (p *peer) postpone(message *rds.Message) {
	m := p.mux
	m.mu.Lock()
	defer m.unlock()
	p.backlog = append(p.backlog, message)
	p.startDrain()
	m.backlog++
	if m.backlog > m.maxBacklog {
		for _, other := range m.peers {
			if len(other.backlog) > len(p.backlog) {
				p = other
			}
		}
		m.Refused.Add(1)
		p.drop(errNotRead)
	}
}

func (p *peer) startDrain() {
	if !p.backlogged.Load() {
		p.backlogged.Store(true)
		go p.drain()
	}
}

// drain makes the calls that may wait, so that a peer that takes nothing delays no other.
func (p *peer) drain() {
	m := p.mux
	m.mu.Lock()
	defer m.unlock()
	for p.withdraw || len(p.backlog) > 0 {
		if p.withdraw {
			p.withdraw = false
			m.unlock()
			_ = m.socket.CancelSentTo(p.addr) // fails only if nothing can have been sent
			m.mu.Lock()
			continue
		}
		message := p.backlog[0]
		ctx, cancel := context.WithCancel(context.Background())
		p.backlog[0], p.backlog, p.stopSend = nil, p.backlog[1:], cancel
		m.backlog--
		m.unlock()
		err := m.socket.SendMsg(ctx, message)
		for ; errors.Is(err, syscall.ENOSPC); err = m.socket.SendMsg(ctx, message) {
			time.Sleep(time.Millisecond) // until some notifications are read
		}
		m.mu.Lock()
		if err != nil && message.RDMA == nil && ctx.Err() == nil {
			p.drop(err)
		}
		if err != nil {
			m.settle(message.Token, err)
		}
		cancel()
	}
	p.backlogged.Store(false)
	p.wakeAll()
}

// drop gives up on the peer's sessions, and on all that was sent to it.
func (p *peer) drop(err error) {
	for s := range p.sessions {
		s.end(err)
	}
	for _, message := range p.backlog {
		p.mux.settle(message.Token, err)
	}
	p.mux.backlog -= len(p.backlog)
	p.backlog, p.withdraw, p.dropped = nil, true, true
	p.stopSend()
	p.startDrain()
}
