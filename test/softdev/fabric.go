//go:build linux && !gords_portable

// Package softdev is an RDMA fabric inside one process, for tests only.
//
// It adds to real verbs what tests of faults need: adjustable limits, calls that
// fail on demand, control over when work runs and when its completions appear,
// and an account of every resource. Work runs within the call that posts it.
// The descriptors of its channels are pipes, so real pollers can watch them.
package softdev

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/gords/gords/internal/verbs"
)

// Fabric joins adapters. It is a [verbs.Provider].
type Fabric struct {
	// mu guards everything on the fabric.
	mu       sync.Mutex
	adapters map[netip.Addr]*Adapter
	misuse   []error
}

// NewFabric returns a fabric with no adapters.
func NewFabric() *Fabric { return &Fabric{adapters: map[netip.Addr]*Adapter{}} }

// Attach gives an address an adapter, with no limits and no faults.
func (f *Fabric) Attach(address netip.Addr) *Adapter {
	f.mu.Lock()
	defer f.mu.Unlock()
	a := &Adapter{
		fabric: f, address: address, removed: make(chan struct{}), nextPort: 32768,
		listeners: map[netip.AddrPort]*listener{}, regions: map[uint32]*region{}, queuePairs: map[uint32]*queuePair{},
		freeKeys: map[int][]uint32{}, devices: map[*device]struct{}{}, hurry: make(chan struct{}),
	}
	f.adapters[address] = a
	return a
}

// AddAddress gives the adapter a further address.
func (a *Adapter) AddAddress(address netip.Addr) {
	a.lock()
	defer a.unlock()
	a.fabric.adapters[address] = a
}

// Check returns an error if anything is still open, or was ever misused: closed
// twice or out of order, used when closed, or overrun.
func (f *Fabric) Check() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	problems := f.misuse
	for _, a := range f.adapters {
		if a.usage != (Usage{}) {
			problems = append(problems, fmt.Errorf("%v still holds %+v", a.address, a.usage))
		}
	}
	return errors.Join(problems...)
}

// Limits bound an adapter. A zero field sets no bound.
type Limits struct {
	// Work is the most requests in a queue, and ClaimedWork what the adapter
	// says that is, if it says something else. So too for regions.
	Work, ClaimedWork       int
	Regions, ClaimedRegions int
	LockedMemory            uint64
	// NoRNRRetry fails a send from this adapter that finds no receive posted.
	NoRNRRetry bool
}

// vectors is how many interrupt vectors an adapter has.
const vectors = 4

// Quirks make an adapter behave as some real one does.
type Quirks struct {
	Driver string // that it names
	// LargePages maps regions in pages of twice the host's size, chosen by their
	// real address, as mlx4 does. Another iova may then lead to the wrong page.
	LargePages bool
	// IgnoresIOVA puts regions at their real address, as vmw_pvrdma does.
	IgnoresIOVA bool
	// ReissuesKeys keeps freed keys on a stack for each size class, as mlx5 does.
	ReissuesKeys bool
	// CannotDisable refuses to change a region, as Soft-RoCE does.
	CannotDisable bool
	// KeepsWindowsOpen ignores a bind that is to open nothing. No real one is known to.
	KeepsWindowsOpen bool
	// SilentFlush raises no event for work that a stop has flushed, as the
	// providers of mana and ionic do.
	SilentFlush bool
	// CommandTime is how long each call takes that needs a real device's firmware.
	CommandTime time.Duration
}

// Usage is what is open on an adapter.
type Usage struct {
	Devices, Listeners, Endpoints int
	Channels, CQs, QPs, Regions   int
	Windows                       int
	Pinned                        uint64 // bytes, in whole pages
}

