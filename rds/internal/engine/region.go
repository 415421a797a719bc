package engine

import (
	"slices"

	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/wire"
)

// The owner's side of RDMA: registration, and the operations that no device
// carries out. Links read into and write from regions directly, so whatever
// frees a region must revoke it from them.

// regionID names a region. No owner has port 0, so the zero value names none.
type regionID struct {
	owner uint16
	key   uint32
}

// reply is the answer to a read, not yet in a batch.
type reply struct {
	seq    uint64
	data   []byte // nil if the read was refused
	region regionID
}

// Register implements [endpoint.Port].
func (p *Port) Register(buf []byte, access mr.Access, useOnce bool) (mr.Cookie, error) {
	n := p.node
	// A device may take long, so the node stays unlocked, and the port may close meanwhile.
	cookie, err := n.regions.Register(p.number, buf, access, useOnce)
	if closed := p.locked(func() error { p.hasRegistered = true; return nil }); closed != nil {
		if err == nil {
			_ = n.regions.Free(p.number, cookie, true) // unless Close got there first
		}
		return 0, closed
	}
	return cookie, err
}

// Unregister implements [endpoint.Port].
func (p *Port) Unregister(cookie mr.Cookie) error {
	n := p.node
	return p.locked(func() error {
		err := n.regions.Free(p.number, cookie, false)
		if err != nil {
			n.count(mrFreeUnknown)
		} else {
			n.revokeOne(regionID{p.number, cookie.Key()})
		}
		return err
	})
}

// FlushRegions implements [endpoint.Port].
func (p *Port) FlushRegions() error {
	return p.locked(func() error { p.node.regions.Flush(); return nil })
}

// spend frees the region that a datagram names, if it is use-once.
func (n *Node) spend(owner uint16, key uint32) {
	if n.regions.Spend(owner, key) {
		n.revokeOne(regionID{owner, key})
	}
}

func (n *Node) revokeOne(id regionID) {
	if len(n.lending) > 0 {
		n.revoke(func(other regionID) bool { return other == id })
	}
}

// revoke makes all links stop using the regions that match. A write in progress
// fails. A read gets a copy, since it was in time.
func (n *Node) revoke(match func(regionID) bool) {
	n.lending = slices.DeleteFunc(n.lending, func(l *link) bool {
		if match(l.in.region) {
			l.skipPayload()
			l.in.region, l.in.refused = regionID{}, true
		}
		if slices.ContainsFunc(l.out.regions, match) {
			l.detach()
		}
		for i := range l.replies {
			if r := &l.replies[i]; match(r.region) {
				r.data, r.region = slices.Clone(r.data), regionID{}
			}
		}
		l.lends = l.in.region != regionID{} || len(l.out.regions) > 0 || len(l.replies) > 0
		return !l.lends
	})
}

// resolve returns the memory that a peer's request names, or nil if it may not have it.
func (l *link) resolve(f *wire.Control, access mr.Access) ([]byte, regionID) {
	n, cookie := l.node, mr.Cookie(f.Value)
	data, err := n.regions.Resolve(f.Port, cookie, f.Offset, f.Length, access)
	if err != nil || f.Length == 0 || !l.emulates() || f.Seq <= l.conn.rx.Last() {
		n.count(recvRDMARefused)
		l.failedOp = f.Seq
		return nil, regionID{}
	}
	n.counters.add(recvRDMABytes, f.Length)
	if !l.lends {
		l.lends = true
		n.lending = append(n.lending, l)
	}
	return data, regionID{f.Port, cookie.Key()}
}

func (l *link) beginWrite(f *wire.Control) {
	var data []byte
	data, l.in.region = l.resolve(f, mr.RemoteWrite)
	if l.in.refused = data == nil; data != nil {
		l.in.setSink(data)
	}
}

func (l *link) endWrite(f *wire.Control) {
	if l.in.refused {
		l.failedOp = f.Seq
	}
	if f.Code == wire.Silent && l.accept(f.Seq, true) {
		l.ackNow = true
		if l.in.refused {
			l.conn.rx.Reject(sequence.RemoteError)
		}
	}
}

func (l *link) receiveRead(f *wire.Control) {
	if len(l.replies) == maxReads {
		l.violate("it asked for more than %d reads at once", maxReads)
		return
	}
	data, region := l.resolve(f, mr.RemoteRead)
	l.replies = append(l.replies, reply{f.Seq, data, region})
	l.conn.schedule()
}

func (l *link) composeReplies() {
	b := &l.out
	for _, r := range l.replies {
		header := wire.Control{Op: wire.OpReadReply, Seq: r.seq, Length: len(r.data)}
		if r.data == nil {
			header.Code = wire.ReadRefused
		}
		b.addData(&header, r.data)
		b.regions = append(b.regions, r.region)
	}
	clear(l.replies)
	l.replies = l.replies[:0]
}

// transferLocally carries out an operation on a region of this node.
func (n *Node) transferLocally(owner uint16, t *endpoint.Transfer) endpoint.Status {
	size := transferSize(t)
	n.count(sendRDMA)
	n.counters.add(sendRDMABytes, size)
	data, err := n.regions.Resolve(owner, t.Cookie, t.Offset, size, t.Op)
	if err != nil {
		n.count(recvRDMARefused)
		return endpoint.RemoteError
	}
	n.counters.add(recvRDMABytes, size)
	if local := (endpoint.Payload{More: t.Local}); t.Op == mr.RemoteWrite {
		local.Gather(data)
	} else {
		local.Scatter(data)
	}
	return endpoint.Delivered
}
