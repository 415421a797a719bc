package call

import (
	"cmp"
	"container/list"
	"context"
	"sync"
	"time"

	"github.com/gords/gords/rds"
)

// callOverhead is what a call counts besides its body: its goroutine and context.
const callOverhead = 8 << 10

// budget is the server's account of memory.
type budget struct {
	mu       sync.Mutex
	free     int
	held     map[rds.Addr]int
	closed   bool
	released chan struct{} // closed once the budget is, and nothing is held
}

func (b *budget) init(limit int) {
	b.free, b.held, b.released = limit, map[rds.Addr]int{}, make(chan struct{})
}

// admit charges a new call to its client, or returns why not.
func (b *budget) admit(client rds.Addr, bytes int) (reason uint64, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return failedStopping, false
	}
	return failedBusy, b.add(client, bytes)
}

// adjust changes the charge of an admitted call. Only an increase can fail.
func (b *budget) adjust(client rds.Addr, bytes int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.add(client, bytes)
}

func (b *budget) add(client rds.Addr, bytes int) bool {
	held := b.held[client] + bytes
	if bytes > 0 && held > b.free-bytes {
		return false
	}
	b.free -= bytes
	if held > 0 {
		b.held[client] = held
		return true
	}
	delete(b.held, client)
	if b.closed && len(b.held) == 0 {
		close(b.released)
	}
	return true
}

// close admits no more calls. The channel is closed when the last has ended.
func (b *budget) close() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.closed && len(b.held) == 0 {
		close(b.released)
	}
	b.closed = true
	return b.released
}

// slots limits the running handlers. Clients with waiting requests take turns.
type slots struct {
	mu     sync.Mutex
	free   int
	queues map[rds.Addr]*queue
	turns  list.List // of *queue
	// A request waits until no slot has changed hands for maxWait.
	maxWait  time.Duration
	passedAt time.Time
}

// queue holds one client's waiting requests.
type queue struct {
	client  rds.Addr
	waiting list.List // of chan struct{}
	turn    *list.Element
}

func (s *slots) init(limit int, maxWait time.Duration) {
	s.free, s.maxWait, s.queues = limit, maxWait, map[rds.Addr]*queue{}
}

// take waits for a slot until ctx ends, or the handlers seem stuck. They may be
// waiting, through other servers, for this very request.
func (s *slots) take(ctx context.Context, client rds.Addr) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.free > 0 {
		s.free--
		return nil
	}
	q := s.queues[client]
	if q == nil {
		q = &queue{client: client}
		q.turn, s.queues[client] = s.turns.PushBack(q), q
	}
	granted := make(chan struct{})
	place := q.waiting.PushBack(granted)
	for left := s.maxWait; left > 0 && ctx.Err() == nil; left = s.maxWait - time.Since(s.passedAt) {
		s.mu.Unlock()
		select {
		case <-granted:
		case <-ctx.Done():
		case <-time.After(left):
		}
		s.mu.Lock()
		select {
		case <-granted:
			return nil
		default:
		}
	}
	s.leave(q, place)
	return cmp.Or(ctx.Err(), errStalled)
}

func (s *slots) leave(q *queue, place *list.Element) {
	q.waiting.Remove(place)
	if q.waiting.Len() == 0 {
		s.turns.Remove(q.turn)
		delete(s.queues, q.client)
	}
}

func (s *slots) give() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.turns.Len() == 0 {
		s.free++
		return
	}
	q := s.turns.Front().Value.(*queue)
	s.turns.MoveToBack(q.turn)
	s.passedAt = time.Now()
	close(q.waiting.Front().Value.(chan struct{}))
	s.leave(q, q.waiting.Front())
}
