package session

import (
	"context"

	"github.com/gords/gords/rds"
)

// dispatch acts on the datagram that the reader has received. It is called with mu
// held, and releases it meanwhile.
func (m *Mux) dispatch() Work {
	d, from := &m.in, m.message.Addr
	e, ok := parse(d.Buffer[:m.message.N], d)
	ours := ok && e.protocol == m.protocol.Name && e.version == version
	p := m.peers[from]
	s := p.find(e.session)
	if p != nil {
		p.heardAt = m.now
	}
	switch {
	case ok && d.Kind == kindReset && s != nil: // in any protocol and version
	case ok && !ours && d.Kind == kindHello:
		m.Malformed.Add(1)
		m.reject(p, from, e)
		return nil
	case !ours || m.message.Size > m.message.N || !m.valid(d):
		m.Malformed.Add(1)
		return nil
	case s != nil:
	case d.Kind == kindHello && e.session&1 == 0:
		m.welcome(from, e)
		return nil
	case d.Kind != kindReset && d.Kind != kindBye:
		m.Stray.Add(1)
		m.reject(p, from, e)
		return nil
	case p == nil:
		m.Stray.Add(1)
		return nil
	}

	if d.Kind == kindBye || d.Kind == kindReset || d.Kind == kindHeartbeat && d.ID > s.received {
		m.hangUp(p, s, d)
		return nil
	}
	news := s.hear()
	if news {
		p.waiters.WakeAll()
	}
	if d.Kind == kindHeartbeat {
		m.takeHeartbeat(s, d.Value)
	}
	if d.Kind < KindOpen {
		return nil
	}
	s.received++
	s.activeAt = m.now
	x := s.exchanges[d.ID]
	opens := x == nil && s == p.accepted && s.err == nil
	m.mu.Unlock()
	defer m.mu.Lock()
	switch {
	case d.Kind == KindOpen && opens:
		return m.protocol.Open(s, d)
	case d.Kind != KindOpen && x != nil:
		x.Receive(d)
	default:
		m.Stray.Add(1)
	}
	return nil
}

// takeHeartbeat notes the receipt in a heartbeat, and sends one if that is wanted.
func (m *Mux) takeHeartbeat(s *Session, value uint64) {
	s.noteReceipt(Position(value &^ wantsReceipt))
	if value&wantsReceipt == 0 || s.err != nil {
		return
	}
	received := s.received
	m.mu.Unlock()
	defer m.mu.Lock()
	s.tell(kindHeartbeat, received, nil)
}

func (m *Mux) valid(d *Datagram) bool {
	if d.Kind >= KindOpen {
		return m.protocol.Valid(d)
	}
	return d.Kind >= kindHello && d.Kind <= kindReset
}

// find returns the session, if any, whose other side sends that number.
func (p *peer) find(number uint64) *Session {
	if p == nil {
		return nil
	}
	s := p.accepted
	if number&1 != 0 {
		s = p.dialled
	}
	if s == nil || s.envelope.session != number^1 {
		return nil
	}
	return s
}

// welcome begins the session that a hello asks for, in place of that socket's last.
func (m *Mux) welcome(from rds.Addr, e envelope) {
	if p := m.peers[from]; m.err != nil || p == nil && len(m.peers) >= maxPeers {
		m.Refused.Add(1)
		m.reject(p, from, e)
		return
	}
	var ended endings
	p := m.peer(from)
	if p.accepted != nil {
		p.accepted.end(errReset, &ended)
	}
	s := p.newSession(e.session ^ 1)
	s.confirmed, p.accepted = true, s
	m.mu.Unlock()
	defer m.mu.Lock()
	ended.report()
	s.tell(kindWelcome, 0, nil)
}

// reject answers the datagram at hand with a reset. If that is an open, the reset
// names it.
func (m *Mux) reject(p *peer, from rds.Addr, e envelope) {
	reset := Datagram{Kind: kindReset}
	if m.in.Kind == KindOpen {
		reset.ID = m.in.ID
	}
	e = envelope{m.protocol.Name, version, e.session ^ 1}
	m.mu.Unlock()
	defer m.mu.Lock()
	if p != nil {
		p.post(e, &reset, nil, nil) // behind the bye, if there was one
		return
	}
	// A stranger gets no state. If this fails, its next heartbeat is answered.
	_ = m.socket.SendMsg(context.Background(), &rds.Message{Addr: from, Data: appendHeader(nil, e, &reset), Flags: rds.DontWait})
}

// hangUp ends a session at the peer's word, or because its count shows a loss. It is
// nil if it has just ended on this side too.
func (m *Mux) hangUp(p *peer, s *Session, d *Datagram) {
	var ended endings
	switch {
	case s == nil:
	case !s.confirmed:
		s.end(errRejected, &ended)
	case d.Kind != kindReset && d.ID > s.received:
		s.end(errLost, &ended) // its next heartbeat tells the peer
	case s != p.dialled:
		s.end(errReset, &ended)
	case d.Kind == kindBye:
		s.end(ErrNotOpened, &ended)
	default:
		if x := s.exchanges[d.ID]; x != nil {
			ended = append(ended, ending{x.Fail, ErrNotOpened})
			delete(s.exchanges, d.ID)
		}
		s.end(errReset, &ended)
	}
	if d.Kind != kindHeartbeat && d.Value == closingSocket && p.dialled == nil && p.accepted == nil {
		p.drop(errReset, &ended)
	}
	m.mu.Unlock()
	defer m.mu.Lock()
	ended.report()
}
