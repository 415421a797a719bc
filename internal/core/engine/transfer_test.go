package engine_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// operation is an RDMA operation of 1 MiB on a use-once key. Its source holds
// payload 1, and its sink zeros.
type operation struct {
	endpoint.Outgoing
	initiator, owner *socket
	source, sink     []byte
}

func newOperation(initiator, owner *socket, kind mr.Access) *operation {
	op := &operation{initiator: initiator, owner: owner, source: slices.Clone(payload(1, mebibyte)), sink: make([]byte, mebibyte)}
	local, remote := op.source, op.sink
	if kind == mr.RemoteRead {
		local, remote = remote, local
	}
	cookie, err := owner.Register(remote, kind, true)
	must(owner.host.t, err)
	op.To, op.Flags = owner.Addr(), endpoint.Notify
	op.Transfer = &endpoint.Transfer{Op: kind, Cookie: cookie, Local: [][]byte{local[:1000], local[1000:]}}
	return op
}

func (op *operation) start() {
	op.owner.host.t.Helper()
	must(op.owner.host.t, op.initiator.Send(patient(op.owner.host.t), op.Outgoing))
}

func (op *operation) wantStatus(want endpoint.Status) {
	op.owner.host.t.Helper()
	op.initiator.expectNotification(want)
}

// finish waits until the link has carried all that is left, and wants no
// further datagram or notification.
func (op *operation) finish() {
	t := op.owner.host.t
	t.Helper()
	greet(op.initiator, op.owner)
	if n, err := op.initiator.RecvNotification(patient(t), endpoint.DontWait); err == nil {
		t.Errorf("got a second notification, %+v", n)
	}
}

func (op *operation) wantData() {
	op.owner.host.t.Helper()
	if !bytes.Equal(op.sink, payload(1, mebibyte)) {
		op.owner.host.t.Error("the data did not arrive intact")
	}
}

func wantUntouched(t *testing.T, buf []byte) {
	t.Helper()
	if !bytes.Equal(buf, make([]byte, len(buf))) {
		t.Error("memory was written to after it was given back")
	}
}

// halfway starts an operation whose data the returned end holds back in part.
func halfway(t *testing.T, kind mr.Access) (*operation, *end) {
	p, a, b := relayedPair(t, enginetest.Config{})
	op, held, reader, writer := newOperation(a, b, kind), p.lower, b, a
	if kind == mr.RemoteRead {
		held, reader, writer = p.higher, a, b
	}
	held.inject(partOfFrame)
	op.start()
	awaitHalfFrame(t, reader, writer)
	return op, held
}

func TestAFreeStopsAWriteInProgress(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"free", "close"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			op, held := halfway(t, mr.RemoteWrite)
			if how == "free" {
				must(t, op.owner.Unregister(op.Transfer.Cookie))
			} else {
				_, err := op.owner.Close()
				must(t, err)
				op.owner = op.owner.host.bind(op.To.Port)
			}
			clear(op.sink)
			_, err := op.owner.Register(op.sink, mr.RemoteWrite, true)
			must(t, err)
			held.inject(fault{})
			op.wantStatus(endpoint.RemoteError)
			op.finish()
			wantUntouched(t, op.sink)
		})
	}
}

func TestAReadInProgressSeesNothingOfAFreedRegionsNextUse(t *testing.T) {
	t.Parallel()
	op, held := halfway(t, mr.RemoteRead)
	must(t, op.owner.Unregister(op.Transfer.Cookie))
	clear(op.source)
	held.inject(fault{})
	op.wantStatus(endpoint.Delivered)
	op.wantData()
	op.owner.expect(op.initiator.Addr(), nil)
	op.finish()
}

func TestAWithdrawnOperationGivesBackItsMemory(t *testing.T) {
	t.Parallel()
	for name, kind := range map[string]mr.Access{"read": mr.RemoteRead, "write": mr.RemoteWrite} {
		for _, how := range []string{"cancel", "close"} {
			t.Run(name+", "+how, func(t *testing.T) {
				t.Parallel()
				op, held := halfway(t, kind)
				if how == "cancel" {
					must(t, op.initiator.Cancel(op.To))
					op.wantStatus(endpoint.Canceled)
				} else {
					op.initiator.set(endpoint.Linger, 0)
					failures, err := op.initiator.Close()
					if want := []endpoint.Failure{{To: op.To, Status: endpoint.Undelivered, Count: 1}}; !slices.Equal(failures, want) {
						t.Errorf("Close gave %+v and error %v, want %+v", failures, err, want)
					}
					op.initiator = op.initiator.host.bind(op.initiator.Addr().Port)
				}
				for _, segment := range op.Transfer.Local {
					clear(segment)
				}
				held.inject(fault{})
				if kind == mr.RemoteWrite { // it had left, so it arrives, and as it was
					op.owner.expect(op.initiator.Addr(), nil)
					op.wantData()
				}
				op.finish()
				if kind == mr.RemoteRead {
					wantUntouched(t, op.sink)
				}
				op.owner.host.wantCounter("conn_reset", 0)
			})
		}
	}
}

