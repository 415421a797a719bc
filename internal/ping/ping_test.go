package ping

import (
	"net/netip"
	"strings"
	"testing"
	"time"
)

func TestIntervalsAreSecondsOrHaveAUnit(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "4": 4 * time.Second, ".25": 250 * time.Millisecond, "1.5ms": 1500 * time.Microsecond,
		"2msec": 2 * time.Millisecond, "3us": 3 * time.Microsecond, "4usec": 4 * time.Microsecond,
	} {
		if got, err := ParseInterval(text); got != want || err != nil {
			t.Errorf("ParseInterval(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "ms", "1s", "1m", "-1", "NaN", "Inf", "1e30"} {
		if got, err := ParseInterval(text); err == nil {
			t.Errorf("ParseInterval(%q) = %v; want an error", text, got)
		}
	}
}

func TestRepeatedAndForeignRepliesAreMarked(t *testing.T) {
	var out strings.Builder
	c := Config{Destination: netip.MustParseAddr("192.0.2.1"), Stdout: &out}
	p := &prober{number: 7, sentAt: time.Now(), waiting: true}
	at := p.sentAt.Add(42 * time.Microsecond)
	first, second := c.print(reply{p, c.Destination, at, nil}), c.print(reply{p, c.Destination.Next(), at, nil})
	if want := "   7: 42 usec\n   7: 42 usec (192.0.2.2) DUP!\n"; out.String() != want || !first || second {
		t.Errorf("printed %q, want %q; counted %v and %v", &out, want, first, second)
	}
}
