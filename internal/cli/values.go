package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

var errNotInteger = errors.New("write a whole number such as 64, 0x40 or 0100, with at most one suffix k, m or g")

// ParseUint reads a decimal, 0x hexadecimal or leading-0 octal number with an
// optional suffix k, m or g in either case, for 2^10, 2^20 or 2^30.
func ParseUint(text string) (uint64, error) {
	digits, shift := strings.ToLower(text), 0
	for i, suffix := range []string{"k", "m", "g"} {
		if rest, found := strings.CutSuffix(digits, suffix); found {
			digits, shift = rest, 10*(i+1)
			break
		}
	}
	base := 10
	if rest, found := strings.CutPrefix(digits, "0x"); found {
		digits, base = rest, 16
	} else if strings.HasPrefix(digits, "0") {
		base = 8
	}
	n, err := strconv.ParseUint(digits, base, 64)
	if errors.Is(err, strconv.ErrSyntax) {
		return 0, errNotInteger
	}
	if err != nil || n > math.MaxUint64>>shift {
		return 0, errors.New("it does not fit in 64 bits; give a smaller number")
	}
	return n << shift, nil
}

// Integer is a type that an integer flag can fill.
type Integer interface {
	~int | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64
}

type intValue[T Integer] struct {
	p         *T
	low, high T
}

func (v intValue[T]) Type() string   { return "N" }
func (v intValue[T]) String() string { return strconv.FormatUint(uint64(*v.p), 10) }

func (v intValue[T]) Set(text string) error {
	n, err := ParseUint(text)
	if err != nil {
		return err
	}
	if n < uint64(v.low) || n > uint64(v.high) {
		return fmt.Errorf("give a number from %d to %d", v.low, v.high)
	}
	*v.p = T(n)
	return nil
}

// Int adds a flag that takes a number from low to high, neither negative, in
// the forms of [ParseUint]. What p holds is the default. The shorthand may be
// empty, here and below.
func Int[T Integer](c *Command, p *T, name, shorthand string, low, high T, usage string) {
	c.VarP(intValue[T]{p, low, high}, name, shorthand, usage)
}

type choiceValue[T ~string] struct {
	p       *T
	choices []T
}

func (v choiceValue[T]) String() string { return string(*v.p) }

func (v choiceValue[T]) Type() string {
	names := make([]string, len(v.choices))
	for i, choice := range v.choices {
		names[i] = string(choice)
	}
	return strings.Join(names, "|")
}

func (v choiceValue[T]) Set(text string) error {
	if !slices.Contains(v.choices, T(text)) {
		return fmt.Errorf("choose one of %s", strings.ReplaceAll(v.Type(), "|", ", "))
	}
	*v.p = T(text)
	return nil
}

// Choice adds a flag that takes one of the choices. What p holds is the default.
func Choice[T ~string](c *Command, p *T, name string, choices []T, usage string) {
	c.Var(choiceValue[T]{p, choices}, name, usage)
}

type switchValue struct{ p *bool }

func (v switchValue) Type() string { return "0|1" }

func (v switchValue) String() string {
	if *v.p {
		return "1"
	}
	return "0"
}

func (v switchValue) Set(text string) error {
	n, err := ParseUint(text)
	if err != nil {
		return errors.New("give 1 for on or 0 for off")
	}
	*v.p = n != 0
	return nil
}

// Switch adds a flag that takes 0 or 1. What p holds is the default.
func Switch(c *Command, p *bool, name, usage string) { c.Var(switchValue{p}, name, usage) }

type hostValue struct{ p *netip.Addr }

func (v hostValue) Type() string { return "ADDR" }

func (v hostValue) String() string {
	if !v.p.IsValid() {
		return ""
	}
	return v.p.String()
}

func (v hostValue) Set(text string) (err error) {
	*v.p, err = ResolveHost(text)
	return err
}

// Host adds a flag that takes an IP address or a host name.
func Host(c *Command, p *netip.Addr, name, shorthand, usage string) {
	c.VarP(hostValue{p}, name, shorthand, usage)
}

// ResolveHost parses an IP address or looks up a name, preferring IPv4.
func ResolveHost(host string) (netip.Addr, error) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip.Unmap(), nil
	}
	ips, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip", host)
	if err != nil {
		return netip.Addr{}, fmt.Errorf("%w; give an IP address or a known host name, without a port", err)
	}
	first4 := slices.IndexFunc(ips, func(ip netip.Addr) bool { return ip.Unmap().Is4() })
	return ips[max(first4, 0)].Unmap(), nil
}
