//go:build linux && !gords_portable

package softdev

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
)

// fifo is a queue that stops allocating once it has grown.
type fifo[T any] struct {
	items []T
	head  int
}

func (f *fifo[T]) len() int { return len(f.items) - f.head }

func (f *fifo[T]) first() *T { return &f.items[f.head] }

func (f *fifo[T]) push(item T) {
	if f.head > f.len() {
		f.items, f.head = slices.Delete(f.items, 0, f.head), 0
	}
	f.items = append(f.items, item)
}

func (f *fifo[T]) pop() T {
	f.head++
	return f.items[f.head-1]
}

// channel keeps one byte in its pipe while it has events.
type channel struct {
	resource
	device *device
	pipe   [2]int
	events []*completionQueue
	token  [1]byte
}

func (d *device) NewChannel(vector int) (verbs.Channel, error) {
	if err := d.enter(CallNewChannel, netip.Addr{}); err != nil {
		return nil, err
	}
	defer d.unlock()
	if vector < 0 || vector >= vectors {
		return nil, unix.EINVAL
	}
	d.stats.Vectors[vector]++
	c := &channel{device: d}
	if err := unix.Pipe2(c.pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, err
	}
	c.resource = d.child("channel", &d.usage.Channels)
	return c, nil
}

func (c *channel) Descriptor() int { return c.pipe[0] }

func (c *channel) setEvents(events []*completionQueue) {
	switch {
	case len(c.events) == 0 && len(events) > 0:
		_, _ = unix.Write(c.pipe[1], c.token[:])
	case len(c.events) > 0 && len(events) == 0:
		_, _ = unix.Read(c.pipe[0], c.token[:])
	}
	c.events = events
}

func (c *channel) Next() (verbs.CQ, error) {
	c.lock()
	defer c.unlock()
	c.stats.Events++
	if err := c.usable(); err != nil || len(c.events) == 0 {
		return nil, err
	}
	q := c.events[0]
	c.setEvents(slices.Delete(c.events, 0, 1))
	return q, nil
}

func (c *channel) Close() error {
	c.lock()
	defer c.unlock()
	if err := c.release(); err != nil {
		return err
	}
	_ = unix.Close(c.pipe[1])
	return unix.Close(c.pipe[0])
}

type completionQueue struct {
	resource
	channel *channel
	size    int
	entries fifo[entry]
	armed   bool
	armCall Call       // which queue of a pair it serves
	peer    netip.Addr // of that pair
}

// entry is a completion, and the slots that polling it frees.
type entry struct {
	verbs.Completion
	used  *int
	slots int
}

func (c *channel) NewCQ(entries int) (verbs.CQ, error) {
	if err := c.device.enter(CallNewCQ, netip.Addr{}); err != nil {
		return nil, err
	}
	defer c.unlock()
	if entries < 1 {
		return nil, unix.EINVAL
	}
	return &completionQueue{resource: c.child("completion queue", &c.usage.CQs), channel: c, size: entries}, nil
}

func (q *completionQueue) add(e entry) {
	if q.entries.len() == q.size {
		_ = q.misused("completion queue overrun")
		return
	}
	q.entries.push(e)
	if q.armed && (e.Status != verbs.Flushed || !q.quirks.SilentFlush) {
		q.armed = false
		q.channel.setEvents(append(q.channel.events, q))
	}
}

func (q *completionQueue) Poll(dst []verbs.Completion) (int, error) {
	q.lock()
	defer q.unlock()
	n := min(len(dst), q.entries.len())
	q.stats.Polls += min(n, 1)
	q.stats.EmptyPolls += 1 - min(n, 1)
	for i := range n {
		e := q.entries.pop()
		dst[i] = e.Completion
		*e.used -= e.slots
	}
	return n, q.usable()
}

func (q *completionQueue) Arm() error {
	if err := q.called(q.armCall, q.peer); err != nil {
		return err
	}
	q.lock()
	defer q.unlock()
	q.armed = true
	q.stats.Arms++
	return q.usable()
}

func (q *completionQueue) Close() error {
	_ = q.command(CallDestroy, netip.Addr{})
	q.lock()
	defer q.unlock()
	if err := q.release(); err != nil {
		return err
	}
	q.channel.setEvents(slices.DeleteFunc(q.channel.events, func(other *completionQueue) bool { return other == q }))
	return nil
}
