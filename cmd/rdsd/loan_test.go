//go:build linux && !gords_portable

package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

var loanRounds = flag.Int("loan-rounds", 1, "how often the test of lent memory goes through its faults")

// secret is what the program writes to memory that it has back. No other byte has this value.
const secret = 0xee

// A fault befalls the node of the program that lends.
type fault string

const (
	healthy  fault = "healthy"
	stopped  fault = "stopped"
	drained  fault = "drained"
	killed   fault = "killed"
	embedded fault = "embedded"
)

var faults = []fault{healthy, stopped, drained, killed, embedded}

// The faults run side by side, and so share pages with each other's memory.
func TestLentMemoryComesBackOverTCP(t *testing.T) {
	t.Parallel()
	random := testnet.Rand(t)
	for range *loanRounds {
		var running sync.WaitGroup
		for _, f := range faults {
			ips := testnet.Addrs(t, 3)
			x := &loanTest{config: rds.Config{Transport: rds.TransportTCP, Port: rds.DefaultPort}, random: fork(random), absent: ips[2]}
			running.Go(func() { t.Run(string(f), func(t *testing.T) { x.run(t, f, ips[0], ips[1]) }) })
		}
		running.Wait()
	}
}

func TestLentMemoryComesBackOnADevice(t *testing.T) {
	rig, random, port := verbstest.Real(t), testnet.Rand(t), uint16(17000)
	for range *loanRounds {
		for _, f := range faults {
			port++ // or this process, having been attached, could start no node
			x := &loanTest{config: rds.Config{Transport: rds.TransportRDMA, Port: port}, random: fork(random)}
			t.Run(string(f), func(t *testing.T) { x.run(t, f, rig.A, rig.B) })
		}
	}
}

func fork(random *rand.Rand) *rand.Rand { return rand.New(rand.NewPCG(random.Uint64(), 0)) }

type loanTest struct {
	config rds.Config
	random *rand.Rand
	// absent, if valid, is an address with no node. A datagram for it makes Close linger.
	absent netip.Addr
	// peer has a region of each direction for the program's operations.
	peer                     *rds.Socket
	inbox                    []byte
	sourceCookie, sinkCookie rds.Cookie
}

// loan is a region, or the local memory of an operation.
type loan struct {
	memory []byte
	// block is the buffer from Alloc of which memory is a part, if there is one.
	block  []byte
	cookie rds.Cookie
	back   bool
	// hits counts the peer's operations that succeeded.
	hits atomic.Int64
}

func (l *loan) takeBack() {
	if !l.back {
		l.back = true
		copy(l.memory, bytes.Repeat([]byte{secret}, len(l.memory)))
	}
}

func (x *loanTest) run(t *testing.T, f fault, own, peer netip.Addr) {
	x.config.Spin = -1
	x.startPeer(t, peer)
	var daemon *process
	if f != embedded {
		daemon = spawn(t, "rdsd", nil, "--transport", string(x.config.Transport), "--node-port", fmt.Sprint(x.config.Port), "--spin=-1s", own.String())
		testnet.WaitFor(t, "rdsd to start", func() bool { _, err := control.Find(netip.AddrPortFrom(own, x.config.Port)); return err == nil })
	}
	hammering, stopHammering := context.WithCancel(t.Context())
	var hammers, endings sync.WaitGroup
	defer hammers.Wait()
	defer stopHammering()
	sockets, loans := make([]*rds.Socket, 3), make([][]*loan, 3)
	for i := range sockets {
		config := x.config
		config.Reattach = x.random.IntN(2) == 0
		s, err := config.Listen(rds.Addr{IP: own}.String())
		check(t, err)
		defer s.Close()
		check(t, s.SetLinger(time.Duration(x.random.IntN(2))*200*time.Millisecond))
		sockets[i], loans[i] = s, x.newLoans(t)
		for _, l := range loans[i][:len(loans[i])/2] {
			l.cookie, err = s.Register(rds.Region{Data: l.memory, Access: rds.RemoteRead | rds.RemoteWrite})
			check(t, err)
			hammer := x.listen(t, peer)
			hammers.Go(func() { l.hammer(hammering, t, hammer, s.Addr()) })
			testnet.WaitFor(t, "the peer to use a region", func() bool { return l.hits.Load() >= 2 })
		}
	}
	for i, s := range sockets {
		x.operate(t, s, loans[i])
	}

	switch f {
	case stopped:
		daemon.freeze(t)
	case drained:
		daemon.signal(t, syscall.SIGTERM)
	case killed:
		daemon.signal(t, syscall.SIGKILL)
	}
	for i, s := range sockets {
		random := fork(x.random)
		endings.Go(func() { x.endLoans(t, s, loans[i], random) })
	}
	endings.Wait()

	// Whatever the node still has to do, it does before it exits.
	if f == stopped {
		daemon.signal(t, syscall.SIGCONT)
	}
	time.Sleep(100 * time.Millisecond) // for late operations, which nothing announces
	if daemon != nil {
		_ = daemon.Process.Signal(syscall.SIGTERM) // it may have ended already
		_, _ = daemon.wait()
	}
	stopHammering()
	hammers.Wait()
	_ = x.peer.Close() // it has sent nothing
	if bytes.IndexByte(x.inbox, secret) >= 0 {
		t.Error("an operation read local memory that the program had back")
	}
	for _, each := range loans {
		for _, l := range each {
			if changed := len(l.memory) - bytes.Count(l.memory, []byte{secret}); changed > 0 {
				t.Errorf("%d of %d bytes changed after the program had them back (cookie %#x)", changed, len(l.memory), l.cookie)
			}
		}
		for _, l := range each {
			if l.block != nil && &l.block[0] == &l.memory[0] {
				clear(l.block)
				check(t, rds.Free(l.block))
			}
		}
	}
}

