package sendq

// A write that is withdrawn may have pieces on their way, which the owner still carries
// out. A later write on this link follows them, but one on another path would not.

// abandonment is the state of such writes.
type abandonment struct {
	// lastAbandoned, unless it is 0, is a number that follows all their pieces.
	lastAbandoned uint64
	writesHeld    bool
}

// HasAbandonedWrites reports whether the owner may yet carry out a write that was withdrawn.
func (q *Queue) HasAbandonedWrites() bool { return q.lastAbandoned > q.acked }

// ForgetAbandonedWrites is for when no word of them will come.
func (q *Queue) ForgetAbandonedWrites() { q.lastAbandoned = 0 }

// HoldWrites says whether RDMA writes that have not begun must wait.
func (q *Queue) HoldWrites(held bool) {
	if q.writesHeld && !held {
		q.unblock()
	}
	q.writesHeld = held
}

// abandon is for an entry that is being withdrawn.
func (q *Queue) abandon(e *Entry) {
	if e.Op != nil && e.Op.writes() && e.Op.begun && q.lastOwnerWrite > q.acked {
		q.lastAbandoned = q.lastOwnerWrite
		q.askFor = max(q.askFor, q.lastAbandoned)
	}
}
