//go:build linux && !gords_portable

package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

const (
	// A survivor flushes after each window of datagrams, and asks for a notification of the last.
	window = 32
	// windowPause leaves a starting rdsd some of the CPU.
	windowPause = 4 * time.Millisecond
	// gapMark stands among received numbers for the news of a restart.
	gapMark = -1
)

// record is what a survivor was told.
type record struct {
	// Failed has a count for each window, and Notified whether its last datagram was delivered.
	Failed   []int
	Notified []bool
	Received []int
}

func number(n int) []byte { return binary.BigEndian.AppendUint32(nil, uint32(n)) }

// survivor is a program that sends and receives through restarts until SIGTERM,
// and keeps trying to open other sockets. Then it prints its record.
func survivor(args []string) error {
	s, err := (&rds.Config{Reattach: true, Spin: -1}).Listen(args[0])
	if err != nil {
		return err
	}
	peer, _ := rds.ResolveAddr(args[1])
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var d record
	received := make(chan error)
	go func() { received <- d.receive(s) }()
	for err == nil && running.Err() == nil {
		err = d.sendWindow(s, peer)
		time.Sleep(windowPause)
	}
	return errors.Join(err, <-received, s.Close(), json.NewEncoder(os.Stdout).Encode(&d))
}

func (d *record) sendWindow(s *rds.Socket, peer rds.Addr) error {
	ctx, first := context.Background(), len(d.Failed)*window
	for n := range window {
		m := rds.Message{Addr: peer, Data: number(first + n), Token: uint64(first)}
		if n == window-1 {
			m.Flags = rds.Notify
		}
		if err := s.SendMsg(ctx, &m); err != nil {
			return err
		}
	}
	err := s.Flush(ctx)
	failed := countFailures(err)
	if err != nil && failed == 0 {
		return err
	}
	n, err := s.RecvNotification(ctx, 0)
	if err != nil || n.Token != uint64(first) {
		return fmt.Errorf("notification for window %d: %+v, %w", first, n, err)
	}
	d.Failed, d.Notified = append(d.Failed, failed), append(d.Notified, n.Err == nil)
	return nil
}

func countFailures(err error) (count int) {
	switch err := err.(type) { //nolint:errorlint // it walks the whole tree
	case *rds.DeliveryError:
		return err.Count
	case interface{ Unwrap() error }:
		return countFailures(err.Unwrap())
	case interface{ Unwrap() []error }:
		for _, each := range err.Unwrap() {
			count += countFailures(each)
		}
	}
	return count
}

// receive ends at an empty datagram.
func (d *record) receive(s *rds.Socket) error {
	for buf := make([]byte, 4); ; {
		switch n, _, err := s.ReadFrom(buf); {
		case errors.Is(err, rds.ErrNodeRestarted):
			d.Received = append(d.Received, gapMark)
			// This would keep the next rdsd from its address, if it started a node.
			if other, err := rds.Listen(rds.Addr{IP: s.Addr().IP}.String()); err == nil {
				defer other.Close()
			}
		case err != nil || n == 0:
			return err
		default:
			d.Received = append(d.Received, int(binary.BigEndian.Uint32(buf)))
		}
	}
}

// partner is the test's end of the traffic with one survivor.
type partner struct {
	socket  *rds.Socket
	program *process
	addr    rds.Addr
	// delivered lists what the survivor's node acknowledged.
	received, delivered []int
	heard, acknowledged atomic.Int64
}

func (p *partner) send(running context.Context, t *testing.T) {
	ctx := patient(t)
	for first := 0; running.Err() == nil; first += window {
		for n := first; n < first+window; n++ {
			if err := p.socket.SendMsg(ctx, &rds.Message{Addr: p.addr, Data: number(n), Flags: rds.Notify, Token: uint64(n)}); err != nil {
				t.Error(err)
				return
			}
		}
		for range window {
			if n, err := p.socket.RecvNotification(ctx, 0); err == nil && n.Err == nil {
				p.delivered = append(p.delivered, int(n.Token))
				p.acknowledged.Add(1)
			}
		}
		time.Sleep(windowPause)
	}
}

