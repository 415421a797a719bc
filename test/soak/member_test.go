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
	"time"

	"github.com/gords/gords/rds"
)

const port = 4000

// member is one node of a worker. It ends the process at the first violation.
type member struct {
	plan   *plan
	node   *rds.Node
	socket *rds.Socket
	random *rand.Rand
	peers  []netip.Addr
	sent   map[netip.Addr]stamp // the next for each destination
	buf    []byte

	mu       sync.Mutex
	received map[netip.Addr]stamp // the next from each source
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func newMember(p *plan, ip netip.Addr) *member {
	node, err := rds.NewNode(ip.String(), nil)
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
		got, err := parse(buf[:message.N])
		if err == nil {
			err = m.record(message.Addr.IP, got)
		}
		if err != nil {
			log.Fatalf("%v in life %d, from %v: %v", m.node.IP(), m.plan.Life, message.Addr, err)
		}
	}
}

// record holds the promise: once and in order while both nodes live.
func (m *member) record(from netip.Addr, got stamp) error {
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
	return nil
}

func (m *member) tally() map[netip.Addr]stamp {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.received)
}

func (m *member) send(to netip.Addr) {
	next := stamp{m.plan.Life, m.sent[to].Number}
	m.buf = next.append(m.buf[:0])
	check(m.socket.SendMsg(context.Background(), &rds.Message{Addr: rds.Addr{IP: to, Port: port}, Data: m.buf}))
	next.Number++
	m.sent[to] = next
}

// reachAll returns when the present life of each peer has a datagram, and all
// earlier ones have their fate.
func (m *member) reachAll() {
	for failed := true; failed; {
		for _, peer := range m.peers {
			m.send(peer)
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
		if !restart || cause.Addr.IP.IsValid() && !slices.Contains(m.plan.Mortal, cause.Addr.IP) {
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
func (m *member) load(ctx context.Context) {
	const burst, burstsPerReset = 10, 20
	ticker := time.NewTicker(time.Second * burst * time.Duration(len(m.plan.All)) / time.Duration(m.plan.Rate))
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		peer := m.peers[m.random.IntN(len(m.peers))]
		for range burst {
			m.send(peer)
		}
		if m.random.IntN(burstsPerReset) == 0 {
			_ = m.node.Reset(peer, 0) // the link may be down already
		}
	}
}
