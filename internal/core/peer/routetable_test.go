package peer

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/wire"
)

var errLost = errors.New("lost")

func onNetwork(number int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(number), 2}) }

// tableOn returns one with a route that is up from each of the cards.
func tableOn(cards ...int) *routeTable {
	table := newRouteTable(onNetwork(0))
	var list []netip.Addr
	for i := range cards {
		list = append(list, onNetwork(i))
	}
	table.learn(list, 0)
	for i, r := range table.list {
		r.succeed(source{r.remote.Prev(), cards[i]}, 0)
	}
	return &table
}

// probeDue starts the probes that are due, and returns the places of their routes.
func (t *routeTable) probeDue(now time.Duration) (places []int) {
	for i, r := range t.list {
		if t.isDue(r, now) {
			r.probe = &probe{began: now}
			places = append(places, i)
		}
	}
	return places
}

func wantPicks(t *testing.T, table *routeTable, want ...int) {
	t.Helper()
	var got []int
	for index := range want {
		got = append(got, slices.Index(table.list, table.pick(uint8(index))))
	}
	if !slices.Equal(got, want) {
		t.Errorf("the paths take the routes %v, want %v", got, want)
	}
}

func TestPathsAreDealtOverRoutesThatAreUp(t *testing.T) {
	table := tableOn(1, 1, 2)
	wantPicks(t, table, 0, 2, 1, 0)
	table.list[0].fail(errLost, 0)
	wantPicks(t, table, 1, 2, 1)
	table.learn([]netip.Addr{onNetwork(0), onNetwork(2), onNetwork(3)}, 0)
	wantPicks(t, table, 2, 2) // neither the withdrawn nor the untried
	table.list[2].fail(errLost, 0)
	wantPicks(t, table, 0, 0) // only there can a restarted peer be met
	table.list[3].succeed(source{onNetwork(3).Prev(), 3}, 0)
	wantPicks(t, table, 3)
	table.list[0].succeed(table.list[0].source, 0)
	wantPicks(t, table, 0, 3)
}

func TestSilentRouteIsDownOnlyIfAnotherAnswers(t *testing.T) {
	table, now := tableOn(1, 2), 10*time.Second
	if due := table.probeDue(now); due != nil {
		t.Errorf("healthy routes %v are probed", due)
	}
	table.suspect(true, now)
	if due := table.probeDue(now); len(due) != 2 {
		t.Errorf("under suspicion, routes %v are probed", due)
	}
	if late := table.overdue(now + time.Second); late != nil {
		t.Error("a peer that is stopped has a route blamed")
	}
	other := table.list[1]
	other.took = 100 * time.Millisecond
	other.succeed(other.source, now+other.took)
	if late := table.overdue(now + probePatience + other.took); late != nil {
		t.Error("a distant peer gets no more time")
	}
	if late := table.overdue(now + probePatience + 2*other.took); !slices.Equal(late, table.list[:1]) {
		t.Errorf("%d routes are overdue, want the first", len(late))
	}
}

func TestProbesOfDeadRoutesBecomeRare(t *testing.T) {
	table := tableOn(1, 2)
	table.learn([]netip.Addr{onNetwork(0), onNetwork(1), onNetwork(2)}, 0)
	table.list[1].fail(errLost, 0)
	var probes [3]int
	for now := time.Duration(0); now < time.Hour; now += 100 * time.Millisecond {
		for _, i := range table.probeDue(now) {
			probes[i]++
			if r := table.list[i]; i == 0 {
				r.succeed(r.source, now)
			} else {
				r.fail(errLost, now)
			}
		}
	}
	if probes[0] != 59 || probes[1] < 360 || probes[1] > 390 || probes[2] < 6 || probes[2] > 12 {
		t.Errorf("in an hour, a spare, a failed and an unreachable route got %v probes", probes)
	}
	var states []string
	for _, s := range table.states(onNetwork(0), time.Hour) {
		states = append(states, s.State)
	}
	if !slices.Equal(states, []string{"up", "down", "unreachable"}) {
		t.Errorf("they are shown as %v", states)
	}
}

func TestEverChangingListsStayBounded(t *testing.T) {
	table := tableOn(1)
	for round := range 15 {
		now := time.Duration(round) * time.Millisecond
		var list []netip.Addr
		for i := range wire.MaxAddresses {
			list = append(list, onNetwork(1+round*wire.MaxAddresses+i))
		}
		table.learn(list, now)
		if due := table.probeDue(now); len(due) > 0 || len(table.list) > 1+wire.MaxAddresses {
			t.Fatalf("list %d leaves %d routes, of which %v are probed at once", round, len(table.list), due)
		}
		table.list[1].succeed(source{onNetwork(0).Prev(), 1}, now)
	}
	table.clear()
	if len(table.list) != 1 || table.hasSpare() {
		t.Errorf("%d routes outlive their process", len(table.list))
	}
}
