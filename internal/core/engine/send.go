package engine

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/syserr"
)

// SendPlain implements [endpoint.Port].
func (p *Port) SendPlain(to netip.AddrPort, id address.ID, payload []byte) bool {
	f := p.latest.Load()
	if f == nil || !f.To.Is(to, id) || p.writes.Passed() {
		f = p.knownFlow(address.Socket{IP: to.Addr(), Port: to.Port(), ID: id})
	}
	return f != nil && f.SendPlain(payload)
}

// SendRun is SendPlain for as many datagrams as fill can add, of which the first
// has the given size. It calls fill under a lock, or not at all.
func (p *Port) SendRun(to address.Socket, size int, fill func(*sendq.Run)) {
	if f := p.knownFlow(to); f != nil {
		f.SendRun(size, path.Mode{}, fill)
	}
}

// SendHeld is SendPlain for a datagram that may wait for Push.
func (p *Port) SendHeld(to address.Socket, payload []byte) (sent bool) {
	f := p.knownFlow(to)
	if f == nil {
		return false
	}
	f.SendRun(len(payload), path.Mode{Held: true}, func(run *sendq.Run) { sent = run.Add(payload) })
	p.heldMu.Lock()
	defer p.heldMu.Unlock()
	p.held.add(f)
	return sent
}

// Push gets what SendHeld has queued on its way.
func (p *Port) Push() {
	p.heldMu.Lock()
	held := p.held
	p.held = heldFlows{}
	p.heldMu.Unlock()
	held.push()
}

// Send implements [endpoint.Port].
func (p *Port) Send(ctx context.Context, m endpoint.Outgoing) error {
	_, err := p.send(ctx, &m, nil, nil)
	return err
}

// SendBatch implements [endpoint.Port].
func (p *Port) SendBatch(ctx context.Context, batch []endpoint.Outgoing) (sent int, err error) {
	var held heldFlows
	defer held.push()
	for ; sent < len(batch); sent++ {
		_, err = p.send(ctx, &batch[sent], nil, &held)
		if err != nil {
			break
		}
	}
	return sent, err
}

// heldFlows is those that a batch has queued on and not pushed, so that their
// datagrams share writes.
type heldFlows struct {
	flows [16]*path.Flow
	count int
}

func (h *heldFlows) add(f *path.Flow) {
	if slices.Contains(h.flows[:h.count], f) {
		return
	}
	if h.count == len(h.flows) {
		h.push()
	}
	h.flows[h.count], h.count = f, h.count+1
}

func (h *heldFlows) push() {
	for _, f := range h.flows[:h.count] {
		f.Push()
	}
	clear(h.flows[:h.count])
	h.count = 0
}

// send queues one datagram or, with a result, an atomic operation. Unless held is
// nil, it leaves the write to that.
func (p *Port) send(ctx context.Context, m *endpoint.Outgoing, result *sendq.Result, held *heldFlows) (flow *path.Flow, err error) {
	t := sendq.Ticket{Result: result}
	if m.Transfer != nil {
		t.Loan, err = p.lend(m.Transfer)
		if err != nil {
			return nil, err
		}
	}
	if !m.Expiry.IsZero() {
		t.Expiry = cmp.Or(p.node.shards.Now()+min(time.Until(m.Expiry), 1<<62), -1)
	}
	flow, err = p.admit(ctx, m, m.Len(), func(f *path.Flow, mode path.Mode) error {
		mode.Held = held != nil
		err := f.Send(m, t, mode)
		if held != nil && err == nil {
			held.add(f)
		} else if held != nil {
			held.push()
		}
		return err
	})
	if err != nil {
		t.Loan.Withdraw()
	}
	return flow, err
}

// admit checks a datagram of the given size, and waits until its flow takes it through queue.
func (p *Port) admit(ctx context.Context, m *endpoint.Outgoing, size int, queue func(*path.Flow, path.Mode) error) (f *path.Flow, err error) {
	counters, blocks := &p.node.counters, m.Flags&endpoint.DontWait == 0
	err = p.await(ctx, &p.writes, m.Flags, m.Expiry, func(again bool) (ticket wait.Ticket, err error) {
		for err = path.ErrRetired; errors.Is(err, path.ErrRetired); {
			f, err = p.flowTo(m.To)
			if err == nil {
				ticket = f.Ticket()
				err = p.check(m, size)
			}
			if err == nil && m.Cookie != 0 {
				p.node.Regions().Trust(m.To.IP)
			}
			if err == nil {
				err = queue(f, path.Mode{Blocks: blocks, Monitor: !blocks && again && p.monitor.Load()})
			}
		}
		switch {
		case err == nil || errors.Is(err, net.ErrClosed):
		case !endpoint.WouldWait(err):
			counters.Inc(stats.SendRejected)
		case !m.Expiry.IsZero() && time.Until(m.Expiry) <= 0:
			counters.Inc(stats.SendFailExpired)
			return ticket, endpoint.ErrExpired
		case blocks || again:
			counters.Inc(waitCounter(err, blocks))
			p.inbox.Partner.Set(f.Task())
		}
		return ticket, err
	})
	return f, err
}

func waitCounter(err error, blocks bool) stats.Counter {
	switch {
	case errors.Is(err, endpoint.ErrFull):
		return stats.SendQueueFull
	case blocks:
		return stats.CongSendBlocked
	}
	return stats.CongSendError
}

func (p *Port) check(m *endpoint.Outgoing, size int) error {
	switch buffer := p.account.Limit.Load(); {
	case size > wire.MaxPayload:
		return syserr.Errorf(syscall.EMSGSIZE, "a datagram of %d bytes is over the limit of %d; split it", size, wire.MaxPayload)
	case int64(size) > buffer:
		return syserr.Errorf(syscall.EMSGSIZE,
			"a datagram of %d bytes is larger than the send buffer of %d; raise that with SetWriteBuffer", size, buffer)
	case m.Flags&^(endpoint.DontWait|endpoint.Notify|endpoint.Borrow) != 0:
		return syserr.Errorf(syscall.EOPNOTSUPP, "a send takes no flags but DontWait, Notify and Borrow")
	case m.Flags&endpoint.Notify != 0:
		if err := p.account.CheckPromise(); err != nil {
			return err
		}
	}
	return p.checkRDMA(m, size)
}
