// Package sequence holds the bookkeeping of reliable delivery: queues of
// numbered datagrams, the duplicate filter, verdicts and reconnection backoff.
// It does no I/O, reads no clock and takes no locks.
package sequence

// Ring is a first-in, first-out queue that reuses its memory. The zero value is
// empty. A pointer to an element is valid until the next Push, Filter or Shrink.
type Ring[T any] struct {
	slots      []T // its length is zero or a power of two
	head, size int
}

const minRing = 16

// Len returns the number of elements.
func (r *Ring[T]) Len() int { return r.size }

// At returns the i'th oldest element.
func (r *Ring[T]) At(i int) *T { return &r.slots[(r.head+i)&(len(r.slots)-1)] }

// Push adds a zero element at the end and returns it.
func (r *Ring[T]) Push() *T {
	if r.size == len(r.slots) {
		r.grow()
	}
	r.size++
	return r.At(r.size - 1)
}

// Pop removes the oldest element.
func (r *Ring[T]) Pop() {
	var zero T
	r.slots[r.head] = zero
	r.head = (r.head + 1) & (len(r.slots) - 1)
	r.size--
	if r.size == 0 {
		r.head = 0 // stay on memory that is in the cache
	}
}

// Filter removes the elements that keep rejects. It visits all, oldest first.
func (r *Ring[T]) Filter(keep func(*T) bool) {
	kept := 0
	for i := range r.size {
		if element := r.At(i); keep(element) {
			if kept < i {
				*r.At(kept) = *element
			}
			kept++
		}
	}
	var zero T
	for i := kept; i < r.size; i++ {
		*r.At(i) = zero
	}
	r.size = kept
}

// Shrink gives up the memory of an empty ring that had grown.
func (r *Ring[T]) Shrink() {
	if r.size == 0 && len(r.slots) > minRing {
		*r = Ring[T]{}
	}
}

func (r *Ring[T]) grow() {
	slots := make([]T, max(minRing, 2*r.size))
	n := copy(slots, r.slots[r.head:])
	copy(slots[n:], r.slots[:r.head])
	r.slots, r.head = slots, 0
}
