//go:build linux && !gords_portable

package client

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/account"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

const (
	// An operation weighs operationWeight and the bytes of its copies. Those to one
	// destination wait at maxWeight, and completions are fetched after each collectWeight.
	operationWeight = 8 << 10
	maxWeight       = 128 << 20
	collectWeight   = 64 * operationWeight
)

// ledger is what a port knows without its node: the sends whose end it is owed,
// and the reports that the program has not read. So it outlives the node.
//
// Every send with an operation or with Notify asks the node for a notification,
// under an ID of the ledger's.
type ledger struct {
	zone   string
	lender *arena.Lender
	lastID atomic.Uint64
	// reports holds failures and notifications within the bounds that a node has.
	reports account.Account

	// mu guards the fields below.
	mu      sync.Mutex
	sends   map[uint64]send
	weights map[shm.Address]int
	// uncollected is the weight added since completions were last fetched.
	uncollected int
}

type send struct {
	to     shm.Address
	token  uint64
	notify bool
	// epoch is the one that the node was in.
	epoch uint32
	// weight is 0 unless it has an operation.
	weight int
	// outcome is set for an atomic operation or a batch.
	outcome *outcome
}

// uncounted takes what the node has counted already.
var uncounted stats.Counters

func (l *ledger) init(zone string, lender *arena.Lender) {
	l.zone, l.lender = zone, lender
	l.reports.Counters = &uncounted
	l.sends, l.weights = map[uint64]send{}, map[shm.Address]int{}
}

// room reports whether an operation may go to that destination, and whether it is
// time to fetch completions.
func (l *ledger) room(to shm.Address) (room, collect bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	room = l.weights[to] < maxWeight
	return room, !room || l.uncollected >= collectWeight
}

func (l *ledger) addSend(id uint64, s send) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sends[id] = s
	if s.notify {
		l.reports.Promise()
	} else {
		l.uncollected += s.weight
	}
	if s.weight > 0 {
		l.weights[s.to] += s.weight
	}
}

// awaitsOperations reports whether the node owes the completion of one.
func (l *ledger) awaitsOperations() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.weights) > 0
}

// record takes a notification of the node.
func (l *ledger) record(n endpoint.Notification) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.uncollected = 0
	switch {
	case n.News == endpoint.Down && n.Status == endpoint.Refused:
		l.reports.Tell(n.Peer.Node(), endpoint.Gone)
	case n.News != 0:
		l.reports.Tell(n.Peer.Node(), n.News)
	case n.Uncongested:
		l.reports.NotifyCleared(n.Peer)
	default:
		l.lender.End(n.Token, n.Status == endpoint.RemoteError)
		l.complete(n.Token, n.Status, n.Value)
	}
}

// complete is called with mu, when the send's loan is over.
func (l *ledger) complete(id uint64, status endpoint.Status, value uint64) {
	s, ok := l.sends[id]
	if !ok {
		return
	}
	delete(l.sends, id)
	l.weights[s.to] -= s.weight
	if l.weights[s.to] == 0 {
		delete(l.weights, s.to)
	}
	switch to := s.to.Unpack(l.zone); {
	case s.outcome != nil:
		s.outcome.old, s.outcome.status = value, status
		s.outcome.known.Store(true)
	case s.notify:
		l.reports.Notify(endpoint.Notification{Peer: to, Token: s.token, Status: status})
	case status != endpoint.Delivered:
		l.reports.FailSent(s.epoch, to, status, 1)
	}
}

// fail records failures that every flush in progress hears of.
func (l *ledger) fail(failures ...shm.Entry) {
	for _, f := range failures {
		l.reports.Fail(f.To.Unpack(l.zone), f.Status, int(f.Value))
	}
}

func (l *ledger) loseRegion(cookie mr.Cookie, status endpoint.Status) {
	l.reports.Promise()
	l.reports.Notify(endpoint.Notification{Token: uint64(cookie), Status: status, RegionLost: true})
}

// settle ends all loans, and all sends that the node has not completed. With released,
// the node has let go of all memory. With report, the program is told what it has lost.
func (l *ledger) settle(released, report bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	lost := l.lender.Settle(released)
	if report {
		for _, id := range slices.Sorted(maps.Keys(l.sends)) {
			l.complete(id, endpoint.NodeRestarted, 0)
		}
		for _, cookie := range lost {
			l.loseRegion(cookie, endpoint.NodeRestarted)
		}
	}
	clear(l.sends)
	clear(l.weights)
}
