//go:build linux && !gords_portable

package ibtest

import (
	"bytes"
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
)

const blockSize = 8192

// blocks is a client that owns memory, and a server that reads and writes it.
type blocks struct {
	t              *testing.T
	client, server *node
	owner, worker  *engine.Port
	token          uint64
}

func startBlocks(t *testing.T) *blocks { return startBlocksOf(t, nil) }

// startBlocksOf has the client make the given offer.
func startBlocksOf(t *testing.T, offer *ext.Offer) *blocks {
	nodes := plan(t, 2)
	nodes[0].config.Offer, nodes[0].config.Allow = offer, only(nodes[1])
	start(nodes...)
	b := &blocks{t: t, client: nodes[0], server: nodes[1], owner: nodes[0].bind(), worker: nodes[1].bind()}
	b.settle()
	b.client.awaitLink(b.server, "rdma")
	b.settle()
	return b
}

// settle sends a plain datagram, and reports whether an operation's came before it.
func (b *blocks) settle() (announced bool) {
	must(b.t, b.worker.Send(b.server.ctx, datagram(b.owner, nil)))
	for {
		r, err := b.owner.Recv(b.client.ctx, endpoint.Payload{}, 0)
		if must(b.t, err); r.Size == 0 {
			break
		}
		if announced {
			b.t.Error("an operation's datagram came twice")
		}
		announced = true
	}
	_, err := b.worker.Flush(b.server.ctx)
	must(b.t, err)
	return announced
}

func filled(fill byte) []byte { return bytes.Repeat([]byte{fill}, blockSize) }

func (b *blocks) expose(fill byte) ([]byte, mr.Cookie) {
	block := filled(fill)
	cookie, err := b.owner.Register(block, mr.RemoteRead|mr.RemoteWrite, true)
	must(b.t, err)
	return block, cookie
}

func (b *blocks) begin(op mr.Access, cookie mr.Cookie, local []byte) {
	b.token++
	m := datagram(b.owner, []byte("done"))
	m.Flags, m.Token, m.Transfer = endpoint.Notify, b.token, &endpoint.Transfer{Op: op, Cookie: cookie, Local: [][]byte{local}}
	must(b.t, b.worker.Send(b.server.ctx, m))
}

// outcome returns the one notification of the operation, and whether the client got its datagram.
func (b *blocks) outcome() (_ endpoint.Status, announced bool) {
	b.t.Helper()
	note, err := b.worker.RecvNotification(b.server.ctx, 0)
	must(b.t, err)
	announced = b.settle()
	if extra, err := b.worker.RecvNotification(b.server.ctx, endpoint.DontWait); note.Token != b.token || !errors.Is(err, unix.EAGAIN) {
		b.t.Errorf("notifications %+v and %+v, want one with token %d", note, extra, b.token)
	}
	return note.Status, announced
}

func (b *blocks) wantOutcome(want endpoint.Status) {
	b.t.Helper()
	if status, announced := b.outcome(); status != want || announced != (want == endpoint.Delivered) {
		b.t.Errorf("status %d, datagram delivered %t; want status %d", status, announced, want)
	}
}

func TestDeviceCarriesOutOperationsAndSpendsKeys(t *testing.T) {
	b := startBlocks(t)
	plain := startFlow(b.server, b.client, 10_000)
	for _, op := range []mr.Access{mr.RemoteWrite, mr.RemoteRead} {
		block, cookie := b.expose(1)
		local := filled(2)
		b.begin(op, cookie, local)
		if b.wantOutcome(endpoint.Delivered); !bytes.Equal(block, local) {
			t.Errorf("operation %d moved the wrong bytes", op)
		}
		again := filled(3)
		b.begin(op, cookie, again)
		if b.wantOutcome(endpoint.RemoteError); !bytes.Equal(block, local) || !bytes.Equal(again, filled(3)) {
			t.Errorf("operation %d on a spent key touched memory", op)
		}
		advance(plain)
		b.client.awaitLink(b.server, "rdma")
	}
	if n := b.client.counter("recv_rdma_bytes"); n != 0 {
		t.Errorf("the owner's software moved %d bytes", n)
	}
}

