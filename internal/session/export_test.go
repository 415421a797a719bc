package session

func (m *Mux) Peers() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.peers)
}

func (m *Mux) SetMaxBacklog(datagrams int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.maxBacklog = datagrams
}
