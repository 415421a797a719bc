package cli

import (
	"errors"
	"math"
	"net/netip"
	"strings"

	"github.com/gords/gords/rds"
)

// NodeFlags adds the flags that fill the settings of a node. The command itself
// must handle any further transports that it offers.
func NodeFlags(c *Command, config *rds.Config, further ...rds.Transport) {
	config.Transport = rds.TransportAuto
	Choice(c, &config.Transport, "transport",
		append([]rds.Transport{rds.TransportAuto, rds.TransportTCP, rds.TransportRDMA}, further...),
		"what carries the datagrams; auto is RDMA where it comes up, else TCP")
	Int(c, &config.Port, "node-port", "", 1, math.MaxUint16,
		"port of the links between nodes, the same on all of them; change it to run beside the kernel's RDS")
	c.Var(prefixesValue{&config.Allow}, "allow", "talk only to peers in these networks, such as 10.0.0.0/8,fd00::/8")
	tlsFlags(c, config)
	c.BoolVar(&config.BusyPoll, "busy-poll", false, "poll and never sleep: the lowest latency, for a whole core")
	c.BoolVar(&config.LazyInvalidation, "lazy-invalidation", false, "invalidate freed RDMA keys in batches, as Linux does")
}

type prefixesValue struct{ p *[]netip.Prefix }

func (v prefixesValue) Type() string { return "LIST" }

func (v prefixesValue) String() string {
	texts := make([]string, len(*v.p))
	for i, prefix := range *v.p {
		texts[i] = prefix.String()
	}
	return strings.Join(texts, ",")
}

func (v prefixesValue) Set(list string) error {
	for text := range strings.SplitSeq(list, ",") {
		prefix, err := netip.ParsePrefix(text)
		if err != nil {
			ip, err := netip.ParseAddr(text)
			if err != nil {
				return errors.New("give networks or addresses with commas between them, such as 10.0.0.0/8,192.0.2.7")
			}
			prefix = netip.PrefixFrom(ip.Unmap(), ip.Unmap().BitLen())
		}
		*v.p = append(*v.p, prefix.Masked())
	}
	return nil
}
