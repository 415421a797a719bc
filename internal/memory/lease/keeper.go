package lease

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gords/gords/mr"
)

// A link is not read while its operation is with an owner, so an owner gets only
// minPatience. That doubles after each stall, or a busy one would never be in time.
const minPatience, maxPatience = 20 * time.Millisecond, 640 * time.Millisecond

// WordSize is the size of the word of an atomic operation.
const WordSize = 8

// Operation is one access of a peer to a region.
type Operation struct {
	// Kind is the one right that it takes.
	Kind   mr.Access
	Cookie mr.Cookie
	Offset uint64
	// Data is what a write brings, or room for what a read takes.
	Data []byte
	// An atomic operation adds Operand or, with Swap, stores it in place of Compare.
	// Old is what it found.
	Operand, Compare, Old uint64
	Swap                  bool
}

// Size returns how many bytes of the region it names.
func (op *Operation) Size() int {
	if op.Kind == mr.RemoteAtomic {
		return WordSize
	}
	return len(op.Data)
}

// Apply carries it out on the bytes that it names, which are aligned if it is atomic.
func (op *Operation) Apply(memory []byte) {
	switch op.Kind {
	case mr.RemoteRead:
		move(op.Data, memory)
	case mr.RemoteWrite:
		move(memory, op.Data)
	case mr.RemoteAtomic:
		word := (*atomic.Uint64)(unsafe.Pointer(&memory[0]))
		if !op.Swap {
			op.Old = word.Add(op.Operand) - op.Operand
			return
		}
		op.Old = word.Load()
		for op.Old == op.Compare && !word.CompareAndSwap(op.Old, op.Operand) {
			op.Old = word.Load()
		}
	}
}

// move is copy, which the race detector does not see. It cannot see the messages
// between processes that put a peer's operation in order with the program's accesses.
//
//go:norace
func move(dst, src []byte) {
	const large, small = 4096, 64
	i := 0
	for ; i+large <= len(src); i += large {
		*(*[large]byte)(dst[i:]) = *(*[large]byte)(src[i:])
	}
	for ; i+small <= len(src); i += small {
		*(*[small]byte)(dst[i:]) = *(*[small]byte)(src[i:])
	}
	for ; i < len(src); i++ {
		dst[i] = src[i]
	}
}

// Outcome is what has become of an operation.
type Outcome uint8

// The outcomes.
const (
	Done Outcome = iota
	Refused
	// Postponed means that it has to be asked for again. An atomic operation has not
	// been applied and never will be. A read or write may still be at work on its Data.
	Postponed
)

// Owner carries out operations on foreign regions: those whose memory is not the
// node's to touch. It is given one at a time.
type Owner interface {
	// Execute returns soon after ctx ends, unless an atomic operation has begun.
	Execute(ctx context.Context, op *Operation) Outcome
	// Drain follows Postponed, and waits until the owner can take the next operation.
	Drain()
	// Moved reports whether the node may be seeing other pages than the program does. All
	// of the socket's regions then count as foreign. It may be called at any time.
	Moved() bool
}

// Waiter wants to know when an owner answers again.
type Waiter interface {
	// Up reports whether it still does.
	Up() bool
	Wake()
}

// Keeper passes operations to the owner of a socket's foreign regions, and keeps
// links from waiting for one that has stalled. It is safe for concurrent use.
type Keeper struct {
	owner Owner
	// turn is held from Execute to the end of Drain.
	turn chan struct{}

	mu       sync.Mutex // before only a waiter's Up and the owner's Moved
	closed   bool       // written with the turn too
	stalled  bool
	stall    chan struct{} // closed while stalled
	patience time.Duration
	waiters  []Waiter
}

// NewKeeper returns one that has no goroutine while it is idle.
func NewKeeper(owner Owner) *Keeper {
	return &Keeper{owner: owner, turn: make(chan struct{}, 1), stall: make(chan struct{}), patience: minPatience}
}

// Carry has the owner carry out op, and waits for that until ctx ends or, with
// mayPostpone, the owner stalls.
func (k *Keeper) Carry(ctx context.Context, op *Operation, mayPostpone bool) Outcome {
	k.mu.Lock()
	stall, patience := k.stall, k.patience
	k.mu.Unlock()
	if !mayPostpone {
		stall = nil
	}
	select {
	case k.turn <- struct{}{}:
	case <-stall:
		return Postponed
	case <-ctx.Done():
		return Postponed
	}
	if k.closed {
		<-k.turn
		return Refused
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	marked := make(chan struct{})
	timer := time.AfterFunc(patience, func() {
		defer close(marked)
		k.markStalled()
		if mayPostpone {
			cancel()
		}
	})
	endTurn := func() {
		if !timer.Stop() {
			<-marked
		}
		k.markAnswering()
		<-k.turn
	}
	outcome := k.owner.Execute(ctx, op)
	if outcome != Postponed {
		endTurn()
		return outcome
	}
	go func() {
		k.owner.Drain()
		endTurn()
	}()
	return Postponed
}

func (k *Keeper) markStalled() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.stalled = true
	close(k.stall)
}

func (k *Keeper) markAnswering() {
	k.mu.Lock()
	if k.stalled {
		k.stall, k.patience = make(chan struct{}), min(2*k.patience, maxPatience)
	} else {
		k.patience = minPatience
	}
	waiters := k.waiters
	k.stalled, k.waiters = false, nil
	k.mu.Unlock()
	for _, w := range waiters {
		w.Wake()
	}
}

// Await reports whether the owner has stalled, and if so wakes w when that is over.
// The owner of a nil keeper has not.
func (k *Keeper) Await(w Waiter) bool {
	if k == nil {
		return false
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.stalled {
		return false
	}
	if len(k.waiters) == cap(k.waiters) {
		k.waiters = slices.DeleteFunc(k.waiters, func(w Waiter) bool { return !w.Up() })
	}
	k.waiters = append(k.waiters, w)
	return true
}

// Moved is the owner's, and false for a nil keeper.
func (k *Keeper) Moved() bool {
	if k == nil {
		return false
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	return !k.closed && k.owner.Moved()
}

// Close waits for the owner's last call, and refuses all operations from then on.
func (k *Keeper) Close() {
	k.turn <- struct{}{}
	k.mu.Lock()
	k.closed = true
	k.mu.Unlock()
	<-k.turn
}
