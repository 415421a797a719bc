//go:build linux && !gords_portable

package scenario

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
)

// tail is how many datagrams a flow sends after its faults. All must arrive.
const tail = 50

// flow is a stream as the tests see it.
type flow struct {
	from, to *party
	stream   Stream
}

func newFlow(from, to *party, port uint16, sizes Sizes) *flow {
	return &flow{from, to, Stream{From: netip.AddrPortFrom(from.addr, mainPort), To: netip.AddrPortFrom(to.addr, port), Sizes: sizes}}
}

// startFlows starts count datagrams each way, or endless flows for 0.
func startFlows(t *testing.T, a, b *party, sizes Sizes, count int) (forth, back *flow) {
	t.Helper()
	forth, back = newFlow(a, b, mainPort, sizes), newFlow(b, a, mainPort, sizes)
	for _, f := range []*flow{forth, back} {
		f.collect(t)
		f.send(t, 0, count)
	}
	return forth, back
}

func (f *flow) String() string { return f.from.name + " to " + f.to.name }

func (f *flow) collect(t *testing.T) {
	t.Helper()
	order(t, f.to, "Collect", f.stream)
}

func (f *flow) send(t *testing.T, first, count int) {
	t.Helper()
	stream := f.stream
	stream.First, stream.Count = first, count
	order(t, f.from, "Send", stream)
}

// fill congests the destination, and returns the next number.
func (f *flow) fill(t *testing.T) (next int) {
	t.Helper()
	check(t, try(f.from.remote, "Party.Fill", f.stream, &next))
	return next
}

func (p *party) progress(t *testing.T) (progress Progress) {
	t.Helper()
	check(t, try(p.remote, "Party.Progress", None{}, &progress))
	if progress.Err != "" {
		t.Fatalf("%s: %s", p.name, progress.Err)
	}
	return progress
}

func (f *flow) arrived(t *testing.T) []int {
	t.Helper()
	return f.to.progress(t).Arrived[f.stream.To.Port()]
}

// awaitTraffic waits until a datagram sent after this call has arrived on each
// of the endless flows.
func awaitTraffic(t *testing.T, flows ...*flow) {
	t.Helper()
	var next []int
	for _, f := range flows {
		next = append(next, f.from.progress(t).Next)
	}
	for i, f := range flows {
		f.await(t, next[i]+1)
	}
}

// await waits for that number or a later one, and returns all that arrived.
func (f *flow) await(t *testing.T, number int) (arrived []int) {
	t.Helper()
	waitFor(t, fmt.Sprintf("datagram %d from %v", number, f), func() bool {
		arrived = f.arrived(t)
		return len(arrived) > 0 && arrived[len(arrived)-1] >= number
	})
	return arrived
}

// finish ends an endless flow with a tail, and returns what arrived and the
// number after the last.
func (f *flow) finish(t *testing.T) (arrived []int, end int) {
	t.Helper()
	order(t, f.from, "Stop", None{})
	waitFor(t, f.from.name+" to stop sending", func() bool {
		progress := f.from.progress(t)
		end = progress.Next + tail
		return !progress.Sending
	})
	f.send(t, end-tail, tail)
	return f.await(t, end-1), end
}

// requireExact holds that the numbers from first up to end arrived once and in order.
func (f *flow) requireExact(t *testing.T, arrived []int, first, end int) {
	t.Helper()
	for i, number := range arrived {
		if number != first+i {
			t.Fatalf("%v: %d arrived in place of %d: %v", f, number, first+i, arrived[max(0, i-3):min(len(arrived), i+8)])
		}
	}
	if len(arrived) != end-first {
		t.Fatalf("%v: %d datagrams arrived, want %d", f, len(arrived), end-first)
	}
}

// requireOrdered is for where the kernel's protocol allows loss. It holds that
// nothing came twice or out of order, and that the tail is whole.
func (f *flow) requireOrdered(t *testing.T, arrived []int, end int) {
	t.Helper()
	for i := 1; i < len(arrived); i++ {
		if arrived[i] <= arrived[i-1] {
			t.Fatalf("%v: %d arrived after %d", f, arrived[i], arrived[i-1])
		}
	}
	f.requireExact(t, arrived[max(0, len(arrived)-tail):], end-tail, end)
}

func (f *flow) requireCount(t *testing.T, count int) {
	t.Helper()
	f.requireExact(t, f.await(t, count-1), 0, count)
}

func (f *flow) finishExact(t *testing.T) {
	t.Helper()
	arrived, end := f.finish(t)
	f.requireExact(t, arrived, 0, end)
	t.Logf("%v: all %d arrived once and in order", f, end)
}

// secondLife is the first number that a restarted party sends.
const secondLife = 1 << 24

// finishRestarted holds that a beginning of what the sender's first life sent
// arrived, and then all of the second.
func (f *flow) finishRestarted(t *testing.T) {
	t.Helper()
	arrived, end := f.finish(t)
	cut := slices.IndexFunc(arrived, func(number int) bool { return number >= secondLife })
	f.requireExact(t, arrived[:cut], 0, cut)
	f.requireExact(t, arrived[cut:], secondLife, end)
}
