package engine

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