func TestBrokenOperationCompletesOnceOrWithLinuxsProtocolIsDropped(t *testing.T) {
	for name, c := range map[string]struct {
		at               verbs.Opcode
		fault            softdev.Verdict
		moved, announced bool
	}{
		"before the transfer":    {verbs.OpWrite, softdev.BreakBefore, false, false},
		"during the transfer":    {verbs.OpWrite, softdev.BreakAfter, true, false},
		"between the two":        {verbs.OpSendImmediate, softdev.BreakBefore, true, false},
		"after the send as well": {verbs.OpSendImmediate, softdev.BreakAfter, true, true},
	} {
		strike := func(b *blocks, cookie mr.Cookie) (status endpoint.Status, announced bool, writes int) {
			struck := false
			b.server.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
				if work.Op == verbs.OpWrite {
					writes++
				}
				if writes > 0 && work.Op == c.at && !struck {
					struck = true
					return c.fault
				}
				return softdev.Proceed
			})
			b.begin(mr.RemoteWrite, cookie, filled(2))
			status, announced = b.outcome()
			b.server.OnWork(nil)
			return status, announced, writes
		}
		t.Run(name, func(t *testing.T) {
			b := startBlocks(t)
			block, cookie := b.expose(1)
			if status, announced, _ := strike(b, cookie); status != endpoint.Delivered || !announced || !bytes.Equal(block, filled(2)) {
				t.Errorf("status %d; datagram delivered %t, first byte %d", status, announced, block[0])
			}
			if b.owner.Unregister(cookie) == nil {
				t.Error("the key is not spent")
			}
		})
		t.Run(name+" with Linux's protocol", func(t *testing.T) {
			b := startBlocksOf(t, &ext.Offer{})
			block, cookie := b.expose(1)
			status, announced, writes := strike(b, cookie)
			// A datagram that reached the peer's device may or may not have been read.
			if status != endpoint.Dropped || announced && !c.announced || bytes.Equal(block, filled(2)) != c.moved || writes != 1 {
				t.Errorf("status %d after %d writes; datagram delivered %t, first byte %d", status, writes, announced, block[0])
			}
			if spent := b.owner.Unregister(cookie) != nil; spent != announced {
				t.Errorf("key spent %t, datagram delivered %t", spent, announced)
			}
		})
	}
}

func TestOperationsAndKeysOutliveTheRemovalOfADevice(t *testing.T) {
	for _, side := range []string{"owner", "initiator"} {
		t.Run(side, func(t *testing.T) {
			b := startBlocks(t)
			victim := map[string]*node{"owner": b.client, "initiator": b.server}[side]
			block, cookie := b.expose(1)
			later, laterCookie := b.expose(1)
			held := make(chan struct{}, 1)
			b.server.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
				if work.Op != verbs.OpWrite {
					return softdev.Proceed
				}
				select {
				case held <- struct{}{}:
				default:
				}
				return softdev.Hold
			})
			b.begin(mr.RemoteWrite, cookie, filled(2))
			testnet.WaitFor(t, "the write to be posted", func() bool { return len(held) > 0 })
			victim.Remove()
			b.server.OnWork(nil)
			if b.wantOutcome(endpoint.Delivered); !bytes.Equal(block, filled(2)) {
				t.Error("the write did not go on over TCP")
			}
			block, cookie = b.expose(1)
			b.client.awaitLink(b.server, "tcp")
			testnet.WaitFor(t, "the device to be released", func() bool { return victim.Usage() == softdev.Usage{} })

			b.begin(mr.RemoteWrite, cookie, filled(3))
			b.wantOutcome(endpoint.Delivered)
			victim.Restore()
			b.client.awaitLink(b.server, "rdma")
			b.begin(mr.RemoteWrite, laterCookie, filled(4))
			b.wantOutcome(endpoint.Delivered)
			if !bytes.Equal(block, filled(3)) || !bytes.Equal(later, filled(4)) {
				t.Errorf("the blocks begin with %d and %d, want 3 and 4", block[0], later[0])
			}
		})
	}
}

func TestHeldWriteCannotTouchAFreedRegion(t *testing.T) {
	b := startBlocks(t)
	block, cookie := b.expose(1)
	posted := b.server.Stats().Requests
	b.server.OnWork(func(netip.Addr, verbs.Work) softdev.Verdict { return softdev.Hold })
	b.begin(mr.RemoteWrite, cookie, filled(2))
	testnet.WaitFor(t, "the write to be posted", func() bool { return b.server.Stats().Requests > posted })
	must(t, b.owner.Unregister(cookie))
	_, err := b.owner.Register(block, mr.RemoteWrite, true)
	must(t, err)
	b.server.OnWork(nil)
	if b.wantOutcome(endpoint.RemoteError); !bytes.Equal(block, filled(1)) {
		t.Error("the late write landed")
	}
}
