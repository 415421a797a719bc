package account

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/stats"
)

// Each datagram goes to a port of its own, so that a report names it.
func TestAFlushHearsOfAllThatItWaitedForAndOfNothingLater(t *testing.T) {
	type datagram struct {
		epoch            uint32
		failed, returned bool
	}
	type flush struct {
		*Flush
		owed []int // the datagrams before it whose failure no flush had returned
	}
	rapid.Check(t, func(t *rapid.T) {
		a := Account{Counters: new(stats.Counters)}
		a.Epoch.Store(rapid.SampledFrom([]uint32{0, 1<<32 - 2}).Draw(t, "epoch"))
		var sent []datagram
		var flushes []flush
		check := func(got []endpoint.Failure, owed []int) {
			counts := map[int]int{}
			for _, f := range got {
				counts[int(f.To.Port)] += f.Count
			}
			for _, i := range owed {
				if sent[i].failed {
					counts[i]--
					sent[i].returned = true
				}
			}
			for i, surplus := range counts {
				if surplus != 0 {
					t.Fatalf("datagram %d is reported %d times too often in %v", i, surplus, got)
				}
			}
		}
		unreturned := func() (owed []int) {
			for i, d := range sent {
				if !d.returned {
					owed = append(owed, i)
				}
			}
			return owed
		}
		for range 60 {
			switch step, pick := rapid.IntRange(0, 3).Draw(t, "step"), rapid.IntRange(0, 59).Draw(t, "pick"); {
			case step == 0:
				sent = append(sent, datagram{epoch: a.Epoch.Load()})
			case step == 1 && len(sent) > 0 && !sent[pick%len(sent)].failed:
				i := pick % len(sent)
				sent[i].failed = true
				a.FailSent(sent[i].epoch, address.Socket{IP: netip.IPv6Loopback(), Port: uint16(i)}, endpoint.Refused, 1)
			case step == 2:
				flushes = append(flushes, flush{a.BeginFlush(), unreturned()})
			case step == 3 && len(flushes) > 0:
				i := pick % len(flushes)
				got, _ := a.EndFlush(flushes[i].Flush)
				check(got, flushes[i].owed)
				flushes = slices.Delete(flushes, i, i+1)
			}
		}
		a.Closed.Store(true)
		for _, f := range flushes[len(flushes)/2:] {
			if got, open := a.EndFlush(f.Flush); open || got != nil {
				t.Fatalf("a flush of a closed account got %v", got)
			}
		}
		got := a.TakeFailures()
		check(got, unreturned())
	})
}
