package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/version"
	"github.com/gords/gords/rds"
)

func TestIntegersTakeBasesAndSuffixes(t *testing.T) {
	for text, want := range map[string]uint64{
		"0": 0, "64": 64, "0x40": 64, "0X1f": 31, "0100": 64, "1k": 1 << 10, "2M": 2 << 20, "0x10g": 16 << 30, "0k": 0,
		"1KB": 1 << 10, "2GiB": 2 << 30, "512 MiB\r": 512 << 20, "4Gi": 4 << 30, "1.5M": 3 << 19, "1t": 1 << 40, "64B": 64, "0x1b": 27,
	} {
		if got, err := ParseUint(text); got != want || err != nil {
			t.Errorf("ParseUint(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "k", "0x", "1iB", "1.3k", "1.000", "1,5g", "1e3", "-1", "08", "1kk", "1mk", "1_0", "0b1", "17179869184g", "18446744073709551616"} {
		if got, err := ParseUint(text); err == nil {
			t.Errorf("ParseUint(%q) = %d; want an error", text, got)
		}
	}
}

type sample struct {
	*Command
	depth       int
	fence, tidy bool
	color       string
	host        address.Node
	out, errs   strings.Builder
}

func newSample() *sample {
	s := &sample{depth: 1, fence: true, color: "red"}
	s.Command = New("tool", "[flags] DEST", &s.out, &s.errs)
	s.HelpStatus, s.UnknownFlagStatus = 3, 2
	Int(s.Command, &s.depth, "depth", "d", 1, 4096, "depth")
	Switch(s.Command, &s.fence, "depth-fence", "fence")
	Choice(s.Command, &s.color, "color", []string{"red", "blue"}, "color")
	Node(s.Command, &s.host, "host", "", "host")
	s.BoolVarP(&s.tidy, "tidy", "t", false, "tidy")
	return s
}

func TestFlagsParseAsGetoptDoes(t *testing.T) {
	for _, line := range []string{
		"-td1k --depth-fence 0 --color blue --host 127.0.0.9 dest",
		"dest --depth=1k --depth-f=Off --c BLUE --ti --ho ::ffff:127.0.0.9",
	} {
		s := newSample()
		if _, ok := s.Parse(strings.Fields(line)); !ok {
			t.Fatalf("%s: %s", line, &s.errs)
		}
		got := fmt.Sprintln(s.depth, s.fence, s.tidy, s.color, s.host, s.Args())
		if want := "1024 false true blue 127.0.0.9 [dest]\n"; got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}

func TestParseExplainsWhyItStops(t *testing.T) {
	for _, c := range []struct {
		line   string
		status int
		text   string
	}{
		{"--dep 4", 2, "--dep is ambiguous: it could be --depth or --depth-fence"},
		{"--nothing", 2, "unknown flag: --nothing; tool -h lists the flags"},
		{"-x", 2, "tool -h lists the flags"},
		{"-d", 2, "needs an argument"},
		{"-d 0", 1, `bad value "0" for -d (--depth): give a number from 1 to 4096`},
		{"-d 1kk", 1, "write a whole number"},
		{"--color green", 1, "choose one of red, blue"},
		{"--depth-fence maybe", 1, "give 1 for on or 0 for off"},
		{"-h", 3, "tool version " + Version() + "\nusage: tool [flags] DEST\n"},
		{"--vers", 0, "tool version " + version.Release},
	} {
		s := newSample()
		status, ok := s.Parse(strings.Fields(c.line))
		if text := s.out.String() + s.errs.String(); ok || status != c.status || !strings.Contains(text, c.text) {
			t.Errorf("%s: status %d, ok %v, text %q; want status %d and %q", c.line, status, ok, text, c.status, c.text)
		}
	}
}

func TestLongHelpGoesToStandardOutputAndFitsATerminal(t *testing.T) {
	s := newSample()
	NodeFlags(s.Command, new(rds.Config), "kernel")
	if status, ok := s.Parse([]string{"--help"}); ok || status != 0 || s.errs.Len() > 0 || !strings.Contains(s.out.String(), "--tls-cert") {
		t.Errorf("status %d, ok %v, output %q, errors %q", status, ok, &s.out, &s.errs)
	}
	for line := range strings.SplitSeq(s.out.String(), "\n") {
		if len(line) > ScreenWidth {
			t.Errorf("%q is too long", line)
		}
	}
}

func TestErrorsEndInTheirErrno(t *testing.T) {
	for want, err := range map[string]error{
		"plain": errors.New("plain"),
		"connect, errno: 111 (Connection refused)": os.NewSyscallError("connect", syscall.ECONNREFUSED),
	} {
		if got := Describe(err); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestTimesAreSecondsOrHaveAUnit(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "4": 4 * time.Second, ".25": 250 * time.Millisecond, "1.5ms": 1500 * time.Microsecond, "1e-3": time.Millisecond,
		"2msec": 2 * time.Millisecond, "3us": 3 * time.Microsecond, "4usec": 4 * time.Microsecond, "-1": -time.Second,
		"1S": time.Second, " 2 min\r": 2 * time.Minute, "1m30s": 90 * time.Second, "10 seconds": 10 * time.Second, "14d": 336 * time.Hour,
	} {
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Errorf("ParseDuration(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "ms", "d", "1x", "1,5", "1 5", "NaN", "Inf", "1e30"} {
		if got, err := ParseDuration(text); err == nil {
			t.Errorf("ParseDuration(%q) = %v; want an error", text, got)
		}
	}
}

func TestNetworksAreReadAsTypedOrRefused(t *testing.T) {
	const refused = "[]"
	for list, want := range map[string]string{
		"10.0.0.0/8, 192.0.2.7\r":          "[10.0.0.0/8 192.0.2.7/32]",
		"10.1.2.3/8 [FD00::1]":             "[10.0.0.0/8 fd00::1/128]",
		"::ffff:10.0.0.0/104,fe80::%lo/64": "[10.0.0.0/8 fe80::/64]",
		"":                                 refused, " ": refused, "10.0.0.1,": refused, "10.0.0.1,,10.0.0.2": refused,
		"10.0.0.0/": refused, "10.0.0.0/33": refused, "::ffff:10.0.0.0/8": refused, "10.0.0.0 /8": refused,
	} {
		s, config := newSample(), rds.Config{}
		NodeFlags(s.Command, &config)
		if _, ok := s.Parse([]string{"--allow", list}); ok != (want != refused) || ok && fmt.Sprint(config.Allow) != want {
			t.Errorf("%q gave %v and %q, want %s", list, config.Allow, &s.errs, want)
		}
	}
}

func TestEndsAgreeOnAFamilyInEitherOrder(t *testing.T) {
	v4, v6 := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")
	both := []netip.Addr{v6, v4}
	for _, c := range []struct {
		first, second []netip.Addr
		want          netip.Addr
	}{{both, both, v4}, {both, both[:1], v6}, {both[:1], both, v6}, {both[1:], both, v4}} {
		var first, second netip.Addr
		s := newSample()
		s.setEnd(&first, c.first)
		if s.setEnd(&second, c.second); first != c.want || second != c.want {
			t.Errorf("%v and %v gave %v and %v", c.first, c.second, first, second)
		}
	}
}

func TestMessagesNameTheCommandsAsTheyWereRun(t *testing.T) {
	defer func(name string) { os.Args[0] = name }(os.Args[0])
	const text = "pid 7 (rds-stress) is stopped; see rds-info -P, or gords-ping -c 1"
	for program, want := range map[string]string{
		"/usr/bin/rds-ping":   "rds-ping: " + text + "\n",
		"/usr/bin/gords-ping": "gords-ping: pid 7 (rds-stress) is stopped; see gords-info -P, or gords-ping -c 1\n",
	} {
		os.Args[0] = program
		var out strings.Builder
		New("rds-ping", "DEST", &out, &out).Fail(errors.New(text))
		if out.String() != want {
			t.Errorf("got %q, want %q", &out, want)
		}
	}
}
