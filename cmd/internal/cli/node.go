package cli

import (
	"math"

	"github.com/gords/gords/rds"
)

// maxPaths is the limit of [rds.Config.Paths].
const maxPaths = 8

// NodeFlags adds the flags that fill the settings of a node. The command itself
// must handle any further transports that it offers.
func NodeFlags(c *Command, config *rds.Config, further ...rds.Transport) {
	config.Transport = rds.TransportAuto
	Choice(c, &config.Transport, "transport",
		append([]rds.Transport{rds.TransportAuto, rds.TransportTCP, rds.TransportRDMA}, further...),
		"what carries the datagrams; auto is RDMA where it comes up, else TCP")
	Int(c, &config.Port, "node-port", "", 1, math.MaxUint16,
		"port of the links between nodes, the same on all of them; change it to run beside the kernel's RDS")
	Int(c, &config.Paths, "paths", "", 1, maxPaths, "TCP streams to each peer, over which pairs of sockets are spread (default 1)")
	prefixes(c, &config.Allow, "allow", "talk only to peers in these networks, such as 10.0.0.0/8,fd00::/8")
	tlsFlags(c, config)
	c.BoolVar(&config.BusyPoll, "busy-poll", false, "poll and never sleep: the lowest latency, for a whole core")
	c.BoolVar(&config.LazyInvalidation, "lazy-invalidation", false, "invalidate freed RDMA keys in batches, as Linux does")
}
