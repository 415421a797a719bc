package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/hostaddr"
)

// Node adds a flag that takes a host, and perhaps a link port: see [Command.SetNode].
func Node(c *Command, p *address.Node, name, shorthand, usage string) {
	c.VarP(funcValue{"ADDR", func(text string) error { return c.SetNode(p, text) }}, name, shorthand, usage)
}

// SetNode is [Command.SetHost] for a form such as 10.0.0.1 or 10.0.0.1@20001.
func (c *Command) SetNode(p *address.Node, text string) error {
	host, port, hasPort := strings.Cut(text, "@")
	number, err := strconv.ParseUint(strings.TrimSpace(port), 10, 16)
	if hasPort && (err != nil || number == 0) {
		return fmt.Errorf("link port %q is not a number from 1 to 65535; write it like 10.0.0.1@20001", port)
	}
	p.ID = address.ID(number)
	return c.SetHost(&p.IP, host)
}

// funcValue is a flag that shows no default.
type funcValue struct {
	kind string
	set  func(string) error
}

func (v funcValue) Type() string          { return v.kind }
func (funcValue) String() string          { return "" }
func (v funcValue) Set(text string) error { return v.set(text) }

// SetHost resolves one end of a connection. Of each name's addresses it takes one
// of a family that all the command's ends have, and IPv4 if both would do.
func (c *Command) SetHost(p *netip.Addr, host string) error {
	ips, err := hostaddr.Lookup(host)
	if err == nil {
		c.setEnd(p, ips)
	}
	return err
}

func (c *Command) setEnd(p *netip.Addr, ips []netip.Addr) {
	c.ends[p] = ips
	family := netip.IPv4Unspecified()
	for _, ips := range c.ends {
		if !slices.ContainsFunc(ips, netip.Addr.Is4) {
			family = netip.IPv6Unspecified()
		}
	}
	for p, ips := range c.ends {
		*p = hostaddr.Pick(ips, family)
	}
}

// SplitList returns the items between commas or spaces. It keeps an empty one,
// since that may be a variable that was not set.
func SplitList(list string) []string {
	var items []string
	for part := range strings.SplitSeq(list, ",") {
		words := strings.Fields(part)
		if len(words) == 0 {
			words = []string{""}
		}
		items = append(items, words...)
	}
	return items
}

// prefixes adds a flag that takes networks, and may be repeated.
func prefixes(c *Command, p *[]netip.Prefix, name, usage string) {
	c.Var(funcValue{"LIST", func(list string) error {
		for _, text := range SplitList(list) {
			if text == "" {
				return errors.New("an entry is empty, perhaps from a variable that is not set; " +
					"give networks such as 10.0.0.0/8,192.0.2.7, in quotes if there are spaces")
			}
			prefix := parsePrefix(text)
			if !prefix.IsValid() {
				return errors.New("give networks or addresses with commas between them, such as 10.0.0.0/8,192.0.2.7")
			}
			*p = append(*p, prefix.Masked())
		}
		return nil
	}}, name, usage)
}

// parsePrefix returns an invalid prefix for bad text.
func parsePrefix(text string) netip.Prefix {
	host, length, hasLength := strings.Cut(text, "/")
	ip, ok := hostaddr.Parse(host)
	bits, err := strconv.ParseUint(length, 10, 8)
	switch {
	case !ok || hasLength && err != nil:
		return netip.Prefix{}
	case !hasLength:
		return netip.PrefixFrom(ip, ip.BitLen())
	case ip.Is4() && strings.Contains(host, ":"): // it was mapped
		return netip.PrefixFrom(ip, int(bits)-96)
	}
	return netip.PrefixFrom(ip, int(bits))
}