func (x *loanTest) listen(t *testing.T, ip netip.Addr) *rds.Socket {
	s, err := x.config.Listen(rds.Addr{IP: ip}.String())
	check(t, err)
	check(t, s.SetLinger(0))
	t.Cleanup(func() { _ = s.Close() })
	return s
}

const maxLoan = 40_000

func (x *loanTest) startPeer(t *testing.T, ip netip.Addr) {
	var err error
	x.peer, x.inbox = x.listen(t, ip), make([]byte, 8*maxLoan)
	x.sourceCookie, err = x.peer.Register(rds.Region{Data: bytes.Repeat([]byte{1}, maxLoan), Access: rds.RemoteRead})
	check(t, err)
	x.sinkCookie, err = x.peer.Register(rds.Region{Data: x.inbox, Access: rds.RemoteWrite})
	check(t, err)
}

// newLoans returns memory from the heap, from buffers of its own, and cut from one buffer.
func (x *loanTest) newLoans(t *testing.T) []*loan {
	loans := make([]*loan, 8)
	var shared, rest []byte
	for i := range loans {
		size, l := 1+x.random.IntN(maxLoan>>x.random.IntN(8)), new(loan)
		var err error
		switch x.random.IntN(3) {
		case 0:
			l.memory = make([]byte, size)
		case 1:
			l.block, err = rds.Alloc(size)
			l.memory = l.block
		default:
			if shared == nil {
				shared, err = rds.Alloc(len(loans)*maxLoan + 1)
				rest = shared
			}
			l.block, l.memory, rest = shared, rest[:size], rest[size:]
		}
		check(t, err)
		loans[i] = l
	}
	return loans
}

// hammer keeps writing and reading the region, also when that fails.
func (l *loan) hammer(ctx context.Context, t *testing.T, s *rds.Socket, owner rds.Addr) {
	size := len(l.memory)
	for round := 0; ctx.Err() == nil; round++ {
		local := bytes.Repeat([]byte{byte(round % 100)}, size)
		op := rds.RDMA{Op: rds.Access(1 + round%2), Cookie: l.cookie, Local: [][]byte{local}, Silent: true}
		if s.SendMsg(ctx, &rds.Message{Addr: owner, RDMA: &op, Flags: rds.Notify}) != nil {
			return
		}
		n, err := s.RecvNotification(ctx, 0)
		if err == nil && n.Err == nil {
			l.hits.Add(1)
		}
		if err == nil && bytes.IndexByte(local, secret) >= 0 {
			t.Errorf("a peer read region %#x after the program had it back", l.cookie)
			return
		}
		time.Sleep(time.Duration(l.hits.Load()/8+1) * 200 * time.Microsecond) // leaves the cores to the other regions
	}
}

// operate starts an operation on each loan that is no region, with its index as token.
func (x *loanTest) operate(t *testing.T, s *rds.Socket, loans []*loan) {
	if x.random.IntN(2) == 0 && x.absent.IsValid() {
		check(t, s.SendMsg(patient(t), &rds.Message{Addr: rds.Addr{IP: x.absent, Port: 4000}}))
	}
	for i, l := range loans {
		op := rds.RDMA{Op: rds.RemoteRead, Cookie: x.sourceCookie, Local: [][]byte{l.memory}, Silent: true}
		if x.random.IntN(2) == 0 {
			op.Op, op.Cookie, op.Offset = rds.RemoteWrite, x.sinkCookie, uint64(i*maxLoan)
		}
		if l.cookie == 0 {
			check(t, s.SendMsg(patient(t), &rds.Message{Addr: x.peer.Addr(), RDMA: &op, Flags: rds.Notify, Token: uint64(i)}))
		}
	}
}

// endLoans takes a random selection back one by one, and the rest by Close.
func (x *loanTest) endLoans(t *testing.T, s *rds.Socket, loans []*loan, random *rand.Rand) {
	closed := make(chan struct{})
	closeAt := random.IntN(len(loans))
	for step, i := range random.Perm(len(loans)) {
		if step == closeAt {
			go func() { defer close(closed); _ = s.Close() }()
		}
		switch l := loans[i]; {
		case l.back:
		case len(l.block) == len(l.memory) && random.IntN(2) == 0:
			l.free(t)
		case l.cookie != 0:
			_ = s.Unregister(l.cookie) // it is final whatever it returns
			l.takeBack()
		default:
			if step > closeAt && random.IntN(2) == 0 {
				_ = s.CancelSentTo(x.peer.Addr()) // only a notification is final
			}
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			if n, err := s.RecvNotification(ctx, 0); err == nil && n.Kind == rds.Completed {
				loans[n.Token].takeBack()
			}
			cancel()
		}
	}
	<-closed
	for _, l := range loans {
		l.takeBack()
	}
}

// free puts the next buffer of its size in the loan's place, which may be the same memory.
func (l *loan) free(t *testing.T) {
	err := rds.Free(l.block)
	if err == nil {
		if l.block, err = rds.Alloc(len(l.block)); err == nil {
			l.memory = l.block
			l.takeBack()
		}
	}
	if err != nil && !errors.Is(err, syscall.EBUSY) {
		t.Error(err)
	}
}
