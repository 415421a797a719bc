package cli

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
)

var (
	errNotInteger = errors.New("write a whole number such as 64, 0x40 or 0100, with at most one suffix such as k, m, g or GiB")
	errTooLarge   = errors.New("it does not fit in 64 bits; give a smaller number")
)

// ParseUint reads a decimal, 0x hexadecimal or leading-0 octal number with an
// optional suffix k, m, g or t for 2^10 to 2^40, which may go on as in KB or KiB.
// Letter case does not matter, and a fraction such as 1.5g must come out whole.
func ParseUint(text string) (uint64, error) {
	const decimal = "0123456789."
	text = strings.ToLower(strings.TrimSpace(text))
	unit := strings.TrimLeft(text, decimal)
	if digits, hex := strings.CutPrefix(text, "0x"); hex {
		unit = strings.TrimLeft(digits, "0123456789abcdef")
	}
	number := strings.TrimSuffix(text, unit)
	if strings.HasSuffix(unit, "i") {
		unit += "b"
	}
	// The library knows the units, but neither the bases nor numbers of 64 bits.
	scale, err := units.RAMInBytes("1" + unit)
	if err != nil || strings.ContainsAny(unit, decimal) {
		return 0, errNotInteger
	}
	if strings.Contains(number, ".") {
		fraction, err := strconv.ParseFloat(number, 64)
		n := fraction * float64(scale)
		if err != nil || scale == 1 || n != math.Trunc(n) || n > 1<<53 { // 1.000 may be a thousand
			return 0, errNotInteger
		}
		return uint64(n), nil
	}
	n, err := strconv.ParseUint(number, 0, 64)
	switch {
	case errors.Is(err, strconv.ErrSyntax):
		return 0, errNotInteger
	case err != nil || n > math.MaxUint64/uint64(scale):
		return 0, errTooLarge
	}
	return n * uint64(scale), nil
}

// spelledUnits shortens the units of time that [time.ParseDuration] lacks.
var spelledUnits = strings.NewReplacer("seconds", "s", "second", "s", "secs", "s", "sec", "s",
	"minutes", "m", "minute", "m", "mins", "m", "min", "m", "hours", "h", "hour", "h")

// ParseDuration reads a number of seconds, a time such as 500ms, 2 min or 1m30s,
// or a number of days such as 14d.
func ParseDuration(text string) (time.Duration, error) {
	text = spelledUnits.Replace(strings.ToLower(strings.TrimSpace(text)))
	if number, unit, spaced := strings.Cut(text, " "); spaced && strings.IndexAny(unit, "0123456789.") != 0 {
		text = number + unit
	}
	number, scale := text, time.Duration(1)
	if days, found := strings.CutSuffix(text, "d"); found {
		number, scale = days, 24*60*60
	}
	if value, err := strconv.ParseFloat(number, 64); err == nil {
		text = strconv.FormatFloat(value*float64(scale), 'f', -1, 64) + "s"
	}
	d, err := time.ParseDuration(text)
	if err != nil {
		return 0, errors.New("give seconds, such as 0.5, or a number with a unit, such as 100us, 500ms, 10s or 2m")
	}
	return d, nil
}

// Duration adds a flag that takes a time from low to high, in the forms of
// [ParseDuration]. The usage must tell the default.
func Duration(c *Command, p *time.Duration, name, shorthand string, low, high time.Duration, usage string) {
	c.VarP(funcValue{"TIME", func(text string) (err error) {
		*p, err = ParseDuration(text)
		switch {
		case err == nil && *p < low:
			return fmt.Errorf("that is %v; give a time of at least %v", *p, low)
		case err == nil && *p > high:
			return fmt.Errorf("that is %v; give a time of at most %v", *p, high)
		}
		return err
	}}, name, shorthand, usage)
}

// Text adds a flag for a name or a path. It refuses an empty one, which is what an
// unset variable leaves, and must not pass for a flag that was not given.
func Text(c *Command, p *string, name, usage string) {
	c.Func(name, usage, func(text string) error {
		*p = strings.TrimSpace(text)
		if *p == "" {
			return errors.New("it is empty, perhaps from a variable that is not set; give a value, or leave the flag out")
		}
		return nil
	})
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
	if text = strings.ToLower(strings.TrimSpace(text)); !slices.Contains(v.choices, T(text)) {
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
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "on", "yes", "true":
		text = "1"
	case "off", "no", "false":
		text = "0"
	}
	n, err := ParseUint(text)
	if err != nil {
		return errors.New("give 1 for on or 0 for off")
	}
	*v.p = n != 0
	return nil
}

// Switch adds a flag that takes 0 or 1. What p holds is the default.
func Switch(c *Command, p *bool, name, usage string) { c.Var(switchValue{p}, name, usage) }
