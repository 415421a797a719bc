package sequence

import "slices"

// Epochs counts unfinished things by when they began, so that one can wait for
// all that began before some moment without being held up by later ones. The
// zero value has none.
type Epochs struct {
	present uint32
	count   int // in the present epoch
	// past holds the earlier epochs that are not finished, oldest first.
	past []epochCount
}

type epochCount struct {
	epoch uint32
	count int
}

// Present returns the epoch in which things begin now.
func (e *Epochs) Present() uint32 { return e.present }

// Add changes the count of the present epoch, or of one that is not finished.
func (e *Epochs) Add(epoch uint32, delta int) {
	if epoch == e.present {
		e.count += delta
		return
	}
	i, _ := slices.BinarySearchFunc(e.past, epoch, func(c epochCount, epoch uint32) int { return int(int32(c.epoch - epoch)) })
	if e.past[i].count += delta; e.past[i].count == 0 {
		e.past = slices.Delete(e.past, i, i+1)
	}
}

// Cut returns an epoch that comes after all that has begun.
func (e *Epochs) Cut() uint32 {
	if e.count > 0 {
		e.past = append(e.past, epochCount{e.present, e.count})
		e.present, e.count = e.present+1, 0
	}
	return e.present
}

// FinishedBefore reports whether all that began before epoch has finished.
func (e *Epochs) FinishedBefore(epoch uint32) bool {
	return len(e.past) == 0 || int32(e.past[0].epoch-epoch) >= 0
}
