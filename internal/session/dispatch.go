package session

import (
	"bytes"
	"encoding/binary"
	"time"

	"github.com/gords/gords/rds"
)

// dispatch acts on the datagram that the reader has received. It may release mu meanwhile.
func (m *Mux) dispatch() Work {
	d, from := &m.in, m.message.Addr
	data := d.Buffer.Bytes()
	if data == nil {
		data = m.message.Data[:m.message.N]
	}
	e, ok := parse(data, d)
	ours := ok && e.protocol == m.protocol.Name && e.version == version
	var s *Session
	if p := m.peers[from]; p != nil {
		p.heardAt = m.now
		for candidate := range p.sessions {
			if candidate.envelope.session == e.session^1 {
				s = candidate
			}
		}
	}
	switch {
	case ok && !ours && d.Kind == kindReset && s != nil:
		s.end(errForeign)
	case ok && !ours && d.Kind == kindHello:
		m.Malformed.Add(1)
		m.reject(from, e, 0)
	case !ours || m.message.Size > len(m.message.Data) || d.Kind == 0 || d.Kind > kindReset && (d.Kind < KindOpen || !m.protocol.Valid(d)):
		m.Malformed.Add(1)
	case s == nil && d.Kind == kindHello && e.session&1 == 0:
		m.welcome(from, e)
	case s == nil:
		m.Stray.Add(1)
		if d.Kind != kindReset && d.Kind != kindBye {
			m.reject(from, e, 0)
		}
	case d.Kind == kindBye || d.Kind == kindReset || d.Kind == kindHeartbeat && d.ID > s.received:
		s.hangUp(d)
	case s.greeted: // or else a heartbeat has overtaken our welcome
		return s.receive(d)
	}
	return nil
}

func (s *Session) receive(d *Datagram) Work {
	m := s.mux
	if !s.confirmed && d.Kind == kindWelcome {
		s.Revision = d.Value
	}
	if !s.confirmed || s.inDoubt() {
		s.peer.wakeAll()
	}
	s.confirmed, s.heardAt = true, m.now
	if d.Kind == kindHeartbeat {
		s.takeHeartbeat(d)
	}
	if d.Kind < KindOpen {
		return nil
	}
	s.received++
	s.activeAt = m.now
	x := s.exchanges[d.ID]
	opens := x == nil && s == s.peer.accepted && s.err == nil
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

func (s *Session) takeHeartbeat(d *Datagram) {
	s.noteReceipt(Position(d.Value &^ isAnswer))
	number := d.Payload[:min(len(d.Payload), 8)]
	if d.Value&isAnswer == 0 && s.err == nil {
		s.tell(Datagram{Kind: kindHeartbeat, Value: s.received | isAnswer, Payload: bytes.Clone(number)}, nil)
	} else if d.Value&isAnswer != 0 && len(number) == 8 {
		if delivery := s.deliveries[binary.BigEndian.Uint64(number)]; delivery != nil {
			delivery.finish(nil)
		}
	}
}

// welcome begins the session that a hello asks for, in place of that socket's last.
func (m *Mux) welcome(from rds.Addr, e envelope) {
	if m.err != nil || m.peers[from] == nil && len(m.peers) >= maxPeers {
		m.Refused.Add(1)
		m.reject(from, e, tooManyPeers)
		return
	}
	p := m.peer(from)
	if p.accepted != nil {
		p.accepted.end(errReset)
	}
	s := p.newSession(e.session ^ 1)
	p.accepted, s.confirmed = s, true
	s.Revision, s.Skew = m.in.Value, SkewOf(time.Duration(m.in.ID), Now())
	go s.greet(kindWelcome, m.socket.Peer)
}

// reject answers the datagram at hand with a reset. If that is an open, the reset names it.
func (m *Mux) reject(from rds.Addr, e envelope, reason uint64) {
	p, reset := m.peers[from], Datagram{Kind: kindReset, Value: reason}
	if m.err != nil {
		reset.Value = closingSocket
	}
	if m.in.Kind == KindOpen {
		reset.ID = m.in.ID
	}
	e = envelope{m.protocol.Name, version, e.session ^ 1}
	m.later(func() {
		if p != nil {
			p.post(e, &reset, nil, 0) // behind the bye, if there was one
			return
		}
		// A stranger gets no state. If this fails, its next heartbeat is answered.
		_ = m.socket.SendMsg(*m.untilTick.Load(), &rds.Message{Addr: from, Data: appendHeader(nil, e, &reset), Flags: rds.DontWait})
	})
}

// hangUp ends a session at the peer's word, or because its count shows a loss.
func (s *Session) hangUp(d *Datagram) {
	p, err := s.peer, errReset
	switch x := s.exchanges[d.ID]; {
	case !s.confirmed && d.Value == tooManyPeers:
		err = errCrowded
	case !s.confirmed:
		err = errClosing
	case d.Kind != kindReset && d.ID > s.received:
		err = errLost // its next heartbeat tells the peer
	case s != p.dialled:
	case d.Kind == kindBye:
		err = ErrNotOpened
	case x != nil:
		s.mux.later(func() { x.Fail(ErrNotOpened) })
		delete(s.exchanges, d.ID)
	}
	if d.Kind != kindHeartbeat && d.Value == closingSocket {
		s.giveUp(err)
	} else {
		s.end(err)
	}
}
