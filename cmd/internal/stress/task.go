//go:build linux && !gords_portable

package stress

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/cmd/internal/stack"
	"github.com/gords/gords/rds"
)

const (
	// A batch holds up to maxBatch messages, and stays within batchBytes so
	// that its buffers remain in the cache.
	maxBatch   = 128
	batchBytes = 256 << 10
	// retryAfter is the longest wait for datagrams while a send is held back.
	retryAfter = time.Millisecond
)

// load is what the tasks of one side share.
type load struct {
	*Options
	local, remote rds.Addr // with the ports of task 0
	// requesting is false on the passive side of a one-way run.
	requesting bool
	pattern    []byte
	epoch      time.Time
	// word is from [rds.Alloc], and begins with what the peer's atomics change.
	word      []byte
	additions additions
	// ending stops new requests, and stopping all sending. The tasks receive until their
	// context ends.
	ending, stopping atomic.Bool
	outlier          time.Duration
	log              *log.Logger
}

func (l *load) now() time.Duration { return time.Since(l.epoch) }

// task is one socket and its traffic with every remote task. One goroutine runs
// it, and only meter is shared.
//
// It never waits in a send, since two tasks that did could wait for each other.
type task struct {
	*load
	socket stack.Socket
	port   uint16
	peers  []peer
	// first is the peer that the next batch starts with, so that all get a turn.
	first   int
	in, out []rds.Message
	// planned says what each message of out is.
	planned []plan
	// These count the notifications that are to come.
	completions, congested int
	// memory is what the task has from [rds.Alloc].
	memory  [][]byte
	wordKey rds.Cookie
	ranges  []rds.Range

	// recent gathers what has yet to reach the meter.
	recent sample
	meter  meter
}

// peer is a task's state for one remote task. The counts run from the start,
// and a request's slot is its number modulo the depth.
type peer struct {
	addr              rds.Addr
	outward, inward   route
	sendSeq, recvSeq  uint32
	requested, acked  uint64 // our requests
	received, replied uint64 // its requests
	slots             []slot
	rangesKey         rds.Cookie // of the region that it may use with ModeRanges
	// full lasts for one round of sends, and congested until a notification.
	full, congested bool
}

// slot is the place of one request in each direction.
type slot struct {
	sentAt time.Duration
	*rdmaSlot
}

func newTask(l *load, socket stack.Socket, index uint16) (*task, error) {
	t := &task{load: l, socket: socket, port: l.local.Port + index, peers: make([]peer, l.Tasks)}
	size := int(max(l.RequestSize, l.AckSize))
	batch := max(1, min(maxBatch, batchBytes/size, 2*int(l.Tasks)*int(l.Depth)))
	t.in, t.out, t.planned = make([]rds.Message, batch), make([]rds.Message, batch), make([]plan, batch)
	for i := range batch {
		t.in[i].Data = make([]byte, size)
		t.planned[i].buffer = make([]byte, size)
		copy(t.planned[i].buffer[l.headerLen():], l.pattern)
	}
	self := rds.Addr{IP: l.local.IP, Port: t.port}
	for i := range t.peers {
		p := &t.peers[i]
		p.addr = rds.Addr{IP: l.remote.IP, Port: l.remote.Port + uint16(i), Node: l.remote.Node}
		p.outward, p.inward = newRoute(self, p.addr, l.headerLen()), newRoute(p.addr, self, l.headerLen())
		p.slots = make([]slot, l.Depth)
	}
	return t, errors.Join(t.allocateRDMA(), t.openWord())
}

// run works until ctx ends or something is wrong.
func (t *task) run(ctx context.Context) error {
	for {
		if err := t.step(ctx); err != nil {
			if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
				return nil
			}
			return fmt.Errorf("task on port %d: %w", t.port, err)
		}
	}
}

// step sends all that it can, then handles one batch of datagrams.
func (t *task) step(ctx context.Context) error {
	if err := t.takeNotifications(); err != nil {
		return err
	}
	held, err := t.sendAll(ctx)
	if err != nil {
		return err
	}
	t.meter.add(&t.recent)
	n, err := t.wait(ctx, held)
	if n == 0 {
		return err
	}
	now := t.now()
	for i := range t.in[:n] {
		if err := t.receive(ctx, &t.in[i], now); err != nil {
			return fmt.Errorf("datagram from %v: %w", t.in[i].Addr, err)
		}
	}
	return nil
}