func (p *partner) receive(ctx context.Context) {
	for m := (rds.Message{Data: make([]byte, 4)}); p.socket.RecvMsg(ctx, &m) == nil && m.N > 0; p.heard.Add(1) {
		p.received = append(p.received, int(binary.BigEndian.Uint32(m.Data)))
	}
}

func increasing(numbers []int) bool {
	return slices.IsSorted(numbers) && len(slices.Compact(slices.Clone(numbers))) == len(numbers)
}

// verify returns how many of the survivor's datagrams were lost, and reported.
func (p *partner) verify(t *testing.T, d *record) (lost, reported int) {
	got := slices.DeleteFunc(slices.Clone(d.Received), func(n int) bool { return n == gapMark })
	if !increasing(p.received) || !increasing(got) {
		t.Fatalf("%v: datagrams were repeated or reordered", p.addr)
	}
	for i, failed := range d.Failed {
		var missing int
		for n := i * window; n < (i+1)*window; n++ {
			if _, arrived := slices.BinarySearch(p.received, n); !arrived && (n%window < window-1 || d.Notified[i]) {
				missing++
			}
		}
		if lost, reported = lost+missing, reported+failed; missing > failed || failed > window {
			t.Errorf("%v: window %d lost %d datagrams, and reported %d", p.addr, i, missing, failed)
		}
	}
	slices.Sort(p.delivered)
	last, told := -1, false
	for _, n := range append(d.Received, 1<<31) {
		if n == gapMark {
			told = true
			continue
		}
		if i, _ := slices.BinarySearch(p.delivered, last+1); !told && i < len(p.delivered) && p.delivered[i] < n {
			t.Errorf("%v missed datagram %d, and was not told", p.addr, p.delivered[i])
		}
		last, told = n, false
	}
	return lost, reported
}

func TestProgramsOutliveTwentyRestarts(t *testing.T) {
	t.Parallel()
	ips, random := testnet.Addrs(t, 3), testnet.Rand(t)
	flags := []string{"--allow", ips[1].String(), "--spin=-1s"}
	daemon, stranger := startDaemon(t, ips[0], flags...), listen(t, ips[2], 0)
	running, stop := context.WithCancel(t.Context())
	var senders, receivers sync.WaitGroup
	defer receivers.Wait()
	defer senders.Wait()
	defer stop()
	receiving, stopReceiving := context.WithCancel(t.Context())
	defer stopReceiving()
	partners := make([]*partner, 8)
	for i := range partners {
		p := &partner{socket: listen(t, ips[1], 0), addr: rds.Addr{IP: ips[0], Port: uint16(4000 + i)}}
		p.program, partners[i] = spawn(t, "survivor", nil, p.addr.String(), p.socket.Addr().String()), p
		senders.Go(func() { p.send(running, t) })
		receivers.Go(func() { p.receive(receiving) })
		check(t, stranger.SendMsg(running, &rds.Message{Addr: p.addr, Data: number(0)}))
	}
	// Traffic counts only once the new rdsd has every port.
	awaitTraffic := func() {
		awaitState(t, ips[0], "the ports to be bound", func(state rds.NodeState) bool {
			return len(slices.DeleteFunc(state.Sockets, func(s rds.SocketState) bool { return s.Port/100 != 40 })) == len(partners)
		})
		for _, p := range partners {
			heard, acknowledged := p.heard.Load(), p.acknowledged.Load()
			testnet.WaitFor(t, fmt.Sprint("traffic with ", p.addr), func() bool {
				return p.heard.Load() > heard+window && p.acknowledged.Load() > acknowledged+window
			})
		}
	}
	awaitTraffic()
	for restart := range 20 {
		daemon.signal(t, []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL}[restart%2])
		_, _ = daemon.wait()
		time.Sleep(time.Duration(random.IntN(10)) * time.Millisecond) // the outage
		daemon = startDaemon(t, ips[0], flags...)
		if node := awaitNode(t, ips[0]); node.PID != daemon.Process.Pid {
			t.Fatalf("after restart %d the address belongs to %v", restart, node)
		}
		awaitTraffic()
	}

	stop()
	senders.Wait()
	records := make([]record, len(partners))
	for i, p := range partners {
		p.program.signal(t, syscall.SIGTERM)
		check(t, p.socket.SendMsg(patient(t), &rds.Message{Addr: p.addr}))
		output, err := p.program.wait()
		check(t, errors.Join(err, json.Unmarshal([]byte(output), &records[i])))
		check(t, p.socket.SendMsg(patient(t), &rds.Message{Addr: p.socket.Addr()}))
	}
	receivers.Wait()
	var sent, lost, reported int
	for i, p := range partners {
		l, r := p.verify(t, &records[i])
		sent, lost, reported = sent+len(records[i].Failed)*window, lost+l, reported+r
	}
	t.Logf("of %d datagrams, %d were lost and %d reported", sent, lost, reported)
	if failed := countFailures(errors.Join(stranger.SetLinger(0), stranger.Close())); failed != len(partners) {
		t.Errorf("%d of the stranger's %d datagrams stayed out", failed, len(partners))
	}
}

