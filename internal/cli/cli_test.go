package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
)

func TestIntegersTakeBasesAndSuffixes(t *testing.T) {
	for text, want := range map[string]uint64{
		"0": 0, "64": 64, "0x40": 64, "0X1f": 31, "0100": 64, "1k": 1 << 10, "2M": 2 << 20, "0x10g": 16 << 30, "0k": 0,
	} {
		if got, err := ParseUint(text); got != want || err != nil {
			t.Errorf("ParseUint(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "k", "0x", "1KB", "1.5M", "-1", "08", "1kk", "1mk", "1_0", "0b1", "17179869184g", "18446744073709551616"} {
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
	host        netip.Addr
	out, errs   strings.Builder
}

func newSample() *sample {
	s := &sample{depth: 1, fence: true, color: "red"}
	s.Command = New("tool", "[flags] DEST", &s.out, &s.errs)
	s.HelpStatus, s.UnknownFlagStatus = 3, 2
	Int(s.Command, &s.depth, "depth", "d", 1, 4096, "depth")
	Switch(s.Command, &s.fence, "depth-fence", "fence")
	Choice(s.Command, &s.color, "color", []string{"red", "blue"}, "color")
	Host(s.Command, &s.host, "host", "", "host")
	s.BoolVarP(&s.tidy, "tidy", "t", false, "tidy")
	return s
}

func TestFlagsParseAsGetoptDoes(t *testing.T) {
	for _, line := range []string{
		"-td1k --depth-fence 0 --color blue --host 127.0.0.9 dest",
		"dest --depth=1k --depth-f=0 --c blue --ti --ho ::ffff:127.0.0.9",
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
		{"-d 1KB", 1, "write a whole number"},
		{"--color green", 1, "choose one of red, blue"},
		{"--depth-fence yes", 1, "give 1 for on or 0 for off"},
		{"-h", 3, "tool version " + Version() + "\nusage: tool [flags] DEST\n"},
		{"--vers", 0, "tool version 0.1.0"},
	} {
		s := newSample()
		status, ok := s.Parse(strings.Fields(c.line))
		if text := s.out.String() + s.errs.String(); ok || status != c.status || !strings.Contains(text, c.text) {
			t.Errorf("%s: status %d, ok %v, text %q; want status %d and %q", c.line, status, ok, text, c.status, c.text)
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
