//go:build linux && !gords_portable

package info

import (
	"fmt"
	"slices"
	"time"

	"github.com/gords/gords/rds"
)

// routes returns those of the peer, each in use if any path is on it.
func (b *bundle) routes() []rds.RouteState {
	routes := slices.Clone(b.Routes)
	for _, p := range b.paths {
		for i := range min(len(routes), len(p.Routes)) {
			routes[i].InUse = routes[i].InUse || p.Routes[i].InUse
		}
	}
	return routes
}

func describeRoute(r *rds.RouteState, now time.Time) string {
	text := r.Remote.String()
	if r.Local.IsValid() {
		text += " from " + r.Local.String()
	}
	text += " is " + r.State
	if r.InUse {
		text += " and in use"
	}
	if !r.FailedAt.IsZero() {
		text += " since " + duration(now.Sub(r.FailedAt)) + " ago"
	}
	if r.Error != "" {
		text += ": " + r.Error
	}
	return text
}

// diagnoseRoutes is for a connection that is up, which has no other finding to show that a network has failed.
func (b *bundle) diagnoseRoutes(now time.Time) (found []Finding) {
	for _, r := range b.Routes {
		if b.up > 0 && r.State == "down" {
			found = append(found, Finding{
				Kind: "route-down", Node: b.Node, subject: b.name() + r.Remote.String(),
				Text: fmt.Sprintf("%s: the route to %s; check that network's cards, cables and firewall", b.name(), describeRoute(&r, now)),
			})
		}
	}
	return found
}
