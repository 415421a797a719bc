package account

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/gords/gords/internal/core/wait"
)

func TestOtherSharesWakeASenderExactlyWhenThereIsSpace(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var a Account
		a.SetLimit(1000)
		shares, waiting := make([]Share, 5), map[int]wait.Ticket{}
		for i := range shares {
			shares[i].Account = &a
		}
		for range 100 {
			actor := rapid.IntRange(0, len(shares)-1).Draw(t, "share")
			s, mayCrowdOut := &shares[actor], false
			switch step, size := rapid.IntRange(0, 4).Draw(t, "step"), rapid.IntRange(1, 1000).Draw(t, "size"); {
			case step == 0:
				s.Refund(min(size, s.Queued()))
			case step == 1:
				s.SetStuck(size%2 == 0)
				mayCrowdOut = true
			case s.Room() > 0:
				s.Charge(size)
			default:
				waiting[actor] = s.Waiters.Ticket()
				s.AwaitRoom()
			}
			for i, ticket := range waiting {
				due := shares[i].Room() > 0 || mayCrowdOut && shares[i].CrowdedOut() && ticket.Stale()
				if due != ticket.Stale() && (due || i != actor) {
					t.Fatalf("share %d has room for %d bytes; woken: %v", i, shares[i].Room(), ticket.Stale())
				}
				if ticket.Stale() {
					delete(waiting, i)
				}
			}
		}
		for i := range shares {
			shares[i].Close()
		}
		if len(a.short) > 0 {
			t.Fatalf("%d closed shares are still listed", len(a.short))
		}
	})
}
