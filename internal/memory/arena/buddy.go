package arena

import "math/bits"

// buddy hands out aligned blocks of 1<<order units.
//
// It is a complete binary tree in an array, with the root at 1. Each node holds
// one more than the order of the largest free block below it, or zero if there
// is none. The nodes under an allocated block are left as they were: all free.
type buddy []uint8

func newBuddy(order int) buddy {
	b := make(buddy, 2<<order)
	for node := 1; node < len(b); node++ {
		b[node] = uint8(order + 2 - bits.Len(uint(node)))
	}
	return b
}

func (b buddy) units() int    { return len(b) / 2 }
func (b buddy) topOrder() int { return bits.Len(uint(b.units())) - 1 }
func (b buddy) empty() bool   { return int(b[1]) == b.topOrder()+1 }

// take returns the first unit of the lowest free block of that order.
func (b buddy) take(order int) (unit int, ok bool) {
	if int(b[1]) <= order {
		return 0, false
	}
	node := 1
	for range b.topOrder() - order {
		node *= 2
		if int(b[node]) <= order {
			node++
		}
	}
	b[node] = 0
	b.update(node, order)
	return node<<order - b.units(), true
}

// find returns the first unit of the allocated block that holds unit, if there is one. It
// looks from the root down, so that many lookups in one large block touch little memory.
func (b buddy) find(unit int) (first int, ok bool) {
	for order := b.topOrder(); order >= 0; order-- {
		node := (b.units() + unit) >> order
		if b[node] == 0 && (order == 0 || b[2*node] != 0) { // or its halves are full, each by itself
			return node<<order - b.units(), true
		}
	}
	return 0, false
}

// give frees the block that starts at unit, if there is one, and returns its order.
func (b buddy) give(unit int) (order int, ok bool) {
	node := b.units() + unit
	for b[node] != 0 {
		if node%2 == 1 {
			return 0, false // no larger block starts here
		}
		node /= 2
		order++
	}
	b[node] = uint8(order + 1)
	b.update(node, order)
	return order, true
}

// update corrects the ancestors of a node of that order.
func (b buddy) update(node, order int) {
	for ; node > 1; node, order = node/2, order+1 {
		largest := max(b[node], b[node^1])
		if int(min(b[node], b[node^1])) == order+1 {
			largest++ // both halves are free
		}
		b[node/2] = largest
	}
}