// Stats counts what an adapter has done.
type Stats struct {
	Connections      int // that were established with other adapters
	Registrations    int
	Binds            int // of windows, which are not among the requests
	Posts            int // calls of PostSend
	FailedPosts      int // of sends or receives, to a full queue
	Requests         int // on send queues
	Signaled, Inline int // of those
	Transfers        int // reads and writes among them
	RecvPosts        int // calls of PostRecv
	Polls            int // that found something
	EmptyPolls       int
	Arms, Events     int // the latter were asked of a channel
	// StrayWrites is how many writes through a key missed its region.
	StrayWrites int
	// Vectors counts the channels that were made, by interrupt vector.
	Vectors [vectors]int
	// NotReady is how often a send from this adapter found no receive posted.
	NotReady int
}

// Call names a method that [Adapter.OnCall] can fail.
type Call string

// The calls.
const (
	CallOpen       Call = "Open"
	CallListen     Call = "Listen"
	CallResolve    Call = "Resolve"
	CallRegister   Call = "Register"
	CallNewWindow  Call = "NewWindow"
	CallPostBind   Call = "PostBind"
	CallNewChannel Call = "NewChannel"
	CallNewCQ      Call = "NewCQ"
	CallCreateQP   Call = "CreateQP"
	CallConnect    Call = "Connect"
	CallAccept     Call = "Accept"
	CallAllow      Call = "AllowRemoteAccess"
	CallDisconnect Call = "Disconnect" // cannot fail
	CallDestroy    Call = "Destroy"    // of a region, a window, a queue or an endpoint; cannot fail
	CallDisable    Call = "Disable"
	CallPostSend   Call = "PostSend"
	CallPostRecv   Call = "PostRecv"
	CallArmSend    Call = "Arm the send queue"
	CallArmRecv    Call = "Arm the receive queue"
)

// Verdict is what becomes of a request on a send queue.
type Verdict int

const (
	// Proceed carries the request out.
	Proceed Verdict = iota
	// Hold stalls it, and those behind it, until [Adapter.OnWork] is called again.
	Hold
	// BreakBefore fails the connection and leaves the request undone.
	BreakBefore
	// BreakAfter carries it out and then fails the connection, and the request
	// with it, as when an acknowledgement is lost.
	BreakAfter
)

// Adapter is the device of one address. Its methods are a test's controls.
type Adapter struct {
	fabric  *Fabric
	address netip.Addr

	limits    Limits
	quirks    Quirks
	hurry     chan struct{} // closed to end the commands that are taking their time
	onCall    func(Call, netip.Addr) error
	onWork    func(netip.Addr, verbs.Work) Verdict
	holdSends bool
	gone      bool
	removed   chan struct{} // replaced when the adapter returns

	usage      Usage
	stats      Stats
	listeners  map[netip.AddrPort]*listener
	regions    map[uint32]*region
	queuePairs map[uint32]*queuePair
	nextPort   uint16
	nextKey    uint32
	nextWindow uint32
	freeKeys   map[int][]uint32 // by size class
	devices    map[*device]struct{}
}

func (a *Adapter) lock()   { a.fabric.mu.Lock() }
func (a *Adapter) unlock() { a.fabric.mu.Unlock() }

func (a *Adapter) misused(what string) error {
	err := fmt.Errorf("%v: %s", a.address, what)
	a.fabric.misuse = append(a.fabric.misuse, err)
	return err
}

// SetLimits applies to what is created or sent from now on.
func (a *Adapter) SetLimits(limits Limits) {
	a.lock()
	defer a.unlock()
	a.limits = limits
}

// SetQuirks applies to what is done from now on, and lets commands that are
// taking their time finish.
func (a *Adapter) SetQuirks(quirks Quirks) {
	a.lock()
	defer a.unlock()
	close(a.hurry)
	a.quirks, a.hurry = quirks, make(chan struct{})
}

// command starts a call that needs a real device's firmware.
func (a *Adapter) command(call Call, peer netip.Addr) error {
	err := a.called(call, peer)
	a.lock()
	delay, hurry := a.quirks.CommandTime, a.hurry
	a.unlock()
	if delay > 0 {
		select {
		case <-time.After(delay):
		case <-hurry:
		}
	}
	return err
}

