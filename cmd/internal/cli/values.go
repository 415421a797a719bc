package cli

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

var (
	errNotInteger = errors.New("write a whole number such as 64, 0x40 or 0100, with at most one suffix such as k, m, g or GiB")

	numberForm = regexp.MustCompile(`^(0x[0-9a-f]+|[0-9]+|[0-9]*\.[0-9]+) ?(?:b|([kmgt])(?:i?b|i)?)?$`)
)

// ParseUint reads a decimal, 0x hexadecimal or leading-0 octal number with an
// optional suffix k, m, g or t for 2^10 to 2^40, which may go on as in KB or KiB.
// Letter case does not matter, and a fraction such as 1.5g must come out whole.
func ParseUint(text string) (uint64, error) {
	parts := numberForm.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if parts == nil {
		return 0, errNotInteger
	}
	digits, unit := parts[1], parts[2]
	n := new(big.Rat)
	if whole, ok := new(big.Int).SetString(digits, 0); ok {
		n.SetInt(whole)
	} else if _, ok = n.SetString(digits); !ok || unit == "" || !strings.Contains(digits, ".") {
		return 0, errNotInteger // 08 is no octal number, and 1.000 may be a thousand
	}
	if unit != "" {
		n.Mul(n, big.NewRat(1<<(10*(1+strings.Index("kmgt", unit))), 1))
	}
	switch {
	case !n.IsInt():
		return 0, errNotInteger
	case !n.Num().IsUint64():
		return 0, errors.New("it does not fit in 64 bits; give a smaller number")
	}
	return n.Num().Uint64(), nil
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
		switch *p, err = ParseDuration(text); {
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
		if *p = strings.TrimSpace(text); *p == "" {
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
