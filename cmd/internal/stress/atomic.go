//go:build linux && !gords_portable

package stress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"

	"github.com/gords/gords/rds"
)

// With an atomic mode, every request of a side opens the same word, and the other side
// adds 1 to it before each ack. Nobody else changes the word, so the adding side knows
// what it must find there.

var errNoAtomics = errors.New("the peer does no atomics; -M 3 and -M 4 need a gords rds-stress that has them on both sides")

func (o *Options) atomics() bool { return o.Mode == ModeFetchAdd || o.Mode == ModeCompareSwap }

// additions is the account of what one side's tasks have added to the other's word.
type additions struct {
	begun, done atomic.Uint64
	// found is the sum of the values that they found.
	found atomic.Uint64
}

// add makes one addition with apply, which is given the least value that the word can have.
func (a *additions) add(apply func(least uint64) (old uint64, err error)) error {
	least := a.done.Load()
	a.begun.Add(1)
	old, err := apply(least)
	if err != nil {
		return err
	}
	if most := a.begun.Load() - 1; old < least || old > most {
		return fmt.Errorf("the word was %d, not from %d to %d: additions were lost or repeated", old, least, most)
	}
	a.found.Add(old)
	a.done.Add(1)
	return nil
}

// check is for the end of a run: n additions have found each of 0 to n-1. If one was
// cut short, its value is not known.
func (a *additions) check() error {
	n := a.done.Load()
	if want := n / 2 * ((n - 1) | 1); n == a.begun.Load() && a.found.Load() != want {
		return fmt.Errorf("%d additions found values whose sum is %d, not %d: they were not atomic", n, a.found.Load(), want)
	}
	return nil
}

func (l *load) allocateWord() (err error) {
	if l.atomics() {
		l.word, err = rds.Alloc(os.Getpagesize())
	}
	return err
}

// openWord gives the task a key of its own for the side's word.
func (t *task) openWord() (err error) {
	if t.atomics() {
		t.wordKey, err = t.socket.Register(rds.Region{Data: t.word[:8], Access: rds.RemoteAtomic})
	}
	return err
}

// addToWord carries out what a request of p asks for. The wait needs nothing of p's task.
func (t *task) addToWord(ctx context.Context, p *peer, asked rdmaFields) error {
	if asked.op != t.Mode {
		return errNoAtomics
	}
	if t.stopping.Load() {
		return nil
	}
	err := t.additions.add(func(guess uint64) (uint64, error) {
		if t.Mode == ModeFetchAdd {
			return t.socket.FetchAdd(ctx, p.addr, asked.key, 0, 1)
		}
		for {
			old, err := t.socket.CompareSwap(ctx, p.addr, asked.key, 0, guess, guess+1)
			if err != nil || old == guess {
				return old, err
			}
			guess = old
		}
	})
	if _, failed := errors.AsType[*net.OpError](err); failed && t.stopping.Load() {
		return nil // the peer may have freed its word already
	}
	return err
}
