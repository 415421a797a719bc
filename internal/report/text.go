package report

import (
	"cmp"
	"fmt"
	"strings"
	"time"
)

// Count returns a number with its noun, such as "2 peers".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// Duration keeps two or three digits, in ASCII.
func Duration(d time.Duration) string {
	switch d = max(d, 0); {
	case d < time.Millisecond:
		return fmt.Sprint(d.Microseconds(), "us")
	case d < 10*time.Millisecond:
		return d.Round(100 * time.Microsecond).String()
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	case d < 10*time.Second:
		return d.Round(100 * time.Millisecond).String()
	default:
		return d.Round(time.Second).String()
	}
}

// PortList names the first few ports, and counts the rest.
func PortList(ports []uint16) string {
	const most = 4
	var list []string
	for _, port := range ports[:min(len(ports), most)] {
		list = append(list, fmt.Sprint(port))
	}
	if len(ports) > most {
		list = append(list, fmt.Sprint("+", len(ports)-most))
	}
	return cmp.Or(strings.Join(list, ","), "-")
}
