package engine_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// No heartbeat may come to the rescue of a call that missed its wake-up.
func TestNoCallMissesItsWakeUp(t *testing.T) {
	for name, c := range map[string]struct {
		procs  int
		config enginetest.Config
	}{
		"default":                    {4, enginetest.Config{}},
		"no spinning":                {4, enginetest.Config{Spin: -1}},
		"one processor":              {1, enginetest.Config{}},
		"busy polling":               {4, enginetest.Config{BusyPoll: true}},
		"busy polling one processor": {1, enginetest.Config{BusyPoll: true}},
	} {
		t.Run(name, func(t *testing.T) {
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(c.procs))
			addrs := testnet.Addrs(t, 2)
			c.config.Addr, c.config.PeerTimeout = addrs[0], 10*testnet.Patience
			a := startSocket(t, c.config)
			c.config.Addr = addrs[1]
			b := startSocket(t, c.config)
			pingPongs(t, a.host, b.host, 1, 100)
			pingPongs(t, a.host, b.host, 32, 15)
			crowdOneSocket(t, a, b)
			startStreams(t, stream{a, b, 12, []int{0, mebibyte, 60_000}}, stream{b, a, 2000, []int{64}})()
		})
	}
}

// pingPongs has pairs of sockets exchange datagrams in lockstep.
func pingPongs(t *testing.T, here, there *host, pairs, rounds int) {
	var tasks []func(context.Context) error
	for range pairs {
		a, b := here.bind(0), there.bind(0)
		out, back := stream{a, b, 1, []int{64}}, stream{b, a, 1, []int{64}}
		for _, steps := range [][2]func(context.Context) error{{out.send, back.receive}, {out.receive, back.send}} {
			tasks = append(tasks, func(ctx context.Context) (err error) {
				for i := 0; i < 2*rounds && err == nil; i++ {
					err = steps[i%2](ctx)
				}
				return err
			})
		}
	}
	must(t, background(t, tasks...)())
}

// crowdOneSocket has many goroutines send on a and receive on b. Each receiver
// must see each sender's datagrams in order, and all together each one once.
func crowdOneSocket(t *testing.T, a, b *socket) {
	const crowd, each = 16, 100
	var seen [crowd * each]atomic.Bool
	var tasks []func(context.Context) error
	for worker := range crowd {
		tasks = append(tasks, func(ctx context.Context) (err error) {
			for i := 0; i < each && err == nil; i++ {
				m := datagram(b.Addr(), binary.BigEndian.AppendUint16(nil, uint16(worker*each+i)))
				if i%25 == 0 {
					m.More = [][]byte{payload(0, 100_000)}
				}
				err = a.Send(ctx, m)
			}
			return err
		}, func(ctx context.Context) error {
			var next [crowd]uint16
			buf := make([]byte, 128<<10)
			for range each {
				if _, err := b.Recv(ctx, endpoint.Payload{Data: buf}, 0); err != nil {
					return err
				}
				number := binary.BigEndian.Uint16(buf)
				if seen[number].Swap(true) || number < next[number/each] {
					return fmt.Errorf("datagram %d came twice or late", number)
				}
				next[number/each] = number + 1
			}
			return nil
		})
	}
	must(t, background(t, tasks...)())
}

func TestRepliesAcknowledgeRequestsFromATinySendBuffer(t *testing.T) {
	t.Parallel()
	const requests, size = 64, 1000
	addrs := testnet.Addrs(t, 2)
	a, b := startSocket(t, enginetest.Config{Addr: addrs[0]}), startSocket(t, enginetest.Config{Addr: addrs[1]})
	greet(a, b)
	a.set(endpoint.WriteBuffer, 4*size)
	before := a.host.counter("send_ack_required")
	for i := range requests {
		a.send(b.Addr(), payload(i, size))
		b.expect(a.Addr(), payload(i, size))
		b.send(a.Addr(), nil)
		a.expect(b.Addr(), nil)
	}
	if asked := a.host.counter("send_ack_required") - before; asked > requests/4 {
		t.Errorf("%d of %d requests asked for an acknowledgement of their own", asked, requests)
	}
}
