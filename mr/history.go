package mr

// A device chooses its keys, and issues them again. What keeps an old cookie out
// of a later region is the address, which is ours to choose:
//
// A key is accepted only for a region that lies wholly below the key's earlier
// regions. Offsets count upwards, so no old cookie reaches it, whatever its Offset.
//
// Addresses fall slowly, because regions with different keys can share them. When
// they run out they start again near the top, where no used key is acceptable. A key
// that has ended unspent may have honest late users, and is then set aside for good.
// The others are set aside for as long as the device has room, and then start afresh.
//
// A window cannot change its address, so it passes over every key that is remembered here.

import (
	"math/rand/v2"
	"os"
)

const (
	addressSpace = 1 << addressBits
	// maxUnspent is how many keys that ended unspent are remembered. Beyond that
	// the device gets no more regions.
	maxUnspent = 1 << 20
	// At least maxSpent of the latest spent keys are remembered, and at most twice that.
	maxSpent = 1 << 14
)

// history chooses the addresses of a device's regions, and judges its keys.
// Addresses here have no domain.
type history struct {
	// New regions end at top. Bottom is the lowest address given since they started again.
	top, bottom uint32
	ended       int // keys, since top was lowered

	unspent map[uint32]unspentKey
	spent   [2]map[uint32]uint32 // the lowest address of each key; the newer map first
}

type unspentKey struct {
	lowest uint32
	// awaited means that the datagram of an operation may be on its way. A kernel's
	// names only the key, and so would spend a use-once region that has it.
	awaited bool
}

// verdict is what to do with a key that the device has offered.
type verdict uint8

const (
	accept verdict = iota
	taken          // by a region whose key was made in software, or by the former device
	tryLower
	setAside
	setAsideForGood
)

func newHistory() history {
	return history{unspent: map[uint32]unspentKey{}, spent: [2]map[uint32]uint32{{}, {}}}
}

// place returns an address for buf. The start is random, since the address is all
// that an untrusted peer cannot guess of a device's cookie.
func (h *history) place(buf []byte, random *rand.Rand) uint32 {
	pageSize, inPage := uint32(os.Getpagesize()), uint32(offsetInPage(buf))
	span := (inPage + uint32(len(buf)) + pageSize - 1) / pageSize * pageSize
	if span > h.top {
		choices := (addressSpace - max(span, addressSpace/2)) / pageSize
		h.top = addressSpace - random.Uint32N(choices)*pageSize
		h.bottom = h.top
	}
	h.bottom = min(h.bottom, h.top-span)
	return h.top - span + inPage
}

// judge decides on the key for a region.
func (h *history) judge(key, address, size uint32, useOnce bool) verdict {
	end := address + size
	past, unspent := h.unspent[key]
	if unspent && end > past.lowest {
		return h.makeWay(past.lowest, size, setAsideForGood)
	}
	for _, keys := range h.spent {
		if lowest, spent := keys[key]; spent && end > lowest {
			return h.makeWay(lowest, size, setAside)
		}
	}
	if past.awaited && useOnce {
		return setAside
	}
	return accept
}

func (h *history) remembers(key uint32) bool {
	_, unspent := h.unspent[key]
	_, spent := h.spent[0][key]
	_, spentEarlier := h.spent[1][key]
	return unspent || spent || spentEarlier
}

// makeWay moves new regions below an address, if the addresses have got that far and
// a region of that size still fits.
func (h *history) makeWay(address, size uint32, otherwise verdict) verdict {
	if address < h.bottom || h.bottom < size+uint32(os.Getpagesize()) {
		return otherwise
	}
	h.top, h.ended = h.bottom, 0
	return tryLower
}

// record notes that a key is dead. It lowers the addresses before the device can
// issue the key again, which is after distance others have ended.
func (h *history) record(key, address uint32, spent bool, distance int) {
	h.ended++
	if h.ended >= distance {
		h.top, h.ended = h.bottom, 0
	}
	if !spent {
		h.unspent[key] = unspentKey{lowest: address, awaited: true}
		return
	}
	if len(h.spent[0]) == maxSpent {
		clear(h.spent[1])
		h.spent[0], h.spent[1] = h.spent[1], h.spent[0]
	}
	h.spent[0][key] = address
}

// forgive is for a key that was to be set aside. It drops what time heals.
func (h *history) forgive(key uint32, wasSetAside bool) {
	for _, keys := range h.spent {
		delete(keys, key)
	}
	if past, unspent := h.unspent[key]; unspent && wasSetAside {
		h.unspent[key] = unspentKey{lowest: past.lowest}
	}
}