// wait receives datagrams, but returns without any when held sends may go on.
func (t *task) wait(ctx context.Context, held hold) (int, error) {
	switch held {
	case heldByCompletion:
		// A completion needs nothing of either task, so this wait ends. But
		// what has arrived comes first, or its round trips would look longer.
		t.in[0].Flags = rds.DontWait
		n, err := t.socket.RecvBatch(ctx, t.in)
		t.in[0].Flags = 0
		if errors.Is(err, syscall.EAGAIN) {
			return t.socket.Await(ctx, t.in)
		}
		return n, err
	case heldBySocket:
		brief, cancel := context.WithTimeout(ctx, retryAfter)
		defer cancel()
		n, err := t.socket.RecvBatch(brief, t.in)
		if errors.Is(err, context.DeadlineExceeded) {
			err = nil
		}
		return n, err
	default:
		return t.socket.RecvBatch(ctx, t.in)
	}
}

func (t *task) takeNotifications() error {
	for t.completions > 0 || t.congested > 0 {
		n, ok := t.socket.Notification()
		if !ok {
			break
		}
		if n.Kind == rds.Completed {
			t.completions--
			if err := t.completed(n); err != nil {
				return err
			}
			continue
		}
		// A destination that is still congested refuses the next send, and
		// that asks for another notification.
		for i := range t.peers {
			t.peers[i].congested = false
		}
		t.congested = 0
	}
	return nil
}

// receive checks one datagram and accounts for it.
func (t *task) receive(ctx context.Context, m *rds.Message, now time.Duration) error {
	if m.Size == 0 {
		return nil // it answers a ping, or came with a read that is fenced in software
	}
	index := m.Addr.Port - t.remote.Port
	if index >= t.Tasks {
		return errors.New("no task of the peer has that port; is another run using these ports? Choose others with -p")
	}
	p, data, headerLen := &t.peers[index], m.Data[:m.N], t.headerLen()
	if m.Size < headerLen {
		return fmt.Errorf("%d bytes are too few for a header", m.Size)
	}
	h := parseHeader(data)
	if t.Trace {
		t.log.Printf("port %d received from %v: %+v", t.port, m.Addr, h)
	}
	if headerLen > atRetry && data[atRetry] != 0 && int32(h.seq-p.recvSeq) < 0 {
		return nil // a peer with --async repeated it
	}
	if err := t.checkHeader(p, &h, m); err != nil {
		return err
	}
	if t.Verify {
		if err := checkPayload(data[headerLen:], t.pattern); err != nil {
			return err
		}
	}
	p.recvSeq++
	t.recent.bytes += uint64(m.Size)
	s := &p.slots[h.index]
	if h.op == opRequest {
		p.received++
		t.recent.received++
		if t.atomics() {
			return t.addToWord(ctx, p, h.rdma)
		}
		if t.Mode == ModeRanges {
			return t.moveRanges(ctx, p, &h)
		}
		return t.acceptRDMA(s, h.rdma, m.Cookie)
	}
	p.acked++
	rtt := now - s.sentAt
	t.recent.roundTrips = append(t.recent.roundTrips, rtt)
	if t.outlier > 0 && rtt > t.outlier {
		t.log.Printf("Found RTT = %#x", rtt.Microseconds())
	}
	if t.Mode == ModeRanges {
		t.countRanges()
		return nil
	}
	return t.finishRDMA(s, h.rdma)
}

func (t *task) checkHeader(p *peer, h *header, m *rds.Message) error {
	size, number, room := t.RequestSize, p.received, p.received-p.replied < uint64(t.Depth)
	if h.op == opAck {
		size, number, room = t.AckSize, p.acked, p.acked < p.requested
	}
	switch index := uint16(number % uint64(t.Depth)); {
	case h.op != opRequest && h.op != opAck:
		return fmt.Errorf("corrupt header: op %d is neither request nor ack", h.op)
	case m.Size != int(size):
		return fmt.Errorf("it has %d bytes, not %d", m.Size, size)
	case !p.inward.matches(m.Data) || m.Addr.IP.WithZone("") != p.addr.IP.WithZone(""):
		return fmt.Errorf("its source or its header's addresses are not those of a message from %v to port %d", p.addr, t.port)
	case int32(h.seq-p.recvSeq) > 0 && t.RDMASize > 0:
		return fmt.Errorf("it is number %d where %d is due: an ack is lost if its RDMA operation fails, as it may when a link "+
			"breaks; see the peer's output", h.seq, p.recvSeq)
	case h.seq != p.recvSeq:
		return fmt.Errorf("it is number %d where %d is due: datagrams were lost, repeated or reordered", h.seq, p.recvSeq)
	case h.index != index:
		return fmt.Errorf("corrupt header: slot %d where %d is due", h.index, index)
	case !room:
		return errors.New("it is a request beyond the depth, or an ack of nothing")
	}
	return nil
}
