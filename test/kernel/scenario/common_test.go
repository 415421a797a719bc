//go:build linux && !gords_portable

package scenario

import (
	"net/netip"
	"testing"
)

// The scenarios here must pass for any two parties that can talk.

func datagramsBothWays(t *testing.T, a, b *party) {
	const count = 300
	forth, back := startFlows(t, a, b, Edges, count)
	forth.requireCount(t, count)
	back.requireCount(t, count)
	order(t, a, "Flush", None{})
}

func ping(t *testing.T, from, to *party) {
	for range 3 {
		order(t, from, "Ping", to.addr)
	}
}

// congestion fills a port that nobody reads. That must hold back its sender,
// and only for this port, until the port is read.
func congestion(t *testing.T, from, to *party) {
	narrow, wide := newFlow(from, to, narrowPort, Small), newFlow(from, to, mainPort, Small)
	next := narrow.fill(t)

	wide.collect(t)
	wide.send(t, 0, tail)
	wide.requireCount(t, tail)

	narrow.send(t, next, 200)
	ping(t, from, to)
	if progress := from.progress(t); progress.Next != next {
		t.Fatalf("%s sent %d datagrams to a congested port", from.name, progress.Next-next)
	}
	narrow.collect(t)
	narrow.requireCount(t, next+200)
}

// bothWays runs a scenario in each direction.
func bothWays(scenario func(t *testing.T, from, to *party)) func(t *testing.T, a, b *party) {
	return func(t *testing.T, a, b *party) {
		scenario(t, a, b)
		scenario(t, b, a)
	}
}

// transfer has server read and write the regions of owner.
func transfer(t *testing.T, owner, server *party, run Transfers) {
	t.Helper()
	run.Server = netip.AddrPortFrom(server.addr, mainPort)
	results := make(chan error, 2)
	go func() { results <- try(server.remote, "Party.Serve", run, &None{}) }()
	go func() { results <- try(owner.remote, "Party.Offer", run, &None{}) }()
	check(t, <-results)
	check(t, <-results)
}

// underResets runs traffic both ways through each kind of reset in turn.
func underResets(t *testing.T, a, b *party, rounds int, resets ...func()) (forth, back *flow) {
	t.Helper()
	forth, back = startFlows(t, a, b, Small, 0)
	awaitTraffic(t, forth, back)
	for i := range rounds {
		var before string
		waitFor(t, "a link to break", func() bool {
			c := a.connection(t)
			before = c.DroppedAt.String()
			return c.State == "up"
		})
		resets[i%len(resets)]()
		waitFor(t, a.name+" to notice the reset", func() bool { return a.connection(t).DroppedAt.String() != before })
		awaitTraffic(t, forth, back)
	}
	return forth, back
}

// pairing starts the two parties of each scenario on new addresses.
type pairing struct {
	near, far           guest
	nearStack, farStack Stack
	layout              layout
}

func (p pairing) start(t *testing.T) (a, b *party) {
	t.Helper()
	near, far := newSites(t, p.near, p.far, p.layout)
	return near.start(t, p.nearStack), far.start(t, p.farStack)
}

func (p pairing) run(t *testing.T, name string, scenario func(t *testing.T, a, b *party)) {
	t.Run(p.layout.name+"/"+name, func(t *testing.T) {
		a, b := p.start(t)
		scenario(t, a, b)
	})
}
