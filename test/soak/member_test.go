//go:build linux && !gords_portable

package soak

import (
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/rds"
)

const (
	port = 4000
	// A member that does not read has the narrow buffer, which a modest load fills.
	wideBuffer, narrowBuffer = 4 << 20, 2 << 10
)

// member is one node of a worker. It ends the process at the first violation.
type member struct {
	plan   *plan
	node   *rds.Node
	socket *rds.Socket
	random *rand.Rand
	peers  []netip.Addr
	sent   map[netip.Addr]stamp // the next for each destination
	buf    []byte

	// reading is held while the member does not read.
	reading sync.Mutex

	mu       sync.Mutex
	delays   []time.Duration      // of what came from lasting members
	received map[netip.Addr]stamp // the next from each source
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func newMember(p *plan, ip netip.Addr) *member {
	node, err := rds.NewNode(ip.String(), &rds.Config{PeerTimeout: p.PeerTimeout})
	check(err)
	socket, err := node.Listen(port)
	check(err)
	index := slices.Index(p.All, ip)
	m := &member{
		plan: p, node: node, socket: socket, random: rand.New(rand.NewPCG(p.Seed+p.Life, uint64(index))),
		peers: slices.Delete(slices.Clone(p.All), index, index+1),
		sent:  map[netip.Addr]stamp{}, received: map[netip.Addr]stamp{},
	}
	go m.receive()
	return m
}

func (m *member) receive() {
	for buf := make([]byte, maxSize); ; {
		message := rds.Message{Data: buf}
		check(m.socket.RecvMsg(context.Background(), &message))
		m.reading.Lock()
		got, err := parse(buf[:message.N])
		if err == nil {
			err = m.record(message.Addr.IP, got, age(buf))
		}
		m.reading.Unlock()
		if err != nil {
			log.Fatalf("%v in life %d, from %v: %v", m.node.IP(), m.plan.Life, message.Addr, err)
		}
	}
}

func (m *member) setReading(on bool) {
	if on {
		check(m.socket.SetReadBuffer(wideBuffer))
		m.reading.Unlock()
	} else {
		m.reading.Lock()
		check(m.socket.SetReadBuffer(narrowBuffer))
	}
}

// record holds the promise: once and in order while both nodes live.
func (m *member) record(from netip.Addr, got stamp, delay time.Duration) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	want, heard := m.received[from]
	switch {
	case !heard && got.Life < m.plan.Life: // the beginning went to our last life
		want = got
	case !heard || got.Life > want.Life:
		want = stamp{Life: got.Life}
	}
	if got != want {
		return fmt.Errorf("got %+v, want %+v", got, want)
	}
	m.received[from] = stamp{got.Life, got.Number + 1}
	if m.plan.Outages && !m.plan.isMortal(from) && !m.plan.isMortal(m.node.IP()) {
		m.delays = append(m.delays, delay)
	}
	return nil
}

func (m *member) takeDelays() (delays []time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delays, m.delays = m.delays, nil
	return delays
}

func (m *member) tally() map[netip.Addr]stamp {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.received)
}

func (m *member) send(to netip.Addr, flags rds.Flags) {
	next := stamp{m.plan.Life, m.sent[to].Number}
	m.buf = next.append(m.buf[:0])
	err := m.socket.SendMsg(context.Background(), &rds.Message{Addr: rds.Addr{IP: to, Port: port}, Data: m.buf, Flags: flags})
	if errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.EAGAIN) {
		return
	}
	check(err)
	next.Number++
	m.sent[to] = next
}

// reachAll returns when the present life of each peer has a datagram, and all
// earlier ones have their fate.
func (m *member) reachAll() {
	for failed := true; failed; {
		for _, peer := range m.peers {
			m.send(peer, 0)
		}
		err := m.socket.Flush(context.Background())
		failed = err != nil
		m.excuse(err)
	}
}

// excuse lets only a killed peer be the cause of a failure.
func (m *member) excuse(err error) {
	switch cause := err.(type) { //nolint:errorlint // this walks the tree, to see every leaf
	case nil:
	case *rds.DeliveryError:
		restart := errors.Is(cause, rds.ErrPeerRestarted) || errors.Is(cause, rds.ErrRefused)
		if !restart || cause.Addr.IP.IsValid() && !m.plan.isMortal(cause.Addr.IP) {
			check(err)
		}
	case interface{ Unwrap() []error }:
		for _, leaf := range cause.Unwrap() {
			m.excuse(leaf)
		}
	case interface{ Unwrap() error }:
		m.excuse(cause.Unwrap())
	default:
		check(err)
	}
}

// load sends bursts to random peers, and now and then resets the link under one.
// Among outages it resets none, and like any server does not wait for a peer that
// may be out. It does wait for the others, which then shows in their delays.
func (m *member) load(stop <-chan struct{}) {
	const burst, burstsPerReset = 10, 20
	period := time.Second * burst * time.Duration(len(m.plan.All)) / time.Duration(m.plan.Rate)
	time.Sleep(time.Duration(m.random.Int64N(int64(period)))) // or all would send at once
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for {
		select {
		case <-stop:
			return
		case <-ticker.C:
		}
		peer := m.peers[m.random.IntN(len(m.peers))]
		var flags rds.Flags
		if m.plan.Outages && m.plan.isMortal(peer) {
			flags = rds.DontWait
		}
		for range burst {
			m.send(peer, flags)
		}
		if !m.plan.Outages && m.random.IntN(burstsPerReset) == 0 {
			_ = m.node.Reset(peer, 0) // the link may be down already
		}
	}
}