// cuts are the places at which a link may break during an operation.
var cuts = map[string]cutOff{
	"before a write":                   {mr.RemoteWrite, false, 0},
	"in a write":                       {mr.RemoteWrite, false, 5000},
	"between a write and its datagram": {mr.RemoteWrite, false, header + mebibyte},
	"before a write's acknowledgement": {mr.RemoteWrite, true, 0},
	"in a read's request":              {mr.RemoteRead, false, 20},
	"in a read's reply":                {mr.RemoteRead, true, 5000},
	"between a read and its datagram":  {mr.RemoteRead, false, header},
	"before a read's acknowledgement":  {mr.RemoteRead, true, header + mebibyte},
}

const header = wire.HeaderLen

type cutOff struct {
	kind      mr.Access
	backwards bool // the cut strikes what the owner writes
	after     int
}

// strike starts an operation, and cuts it off.
func (c cutOff) strike(t *testing.T) (op *operation, a, b *socket) {
	// Heartbeats would shift the offsets.
	p, a, b := relayedPair(t, enginetest.Config{PeerTimeout: 10 * testnet.Patience})
	op, struck := newOperation(a, b, c.kind), p.lower
	if c.backwards {
		struck = p.higher
	}
	struck.inject(fault{after: c.after, action: cut})
	op.start()
	return op, a, b
}

func TestAnOperationThatIsCutOffCompletesOnce(t *testing.T) {
	t.Parallel()
	for name, c := range cuts {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			op, a, b := c.strike(t)
			b.expect(a.Addr(), nil)
			if c.kind == mr.RemoteWrite { // the owner has its memory back, and no repeat may touch it
				op.wantData()
				clear(op.sink)
			}
			op.wantStatus(endpoint.Delivered)
			if op.finish(); c.kind == mr.RemoteWrite {
				wantUntouched(t, op.sink)
			} else {
				op.wantData()
			}
			a.host.awaitCounter("conn_reset", 1)
			b.host.wantCounter("recv_rdma_refused", 0)
			if b.Unregister(op.Transfer.Cookie) == nil {
				t.Error("the key is not spent")
			}
		})
	}
}

func TestCompletionsNeedNoLaterTraffic(t *testing.T) {
	t.Parallel()
	// Not even a heartbeat comes to the rescue.
	_, a, b := relayedPair(t, enginetest.Config{PeerTimeout: 10 * testnet.Patience})
	cookie, err := b.Register(make([]byte, 8192), mr.RemoteRead|mr.RemoteWrite, false)
	must(t, err)
	for _, transfer := range []endpoint.Transfer{
		{Op: mr.RemoteWrite}, {Op: mr.RemoteWrite, Silent: true},
		{Op: mr.RemoteRead}, {Op: mr.RemoteRead, Silent: true}, {Op: mr.RemoteRead, NoFence: true},
	} {
		for _, count := range []int{1, 15, 17, 40} {
			for token := range count {
				transfer.Cookie, transfer.Local = cookie, [][]byte{make([]byte, 8192)}
				must(t, a.Send(patient(t), endpoint.Outgoing{To: b.Addr(), Flags: endpoint.Notify, Token: uint64(token), Transfer: &transfer}))
			}
			seen := map[uint64]bool{}
			for range count {
				n, err := a.RecvNotification(patient(t), 0)
				if err != nil || n.Status != endpoint.Delivered || seen[n.Token] {
					t.Fatalf("got %+v and error %v after %d of %d", n, err, len(seen), count)
				}
				seen[n.Token] = true
			}
			if held := a.host.State(false).Sockets[0].Unacknowledged; held != 0 {
				t.Fatalf("%d bytes are still held", held)
			}
		}
	}
}

func TestASpentKeyStaysDeadWhileItsMemoryIsReused(t *testing.T) {
	t.Parallel()
	_, a, b := relayedPair(t, enginetest.Config{})
	buf, data := make([]byte, 64), [][]byte{payload(1, 64)}
	var first mr.Cookie
	write := func(cookie mr.Cookie, want endpoint.Status) {
		op := operation{initiator: a, owner: b, Outgoing: endpoint.Outgoing{
			To: b.Addr(), Flags: endpoint.Notify, Transfer: &endpoint.Transfer{Op: mr.RemoteWrite, Cookie: cookie, Local: data},
		}}
		op.start()
		op.wantStatus(want)
	}
	for range 300 {
		cookie, err := b.Register(buf, mr.RemoteWrite, true)
		must(t, err)
		if first == 0 {
			first = cookie
		} else {
			write(first, endpoint.RemoteError)
		}
		wantUntouched(t, buf)
		b.expectNothing() // also orders that look before the write, for the race detector
		write(cookie, endpoint.Delivered)
		b.expect(a.Addr(), nil)
		clear(buf)
	}
}
