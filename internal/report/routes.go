package report

import (
	"fmt"
	"slices"
	"time"

	"github.com/gords/gords/rds"
)

// AllRoutes returns those of the peer, each in use if any path is on it.
func (b *Bundle) AllRoutes() []rds.RouteState {
	routes := slices.Clone(b.Routes)
	for _, p := range b.Paths {
		for i := range min(len(routes), len(p.Routes)) {
			routes[i].InUse = routes[i].InUse || p.Routes[i].InUse
		}
	}
	return routes
}

// DescribeRoute says what state a route is in, since when and why.
func DescribeRoute(r *rds.RouteState, now time.Time) string {
	text := r.Remote.String()
	if r.Local.IsValid() {
		text += " from " + r.Local.String()
	}
	text += " is " + r.State
	if r.InUse {
		text += " and in use"
	}
	if !r.FailedAt.IsZero() {
		text += " since " + Duration(now.Sub(r.FailedAt)) + " ago"
	}
	if r.Error != "" {
		text += ": " + r.Error
	}
	return text
}

// diagnoseRoutes is for a connection that is up, which has no other finding to show that a network has failed.
func (b *Bundle) diagnoseRoutes(now time.Time) (found []Finding) {
	for _, r := range b.Routes {
		if b.PathsUp > 0 && r.State == "down" {
			found = append(found, Finding{
				Kind: "route-down", Node: b.Node, subject: b.name() + r.Remote.String(),
				Text: fmt.Sprintf("%s: the route to %s; check that network's cards, cables and firewall", b.name(), DescribeRoute(&r, now)),
			})
		}
	}
	return found
}
