package session

import (
	"context"
	"crypto/x509"
	"errors"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/rds"
)

// expect returns the token of a notification that is to end in a call of done, under mu.
func (p *peer) expect(done func(error)) (token uint64) {
	if done == nil {
		return 0
	}
	p.unsettled++
	p.mux.lastToken++
	p.mux.expected[p.mux.lastToken] = func(err error) {
		p.unsettled--
		done(err)
	}
	return p.mux.lastToken
}

func (m *Mux) settle(token uint64, err error) {
	if done := m.expected[token]; done != nil {
		delete(m.expected, token)
		done(err)
	}
}

func (m *Mux) takeNotifications() {
	err := m.socket.SetPeerMonitor(true)
	for err == nil {
		var n rds.Notification
		n, err = m.socket.RecvNotification(m.stopped, rds.Standby)
		switch n.Kind {
		case rds.Completed:
			m.mu.Lock()
			m.settle(n.Token, n.Err)
			m.unlock()
		case rds.PeerUp, rds.PeerDown, rds.PeerRestarted:
			m.takeNews(n)
		default:
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.rouse() // the reader meets the error too, behind what has arrived
}

// takeNews goes by the node's present word, since the news may be out of date.
func (m *Mux) takeNews(n rds.Notification) {
	m.asking.Lock()
	defer m.asking.Unlock()
	node, _ := m.socket.Peer(m.stopped, n.Addr) // without an answer, heartbeats decide
	gone := errors.Is(node.Err, syscall.ECONNREFUSED)
	m.mu.Lock()
	defer m.unlock()
	for p := range m.nodes[n.Addr] {
		p.wakeAll()
		if gone && p.dialled == nil && p.accepted == nil {
			p.drop(node.Err)
		}
		for s := range p.sessions {
			switch {
			case !s.greeted:
			case gone && s.confirmed:
				s.condemn(syserr.Errorf(syscall.ECONNRESET, "connection reset: %v", node.Err))
			case gone:
				s.giveUp(node.Err)
			case node.Err != nil && !s.confirmed:
				s.end(node.Err)
			case n.Kind == rds.PeerUp && node.Up:
				s.followCertificate(node.Certificate)
			case n.Kind != rds.PeerRestarted:
			case s.Certificate() != nil && !s.Certificate().Equal(node.Certificate):
				s.end(errReset) // a heartbeat would tell another party the session's number
			default:
				s.probe(Datagram{Kind: kindHeartbeat, Value: s.received})
			}
		}
	}
}

// followCertificate takes over a renewed certificate. One with other names is another
// party's, which must not go on with what was begun under the first.
func (s *Session) followCertificate(shown *x509.Certificate) {
	switch known := s.Certificate(); {
	case known == nil:
	case endpoint.HolderOf(known) == endpoint.HolderOf(shown):
		s.certificate.Store(shown)
	default:
		s.end(errOtherHolder)
	}
}

// greet asks the node about the peer, and unless that is down sends it a hello or welcome.
func (s *Session) greet(kind Kind, ask func(context.Context, rds.Addr) (rds.PeerState, error)) {
	m := s.mux
	m.asking.Lock()
	defer m.asking.Unlock()
	node, err := ask(m.stopped, s.peer.addr) // the send meets an error that matters
	m.mu.Lock()
	defer m.unlock()
	switch {
	case s.err != nil:
	case node.Err != nil:
		s.end(node.Err)
	case err == nil && node.Addr != s.peer.addr:
		s.end(aliasError{node.Addr})
	default:
		s.greeted = true
		if kind == kindWelcome { // before a hello, the node may know only the last process there
			s.certificate.Store(node.Certificate)
		}
		s.probe(Datagram{Kind: kind, ID: uint64(Now()), Value: revision})
	}
}

// probe is tell for a peer whose port may refuse the datagram.
func (s *Session) probe(d Datagram) {
	s.tell(d, func(err error) {
		switch {
		case err == nil || s.err != nil:
		case s.confirmed && errors.Is(err, rds.ErrNodeRestarted):
			s.condemn(errRestarted)
		case s.confirmed:
			s.condemn(errReset)
		case errors.Is(err, rds.ErrRefused):
			s.end(errRefused)
		default: // the hello may have gone to a process that has since been replaced
			s.end(ErrNotOpened)
		}
	})
}

// condemn has the session end once what the peer sent last has been read.
func (s *Session) condemn(why error) {
	if m := s.mux; s.verdict == nil {
		s.verdict, s.condemnedAt, m.condemned = why, m.now, append(m.condemned, s)
		m.rouse()
	}
}

// giveUp ends a session whose peer will read no more, and withdraws what waits for it.
func (s *Session) giveUp(err error) {
	s.end(err)
	if p := s.peer; p.dialled == nil && p.accepted == nil {
		p.drop(err)
	}
}