func TestKilledProgramsPortIsFreeAtOnce(t *testing.T) {
	ips := testnet.Addrs(t, 2)
	startDaemon(t, ips[0])
	address := netip.AddrPortFrom(ips[0], 4000).String()
	for range 5 {
		// It has datagrams for an absent peer, for which Close would linger.
		program := spawn(t, "survivor", nil, address, netip.AddrPortFrom(ips[1], 4000).String())
		awaitState(t, ips[0], "the program to send", func(state rds.NodeState) bool {
			return len(state.Sockets) == 1 && state.Sockets[0].Unacknowledged > 0
		})
		program.kill()
		check(t, listen(t, ips[0], 4000).Close())
	}
}

func TestReattachFailsForGoodIfThePortIsTaken(t *testing.T) {
	ips := testnet.Addrs(t, 2)
	daemon := startDaemon(t, ips[0])
	program := spawn(t, "survivor", nil, netip.AddrPortFrom(ips[0], 4000).String(), netip.AddrPortFrom(ips[1], 4000).String())
	awaitState(t, ips[0], "the program to send", func(state rds.NodeState) bool {
		return len(state.Sockets) == 1 && state.Sockets[0].Unacknowledged > 0
	})
	program.freeze(t)
	daemon.kill()
	startDaemon(t, ips[0])
	listen(t, ips[0], 4000)
	program.signal(t, syscall.SIGCONT)
	if output, err := program.wait(); err == nil || !strings.Contains(output, "its successor refuses the socket: port 4000 is bound") {
		t.Errorf("the program ended with %v, and wrote %q", err, output)
	}
}

func TestStoppedRdsdDelaysNoSendPastItsContext(t *testing.T) {
	ip := testnet.Addr(t)
	daemon := startDaemon(t, ip)
	s, buf := listen(t, ip, 0), make([]byte, 8)
	messages := []rds.Message{
		{Addr: s.Addr(), Map: &rds.Region{Data: buf, Access: rds.RemoteRead}},
		{Addr: s.Addr(), RDMA: &rds.RDMA{Op: rds.RemoteRead, Local: [][]byte{buf}}},
	}
	daemon.freeze(t)
	for _, m := range messages {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		wantError(t, s.SendMsg(ctx, &m), context.DeadlineExceeded, "")
		cancel()
	}
	daemon.signal(t, syscall.SIGCONT)
	check(t, s.SendMsg(patient(t), &messages[0]))
	check(t, s.Flush(patient(t)))
	awaitState(t, ip, "one region and one datagram", func(state rds.NodeState) bool {
		return len(state.Regions) == 1 && state.Counters["send_queued"] == 1
	})
}
