//go:build linux && !gords_portable

package preload

import (
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Queues is the supervisor's end of a socket's shared memory. The program can write
// anything there, and harms only its own datagrams. It is not safe for concurrent use.
type Queues struct {
	// File is the descriptor that the library maps.
	File    int
	mapping []byte
	shared  *memory
	sleeps  uint32

	// credit is what outCredit was at the last look, and spent what is queued.
	credit, spent int
	sends         []Send

	// offered is how many datagrams were queued at the last look, from position on.
	open     bool
	position uint32
	offered  int
}

// NewQueues returns queues in which the library can do nothing yet.
func NewQueues() (*Queues, error) {
	file, err := unix.MemfdCreate("rds-run", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, err
	}
	const size = int(unsafe.Sizeof(memory{}))
	sizeErr := unix.Ftruncate(file, int64(size))
	_, sealErr := unix.FcntlInt(uintptr(file), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	q := &Queues{File: file}
	q.mapping, err = unix.Mmap(file, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err = errors.Join(sizeErr, sealErr, err); err != nil {
		q.Close()
		return nil, err
	}
	q.shared = (*memory)(unsafe.Pointer(&q.mapping[0]))
	q.Revoke() // so that no empty approval is of this epoch
	q.Sleep()
	return q, nil
}

// Close unmaps the memory, which no slice may refer to any more.
func (q *Queues) Close() {
	_ = unix.Munmap(q.mapping) // fails only if there is none
	unix.Close(q.File)
}

// Sleep asks to be woken for whatever the library does from now on.
func (q *Queues) Sleep() {
	q.sleeps += 2
	q.shared.Asleep.Store(q.sleeps | 1)
}

// Send is a datagram that the library has accepted.
type Send struct {
	// Name is a struct sockaddr, or empty for the connected peer.
	Name, Data []byte
	index      int
}

// TakeSends returns those that are queued, oldest first. They last until [Queues.ReleaseSends].
func (q *Queues) TakeSends() []Send {
	if outNewest.of(q.shared.Outbox.Load()) == 0 {
		return nil
	}
	word := q.shared.Outbox.And(^uint64(outNewest))
	q.credit, q.spent = outCredit.of(word), 0
	for next := outNewest.of(word); next > 0 && next <= slots && len(q.sends) < slots; {
		s := &q.shared.Sends.Slots[next-1]
		q.sends = append(q.sends, Send{s.Name[:min(int(s.NameSize), len(s.Name))], s.Data[:min(s.Size, SlotSize)], next - 1})
		next = int(s.Older)
	}
	slices.Reverse(q.sends)
	return q.sends
}

// ReleaseSends gives the library its slots back.
func (q *Queues) ReleaseSends() {
	for _, s := range q.sends {
		q.shared.Sends.release(s.index)
	}
	q.sends = q.sends[:0]
}

// Grant lets the library hold datagrams of that cost, those that are queued included.
func (q *Queues) Grant(limit int) {
	update(&q.shared.Outbox, func(word uint64) uint64 {
		q.spent += max(q.credit-outCredit.of(word), 0)
		q.credit = outCredit.of(word)
		return outCredit.set(word, q.creditFor(limit))
	})
	q.credit = q.creditFor(limit)
}

func (q *Queues) creditFor(limit int) int { return max(min(limit, math.MaxInt32)-q.spent, 0) }

// Revoke has the next send to each destination trapped.
func (q *Queues) Revoke() {
	update(&q.shared.Outbox, func(word uint64) uint64 { return outEpoch.set(word, outEpoch.of(word)+1) })
}

// Slot is a place for a datagram that has arrived. The zero value is none.
type Slot int

// NewSlot returns a slot and its buffer, unless all are in use.
func (q *Queues) NewSlot() (Slot, []byte) {
	index := q.shared.Arrivals.take()
	if index < 0 {
		return 0, nil
	}
	return Slot(index + 1), q.shared.Arrivals.Slots[index].Data[:]
}

// Describe records the source, as a struct sockaddr, and the size of a slot's datagram.
func (q *Queues) Describe(at Slot, name []byte, size int) {
	s := &q.shared.Arrivals.Slots[at-1]
	s.Size, s.NameSize = uint32(size), uint32(copy(s.Name[:], name))
}

// Release frees a slot that the library has not taken.
func (q *Queues) Release(at Slot) { q.shared.Arrivals.release(int(at - 1)) }

// Offered returns how many datagrams were in the queue at the last look.
func (q *Queues) Offered() int { return q.offered }

// Offer opens the queue, adds slots to it, and counts tokens that are in the descriptor.
// More says that other input follows, and news that the program is due a wake-up. If
// it reports true, it has counted a further token, which the caller must post.
func (q *Queues) Offer(added []Slot, tokens int, more, news bool) (post bool) {
	for i, at := range added {
		q.shared.Order[(int(q.position)+q.offered+i)%slots].Store(uint32(at - 1))
	}
	q.open, q.offered = true, q.offered+len(added)
	q.shared.LowWater.Store(uint32(q.offered / 2))
	update(&q.shared.Inbox, func(word uint64) uint64 {
		count, tokens := inCount.of(word)+len(added), inTokens.of(word)+tokens
		post = (count > 0 || more) && (news || tokens == 0 || more && inMore.of(word) == 0)
		if post {
			tokens++
		}
		word = inTokens.set(inCount.set(word, count), tokens)&^uint64(inMore) | uint64(inOpen)
		if more {
			word |= uint64(inMore)
		}
		return word
	})
	return post
}

// Tokens returns how many the queue has counted.
func (q *Queues) Tokens() int { return inTokens.of(q.shared.Inbox.Load()) }

// Taken returns how many datagrams the library has taken since the last look.
func (q *Queues) Taken() int { return q.advance(q.shared.Inbox.Load()) }

func (q *Queues) advance(word uint64) int {
	taken := min(int(uint32(inPosition.of(word))-q.position), q.offered)
	q.position, q.offered = q.position+uint32(taken), q.offered-taken
	return taken
}

// Recall closes the queue. It returns [Queues.Taken], and the tokens that are now the caller's.
func (q *Queues) Recall() (taken, tokens int) {
	if !q.open {
		return 0, 0
	}
	// No word of the past may come again, or a receiver that has paused could take a wrong slot.
	next := q.position + uint32(q.offered) + 1
	last := update(&q.shared.Inbox, func(word uint64) uint64 { return inPosition.set(word&uint64(inRemovers|inEpoch), int(next)) })
	taken = q.advance(last)
	q.open, q.position, q.offered = false, next, 0
	return taken, inTokens.of(last)
}

// HasRemovers reports whether the descriptor may hold tokens that nobody counts.
func (q *Queues) HasRemovers() bool { return inRemovers.of(q.shared.Inbox.Load()) != 0 }

// DismissRemovers has them stop. Each that lives then asks for a repair.
func (q *Queues) DismissRemovers() {
	update(&q.shared.Inbox, func(word uint64) uint64 { return inEpoch.set(inRemovers.set(word, 0), inEpoch.of(word)+1) })
}

// Removing reports whether a receiver may yet take a token from the descriptor. Once it
// is false for a queue that stays closed, none will.
func (q *Queues) Removing() bool { return q.shared.Removing.Load() != 0 }

// TakeReceipt reports whether a receiver has taken a token since the last call. That needs
// SO_PASSCRED on the descriptor.
func (q *Queues) TakeReceipt() bool { return q.shared.Receipt[0].Swap(0) != 0 }

// update changes a word in one step, and returns what it was.
func update(word *atomic.Uint64, change func(uint64) uint64) uint64 {
	for {
		old := word.Load()
		if word.CompareAndSwap(old, change(old)) {
			return old
		}
	}
}
