//go:build linux && !gords_portable

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/gords/gords/cmd/internal/info"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

const clientReadBuffer = 128 << 10

// numbered returns the nth datagram of a stream, in buf.
func numbered(buf []byte, n uint64) []byte {
	buf = binary.BigEndian.AppendUint64(buf[:0], n)
	return append(buf, bytes.Repeat([]byte{byte(n)}, int(n*37%2000))...)
}

// exchange is a client that holds a region and sends every datagram back, until an empty one.
func exchange(args []string) error {
	s, err := rds.Listen(args[0])
	if err != nil {
		return err
	}
	buf, err := rds.Alloc(4096)
	if err != nil {
		return err
	}
	if _, err := s.Register(rds.Region{Data: buf, Access: rds.RemoteRead}); err != nil {
		return err
	}
	if err := s.SetReadBuffer(clientReadBuffer); err != nil {
		return err
	}
	for {
		n, from, err := s.ReadFrom(buf)
		if err != nil || n == 0 {
			return errors.Join(err, s.Close())
		}
		if _, err := s.WriteTo(buf[:n], from); err != nil {
			return err
		}
	}
}

// stream floods one client with numbered datagrams, and checks what comes back.
type stream struct {
	socket       *rds.Socket
	client       *process
	to           rds.Addr
	sent, echoed atomic.Uint64
}

func (s *stream) send(ctx context.Context) {
	m := rds.Message{Addr: s.to}
	for m.Data = numbered(nil, 0); s.socket.SendMsg(ctx, &m) == nil; {
		m.Data = numbered(m.Data, s.sent.Add(1))
	}
}

func (s *stream) verify(ctx context.Context, t *testing.T) {
	m, want := rds.Message{Data: make([]byte, 4096)}, []byte(nil)
	for ; s.socket.RecvMsg(ctx, &m) == nil; s.echoed.Add(1) {
		if want = numbered(want, s.echoed.Load()); !bytes.Equal(m.Data[:m.N], want) {
			t.Errorf("%v: datagram %d came back as %.8x with %d bytes", s.to, s.echoed.Load(), m.Data, m.N)
			return
		}
	}
}

func awaitProgress(t *testing.T, streams []*stream) {
	t.Helper()
	var goals []uint64
	for _, s := range streams {
		goals = append(goals, s.echoed.Load()+2000)
	}
	for i, s := range streams {
		testnet.WaitFor(t, fmt.Sprint("echoes from ", s.to), func() bool { return s.echoed.Load() >= goals[i] || t.Failed() })
	}
}

func TestStoppedAndKilledClientsHarmOnlyThemselves(t *testing.T) {
	ips := testnet.Addrs(t, 2)
	startDaemon(t, ips[0])
	streams := make([]*stream, 8)
	for i := range streams {
		to := rds.Addr{IP: ips[0], Port: uint16(4000 + i)}
		streams[i] = &stream{socket: listen(t, ips[1], 0), to: to, client: spawn(t, "exchange", nil, to.String())}
		check(t, streams[i].socket.SetWriteBuffer(256<<10))
	}
	awaitState(t, ips[0], "all clients to be ready", func(state rds.NodeState) bool {
		return len(state.Sockets) == 8 &&
			!slices.ContainsFunc(state.Sockets, func(s rds.SocketState) bool { return s.ReadBuffer != clientReadBuffer })
	})

	var senders, verifiers sync.WaitGroup
	defer verifiers.Wait()
	defer senders.Wait()
	running, stop := context.WithCancel(t.Context())
	defer stop()
	sending, stopSending := context.WithCancel(running)
	defer stopSending()
	for _, s := range streams {
		senders.Go(func() { s.send(sending) })
		verifiers.Go(func() { s.verify(running, t) })
	}
	awaitProgress(t, streams)

	stopped, killed, healthy := streams[0], streams[1], streams[2:]
	for _, s := range []*stream{stopped, killed} {
		s.client.freeze(t)
		awaitState(t, ips[0], "the stopped client to be named", func(state rds.NodeState) bool {
			return slices.ContainsFunc(state.Sockets, func(socket rds.SocketState) bool {
				return socket.Port == s.to.Port && socket.PID == s.client.Process.Pid && socket.Congested
			})
		})
	}
	killed.client.kill()
	awaitState(t, ips[0], "the killed client's port and key to be released", func(state rds.NodeState) bool {
		return len(state.Sockets) == 7 && len(state.Regions) == 7 && state.Counters["attach_died"] == 1 &&
			!slices.ContainsFunc(state.Regions, func(r mr.Region) bool { return r.Port == killed.to.Port })
	})
	awaitState(t, ips[1], "the peer to see only the stopped client's congestion", func(state rds.NodeState) bool {
		ports := state.Connections[0].CongestedPorts
		return slices.Contains(ports, stopped.to.Port) && !slices.Contains(ports, killed.to.Port)
	})
	awaitProgress(t, healthy)
	testnet.WaitFor(t, "rds-info to name the stopped client first", func() bool {
		found, err := info.Collect(t.Context(), report.Query{Only: ips[:1]})
		check(t, err)
		return len(found.Findings) > 0 && found.Findings[0].Kind == "stopped" && found.Findings[0].PID == stopped.client.Process.Pid
	})

	stopSending()
	senders.Wait()
	for i, s := range slices.Concat(healthy, []*stream{stopped}) {
		if i == len(healthy) {
			s.client.signal(t, syscall.SIGCONT)
		}
		testnet.WaitFor(t, fmt.Sprint("all echoes from ", s.to), func() bool { return s.echoed.Load() == s.sent.Load() || t.Failed() })
		check(t, s.socket.SendMsg(patient(t), &rds.Message{Addr: s.to}))
		check(t, s.socket.Flush(patient(t)))
		_, err := s.client.wait()
		check(t, err)
	}
}

func TestSecondProgramIsToldOfTheOwnerOrAttaches(t *testing.T) {
	ip := testnet.Addr(t)
	owner := spawn(t, "exchange", nil, netip.AddrPortFrom(ip, 4000).String())
	node := awaitNode(t, ip)
	address := netip.AddrPortFrom(ip, 0).String()

	owner.freeze(t)
	client, err := rds.Listen(address)
	check(t, err)
	check(t, client.Close())
	_, err = rds.Listen(netip.AddrPortFrom(ip, 4001).String())
	wantError(t, err, syscall.EADDRINUSE, fmt.Sprintf("pid %d; use another address or link port, or run rdsd", node.PID))
	owner.signal(t, syscall.SIGCONT)

	s, err := (&rds.Config{AttachEmbedded: true}).Listen(address)
	check(t, err)
	defer s.Close()
	m := rds.Message{Addr: rds.Addr{IP: ip, Port: 4000}, Data: []byte("x")}
	check(t, s.SendMsg(patient(t), &m))
	check(t, s.RecvMsg(patient(t), &m))

	// The owner does not wait for its guest.
	check(t, s.SendMsg(patient(t), &rds.Message{Addr: m.Addr}))
	_, err = owner.wait()
	check(t, err)
	wantError(t, s.RecvMsg(patient(t), &m), syscall.ENETDOWN, "has stopped")
}
