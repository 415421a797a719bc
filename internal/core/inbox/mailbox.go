package inbox

import (
	"net/netip"
	"sync/atomic"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/stats"
)

// Mailbox is the way to an owner in another process. Its methods are called with
// the inbox's lock, and never block.
type Mailbox interface {
	// Put takes as many of the datagrams as it has room for.
	Put(*Arrived)
	// Collect returns what the owner has read since it was last asked, in bytes
	// as the read buffer counts them.
	Collect() (datagrams, bytes int)
	// Bypassed returns how many bytes wait for the owner that came by another way.
	Bypassed() int
	// Deliver shows the owner what was put. Unless bytes is zero, it asks for
	// [Inbox.Refill] at the latest when the owner has read that many beyond those
	// collected. With backlog, there are datagrams that Put had no room for.
	Deliver(bytes int, backlog bool)
}

// forwarding is the state of an inbox that has a mailbox.
type forwarding struct {
	mailbox Mailbox
	// held counts the datagrams in it, and heldBytes their part of Inbox.unread.
	held, heldBytes int
	bypassed        int // the mailbox's last figure, which is part of Inbox.unread too
	forwarded       atomic.Uint32
}

// Forward diverts all datagrams to m.
func (in *Inbox) Forward(m Mailbox) { in.change(func() { in.mailbox = m }) }

// Refill finds out what the owner has read, and hands it more.
func (in *Inbox) Refill() { in.change(func() {}) }

// Evacuate refuses all that comes later, and reports whether all that is queued
// has gone to the mailbox. If any has not, it first calls enlarge with a bound on
// its bytes. What is behind a gate follows when that opens.
func (in *Inbox) Evacuate(enlarge func(bytes int)) (done bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.closed = true
	if in.arrivals.Len() > 0 {
		enlarge(in.unread)
		in.forward()
	}
	return in.arrivals.Len() == 0
}

// Forwarded changes when a datagram has gone to the mailbox.
func (in *Inbox) Forwarded() uint32 { return in.forwarded.Load() }

// Bypass says whether a socket may hand datagrams to the owner by another way: never
// if the limit is 0, and now if all that is queued has gone to the mailbox and no
// sender is held back. Local is what the sender passed to BindTo.
func (in *Inbox) Bypass(from address.Socket, local netip.Addr) (limit int, now bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.closed || in.timestamps || in.local != local || in.only.IsValid() && in.only != from {
		return 0, false
	}
	return in.limit, in.arrivals.Len() == 0 && in.requests.Len() == 0 && !in.Congested()
}

func (in *Inbox) forward() {
	if in.mailbox == nil {
		return
	}
	before := in.held
	a := in.head()
	for ; a != nil; a = in.head() {
		r := in.offer(a, in.mailbox.Put)
		in.held, in.heldBytes = in.held+r.count, in.heldBytes+r.count*overhead+r.bytes
		if r.Size() >= 0 {
			break
		}
		a.Block.Release()
		in.arrivals.Pop()
	}
	if in.held != before {
		in.forwarded.Add(1)
	}
	enough := 0
	if in.Congested() {
		enough = in.unread - (in.limit-1)/2
	} else if a != nil || in.requests.Len() > 0 {
		enough = in.heldBytes
	}
	in.mailbox.Deliver(enough, a != nil)
}

// collect takes what the owner has read off the queue's size. It is put off until
// the figure matters, because asking costs a cache miss.
func (in *Inbox) collect() {
	if in.mailbox == nil {
		return
	}
	in.setBypassed(in.mailbox.Bypassed())
	datagrams, bytes := in.mailbox.Collect()
	in.consumed = in.consumed || datagrams > 0
	in.tally.delivered += datagrams
	in.tally.copied += in.uncount(datagrams, bytes)
}

func (in *Inbox) setBypassed(bytes int) { in.unread, in.bypassed = in.unread+bytes-in.bypassed, bytes }

func (in *Inbox) uncount(datagrams, bytes int) (payload int) {
	in.held, in.heldBytes, in.unread = in.held-datagrams, in.heldBytes-bytes, in.unread-bytes
	payload = max(bytes-datagrams*overhead, 0)
	in.tally.freed += payload
	return payload
}

func (in *Inbox) stopForwarding() {
	in.collect()
	in.counters.Add(stats.RecvDropUnread, in.held)
	in.uncount(in.held, in.heldBytes)
	in.setBypassed(0)
	in.mailbox = nil
}