// OnCall runs hook, with no lock held, at the start of each call, and fails the
// call with its error. The peer is invalid where a call has none. Nil removes it.
func (a *Adapter) OnCall(hook func(call Call, peer netip.Addr) error) {
	a.lock()
	defer a.unlock()
	a.onCall = hook
}

func (a *Adapter) called(call Call, peer netip.Addr) error {
	a.lock()
	hook := a.onCall
	a.unlock()
	if hook == nil {
		return nil
	}
	return hook(call, peer)
}

// OnWork lets hook judge each request as its turn comes, starting with those
// that were held. The hook must not call into the fabric. Nil removes it.
func (a *Adapter) OnWork(hook func(peer netip.Addr, work verbs.Work) Verdict) {
	a.lock()
	defer a.unlock()
	a.onWork = hook
	for _, q := range a.queuePairs {
		q.run()
	}
}

// HoldSendCompletions keeps the completions of send queues out of sight while
// hold is set. The work itself is done.
func (a *Adapter) HoldSendCompletions(hold bool) {
	a.lock()
	defer a.unlock()
	a.holdSends = hold
	for _, q := range a.queuePairs {
		q.showCompletions()
	}
}

// Break fails the adapter's connections, as a fault in the network would.
func (a *Adapter) Break() {
	a.lock()
	defer a.unlock()
	for _, q := range a.queuePairs {
		if q.peer != nil {
			q.sever()
		}
	}
}

// FailOver gives the adapter a new hardware address, as a bond's failover does.
// Its connections end, and its keys and listeners stay. Peers that dialled it are
// told that it is unreachable, and the others find out when they send.
func (a *Adapter) FailOver() {
	a.lock()
	defer a.unlock()
	for _, q := range a.queuePairs {
		q.endpoint.end(verbs.ErrRerouted)
		if q.peer != nil && !q.peer.closed && q.peer.endpoint.request == nil {
			q.peer.endpoint.end(verbs.ErrRerouted)
		}
	}
}

// MoveNextHop ends the connections that the adapter has dialled, as a new
// hardware address of the peer does.
func (a *Adapter) MoveNextHop() {
	a.lock()
	defer a.unlock()
	for _, q := range a.queuePairs {
		if q.peer != nil && q.endpoint.request == nil {
			q.endpoint.end(verbs.ErrRerouted)
			q.peer.endpoint.end(verbs.ErrDisconnected)
		}
	}
}

// Raise reports an event to all who have the adapter open.
func (a *Adapter) Raise(event verbs.Event) {
	a.lock()
	defer a.unlock()
	for d := range a.devices {
		select {
		case d.events <- event:
		default:
		}
	}
}

// FailQueuePairs ends the adapter's connections with an event.
func (a *Adapter) FailQueuePairs(event verbs.Event) {
	a.lock()
	defer a.unlock()
	for _, q := range a.queuePairs {
		q.endpoint.end(event)
	}
}

// Remove takes the adapter away. Its peers are told nothing, and find out when
// they send.
func (a *Adapter) Remove() {
	a.lock()
	defer a.unlock()
	if a.gone {
		return
	}
	a.gone = true
	close(a.removed)
	clear(a.listeners)
	for _, q := range a.queuePairs {
		q.endpoint.end(verbs.ErrRemoved)
	}
}

// Restore brings the adapter back, to be opened afresh.
func (a *Adapter) Restore() {
	a.lock()
	defer a.unlock()
	if a.gone {
		a.gone, a.removed = false, make(chan struct{})
	}
}

// Usage returns what is open now.
func (a *Adapter) Usage() Usage {
	a.lock()
	defer a.unlock()
	return a.usage
}

// Stats returns what has been done so far.
func (a *Adapter) Stats() Stats {
	a.lock()
	defer a.unlock()
	return a.stats
}
