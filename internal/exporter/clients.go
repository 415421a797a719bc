package exporter

import (
	"maps"

	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/mr"
)

// clientsLabel stands for all nodes that are clients, since each has a random name.
const clientsLabel = "clients"

// clients adds up those nodes. Its counters keep the share of clients that have gone,
// or Prometheus would take the drop for a restart.
type clients struct {
	// counters is nil until there has been a client.
	counters map[string]uint64
	pools    map[string]mr.Pool // by class; only the counters
	// counted has, for each client, how much of each of its counters is in the totals.
	counted map[string]map[string]uint64
}

// merge returns the nodes and pools of a scrape, with one node in place of all clients.
// A client that does not answer shows only in the findings.
func (c *clients) merge(sc *scrape) (nodes []report.Node, pools []report.Pool) {
	if c.counters == nil {
		if len(sc.clients) == 0 {
			return sc.Nodes, sc.Pools
		}
		*c = clients{map[string]uint64{}, map[string]mr.Pool{}, map[string]map[string]uint64{}}
	}
	maps.DeleteFunc(c.counted, func(client string, _ map[string]uint64) bool { return !sc.clients[client] })

	all := report.Node{Name: clientsLabel, Kind: report.Client, Status: report.Running, Counters: c.counters, RDMAError: "none has a device"}
	for _, n := range sc.Nodes {
		if !sc.clients[n.Name] {
			nodes = append(nodes, n)
			continue
		}
		for name, value := range n.Counters {
			c.counters[name] += c.growth(n.Name, name, value)
		}
		if n.Status == report.Running && n.RDMAError == "" {
			all.RDMAError = ""
		}
		if !n.TLSExpiresAt.IsZero() && (all.TLSExpiresAt.IsZero() || n.TLSExpiresAt.Before(all.TLSExpiresAt)) {
			all.TLSExpiresAt = n.TLSExpiresAt
		}
	}
	return append(nodes, all), c.mergePools(sc)
}

func (c *clients) mergePools(sc *scrape) (pools []report.Pool) {
	sums := maps.Clone(c.pools)
	for _, p := range sc.Pools {
		if !sc.clients[p.Node] {
			pools = append(pools, p)
			continue
		}
		sum := sums[p.Class]
		sum.Limit += p.Limit
		sum.InUse += p.InUse
		sum.Dirty += p.Dirty
		sum.Peak += p.Peak
		sum.Bytes += p.Bytes
		sum.Flushes += c.growth(p.Node, "flushes of "+p.Class, p.Flushes)
		sum.Exhausted += c.growth(p.Node, "exhausted of "+p.Class, p.Exhausted)
		sums[p.Class] = sum
	}
	for class, sum := range sums {
		sum.Class = class
		pools = append(pools, report.Pool{Origin: report.Origin{Node: clientsLabel}, Pool: sum})
		c.pools[class] = mr.Pool{Flushes: sum.Flushes, Exhausted: sum.Exhausted}
	}
	return pools
}

// growth returns how much a client's counter has grown since the last call.
func (c *clients) growth(client, counter string, value uint64) uint64 {
	if c.counted[client] == nil {
		c.counted[client] = map[string]uint64{}
	}
	before := c.counted[client][counter]
	c.counted[client][counter] = value
	return value - min(before, value)
}
