package session

import (
	"cmp"
	"context"
	"errors"
	"net"
)

// Close fails all exchanges, tells the peers, waits for what [Session.PostData] was
// given as [Delivery.Wait] does, and closes the socket. After [ErrStillSending], the
// socket closes later, when all that has arrived or is lost.
func (m *Mux) Close() error { return m.closeOnce() }

func (m *Mux) close() (lost error) {
	for _, d := range m.takeLeave() {
		if err := d.Wait(); !errors.Is(err, ErrStillSending) {
			lost = cmp.Or(lost, err)
		}
	}
	m.mu.Lock()
	lingers := false
	for _, p := range m.peers {
		lingers = lingers || p.owed > 0
	}
	m.lingering = lingers
	m.mu.Unlock()
	if lingers {
		m.markClosed(net.ErrClosed)
		return cmp.Or(lost, ErrStillSending)
	}
	ctx, cancel := context.WithTimeout(m.stopped, patience)
	defer cancel()
	_ = m.socket.Flush(ctx) // a peer that misses the bye finds out by itself
	m.fail(net.ErrClosed)
	return lost
}

// takeLeave closes every session. Each stays with its peer, to take receipts.
func (m *Mux) takeLeave() (deliveries []*Delivery) {
	m.mu.Lock()
	defer m.unlock()
	m.err = cmp.Or(m.err, net.ErrClosed)
	for _, p := range m.peers {
		if p.accepted == nil && p.dialled != nil && !p.dialled.confirmed && p.owed == 0 {
			p.drop(m.err)
		}
		for s := range p.sessions {
			if due := Position(s.due.Load()); due > s.arrived {
				deliveries = append(deliveries, s.deliver(due))
			} else {
				s.tell(Datagram{Kind: kindHeartbeat, Value: s.received | isAnswer}, nil)
			}
			last := kindBye
			if len(s.exchanges) > 0 {
				last = kindReset
			}
			s.close(m.err)
			s.tell(Datagram{Kind: last, Value: closingSocket}, nil)
		}
	}
	return deliveries
}

// fail closes the socket at once.
func (m *Mux) fail(err error) {
	m.mu.Lock()
	err = cmp.Or(m.err, err)
	m.err = err
	for _, p := range m.peers {
		p.drop(err)
	}
	m.unlock()
	_ = m.socket.SetLinger(0) // fails only if the socket is closed already
	_ = m.socket.Close()
	m.stop(err)

	m.mu.Lock()
	defer m.unlock()
	m.vacant.Signal()
	for token := range m.expected { // the socket has given back all that it borrowed
		m.settle(token, err)
	}
}
