package session

import (
	"cmp"
	"net"
)

// Close fails all exchanges, tells the peers, waits for what [Session.PostData] was
// given as [Delivery.Wait] does, and closes the socket. After [ErrStillSending], the
// socket closes later, when all that has arrived or is lost.
func (m *Mux) Close() error {
	m.closeOnce.Do(func() {
		for _, d := range m.takeLeave() {
			m.closeErr = cmp.Or(m.closeErr, d.Wait())
		}
		m.mu.Lock()
		lingers := m.owes()
		m.lingering = lingers
		m.mu.Unlock()
		if lingers {
			m.closeErr = cmp.Or(m.closeErr, ErrStillSending)
			m.markClosed(net.ErrClosed)
			return
		}
		m.fail(net.ErrClosed)
		<-m.upkeepDone
	})
	return m.closeErr
}

// owes reports whether any data is still on its way. It is called with mu held.
func (m *Mux) owes() bool {
	for _, p := range m.peers {
		if p.owed > 0 {
			return true
		}
	}
	return false
}

// takeLeave closes every session. Each stays with its peer, to take receipts.
func (m *Mux) takeLeave() (deliveries []*Delivery) {
	var ended endings
	var posts []func()
	m.mu.Lock()
	m.err = cmp.Or(m.err, net.ErrClosed)
	for _, p := range m.peers {
		if p.accepted == nil && p.dialled != nil && !p.dialled.confirmed && p.owed == 0 {
			p.drop(m.err, &ended)
			continue
		}
		for s := range p.sessions {
			last := kindBye
			if len(s.exchanges) > 0 {
				last = kindReset
			}
			s.close(m.err, &ended)
			due := Position(s.due.Load())
			d := s.newDelivery(due, due)
			d.final = true
			question := d.ask()
			deliveries = append(deliveries, d)
			posts = append(posts, func() {
				s.tell(kindHeartbeat, question, nil)
				s.tell(last, closingSocket, d.settle)
			})
		}
	}
	m.mu.Unlock()
	ended.report()
	for _, post := range posts {
		post()
	}
	return deliveries
}

// fail closes the socket at once.
func (m *Mux) fail(err error) {
	var ended endings
	m.mu.Lock()
	err = cmp.Or(m.err, err)
	m.err = err
	for _, p := range m.peers {
		p.drop(err, &ended)
	}
	m.mu.Unlock()
	_ = m.socket.SetLinger(0) // fails only if the socket is closed already
	_ = m.socket.Close()
	m.stop(err)
	ended.report()
}
