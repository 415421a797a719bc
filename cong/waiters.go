package cong

import "slices"

// Waiters remembers who was held back by which port, so that a new map wakes
// exactly those whose port has cleared. The zero value is empty.
type Waiters[T comparable] struct {
	waiting []waiter[T]
}

type waiter[T comparable] struct {
	who  T
	port uint16
}

// Add records that who waits for port. The caller adds each waiter once.
func (w *Waiters[T]) Add(port uint16, who T) {
	w.waiting = append(w.waiting, waiter[T]{who, port})
}

// Remove forgets who.
func (w *Waiters[T]) Remove(who T) {
	w.waiting = slices.DeleteFunc(w.waiting, func(x waiter[T]) bool { return x.who == who })
}

// Wake forgets each waiter whose port is clear in m and passes it to wake,
// which must not call methods of w.
func (w *Waiters[T]) Wake(m *Map, wake func(T)) {
	w.waiting = slices.DeleteFunc(w.waiting, func(x waiter[T]) bool {
		if m.Congested(x.port) {
			return false
		}
		wake(x.who)
		return true
	})
}
