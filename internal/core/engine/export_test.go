package engine

// Posts reports whether a blocked receiver offers its buffer.
func (p *Port) Posts() bool {
	posted, _ := p.inbox.Posting()
	return posted
}

// PostClaimed reports whether a link is filling that buffer.
func (p *Port) PostClaimed() bool {
	_, held := p.inbox.Posting()
	return held
}

// CloseLeavesClaim closes the port, and reports whether a link still has that buffer.
func (p *Port) CloseLeavesClaim() bool {
	p.beginClose()
	defer p.release()
	return p.PostClaimed()
}

// SplicePools returns how many links have one.
func (n *Node) SplicePools() int { return n.env.SplicePools() }

// Tick advances the slow clock.
func (n *Node) Tick() {
	n.clock.mu.Lock()
	defer n.clock.mu.Unlock()
	n.tick()
}
