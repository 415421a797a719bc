package engine

import "net/netip"

// Lends reports whether a blocked receiver offers its buffer.
func (p *Port) Lends() bool {
	p.node.mu.Lock()
	defer p.node.unlock()
	return p.loan != nil
}

// LoanTaken reports whether a link is filling that buffer.
func (p *Port) LoanTaken() bool {
	p.node.mu.Lock()
	defer p.node.unlock()
	return p.loan != nil && p.loan.link != nil
}

// CloseKeepsLoan closes the port, and reports whether a link has the buffer
// before its receiver has had a chance to run.
func (p *Port) CloseKeepsLoan() bool {
	p.node.mu.Lock()
	defer p.node.unlock()
	p.beginClose()
	p.release()
	return p.loan != nil && p.loan.link != nil
}

// Shelves returns how many links have one.
func (n *Node) Shelves() int {
	n.mu.Lock()
	defer n.unlock()
	return n.shelves
}

// Tick advances the slow clock.
func (n *Node) Tick() {
	n.mu.Lock()
	defer n.unlock()
	n.tick()
}

// Freeze stops the node, as a signal would its process.
func (n *Node) Freeze() (thaw func()) {
	n.mu.Lock()
	return n.unlock
}

// Queued returns how many entries the queue for peer holds, canceled ones too.
func (n *Node) Queued(peer netip.Addr) int {
	n.mu.Lock()
	defer n.unlock()
	return n.findConn(peer, 0).queue.Len()
}
