//go:build linux && !gords_portable

package stress

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var quickPace = pace{time.Millisecond, 10 * time.Millisecond, 10 * time.Millisecond, 40 * time.Millisecond, testnet.Patience}

// side is one side of a run in this process.
type side struct {
	Config
	stop context.CancelFunc
	wait func() error

	mu  sync.Mutex
	out strings.Builder
}

func (s *side) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.out.Write(p)
}

func (s *side) output() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.out.String()
}

func (s *side) start(t *testing.T) {
	var ctx context.Context
	ctx, s.stop = context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- Run(ctx, s.Config) }()
	s.wait = sync.OnceValue(func() error { return <-done })
	t.Cleanup(func() { _ = s.wait() })
}

func (s *side) waitForOutput(t *testing.T, pattern string) {
	t.Helper()
	re := regexp.MustCompile(pattern)
	testnet.WaitFor(t, "output that matches "+pattern, func() bool { return re.MatchString(s.output()) })
}

func newSides(t *testing.T) (active, passive *side) {
	addrs := testnet.Addrs(t, 2)
	active, passive = &side{}, &side{}
	for i, s := range []*side{active, passive} {
		s.Config = Config{Options: DefaultOptions(), Stdout: s, Stderr: os.Stderr, pace: quickPace}
		s.Active = addrs[i]
	}
	active.Passive, active.ConnectRetries, active.Verify = addrs[1], 1000, true
	return active, passive
}

func startSides(t *testing.T, active, passive *side) {
	passive.start(t)
	active.start(t)
}

func TestSidesAgreeOnEveryKindOfLoad(t *testing.T) {
	for name, change := range map[string]func(*Options){
		"many tasks":       func(o *Options) { o.Tasks, o.Depth = 5, 70 },
		"largest":          func(o *Options) { o.RequestSize, o.AckSize, o.Depth = 1<<20, 1<<20, 5 },
		"one way":          func(o *Options) { o.OneWay, o.TOS, o.RequestSize = true, 3, headerLen4 },
		"async":            func(o *Options) { o.Async, o.Depth, o.RDMASize = true, 4, 100 },
		"use once":         func(o *Options) { o.RDMASize, o.UseOnce, o.Tasks, o.Depth = 64<<10, true, 2, 3 },
		"reads":            func(o *Options) { o.RDMASize, o.Mode, o.Vector, o.Alignment = 1001, ModeRead, MaxVector, 13 },
		"one-way writes":   func(o *Options) { o.RDMASize, o.Mode, o.OneWay, o.GetMR = 1<<20, ModeWrite, true, true },
		"cached keys":      func(o *Options) { o.RDMASize, o.GetMR, o.CacheKeys, o.Depth = 8<<10, true, true, 5 },
		"software fence":   func(o *Options) { o.RDMASize, o.Fence, o.Depth = 8<<10, false, 4 },
		"fetch and add":    func(o *Options) { o.Mode, o.Tasks, o.Depth = ModeFetchAdd, 3, 2 },
		"compare and swap": func(o *Options) { o.Mode, o.Tasks, o.OneWay = ModeCompareSwap, 3, true },
		"ranges":           func(o *Options) { o.Mode, o.Tasks, o.RDMASize, o.Vector = ModeRanges, 2, 100, 700 },
		"beyond the pool":  func(o *Options) { o.RDMASize, o.Tasks, o.Depth = 8, 2, 600 },
	} {
		t.Run(name, func(t *testing.T) {
			active, passive := newSides(t)
			change(&active.Options)
			for _, s := range []*side{active, passive} {
				s.JSON, s.Stderr = true, io.Discard
			}
			startSides(t, active, passive)
			if active.RDMASize > 0 && active.Mode != ModeRead {
				active.waitForOutput(t, `"rdma_in_bytes_per_s":[1-9]`)
			}
			if active.RDMASize > 0 && active.Mode != ModeWrite {
				active.waitForOutput(t, `"rdma_out_bytes_per_s":[1-9]`)
			}
			active.waitForOutput(t, `"p50":[1-9]`)
			passive.waitForOutput(t, `"requests_received":[1-9]`)
			active.stop()

			for _, s := range []*side{active, passive} {
				if err := s.wait(); err != nil {
					t.Fatal(err)
				}
				lines := strings.Split(strings.TrimSpace(s.output()), "\n")
				var sum result
				if err := json.Unmarshal([]byte(lines[len(lines)-1]), &sum); err != nil {
					t.Fatal(err)
				}
				if sum.Type != "summary" || sum.Transport != "tcp" || (sum.RegionsAlive != nil) != (active.RDMASize > 0) ||
					(s == passive && active.atomics() && *sum.Additions == 0) || (s == passive && active.OneWay && sum.Sent > 0) {
					t.Errorf("the summary is %s", lines[len(lines)-1])
				}
			}
		})
	}
}

func TestPerfdataHasAValueForEachHeading(t *testing.T) {
	active, passive := newSides(t)
	active.ShowPerfdata = true
	startSides(t, active, passive)
	passive.waitForOutput(t, "\n::1,1024,63,0,[1-9].*\n")
	lines := regexp.MustCompile(`(?m)^::.*`).FindAllString(passive.output(), 2)
	if strings.Count(lines[0], ",") != strings.Count(lines[1], ",") || !strings.Contains(lines[0], ",send_queued:count,") {
		t.Errorf("heading and row differ:\n%s\n%s", lines[0], lines[1])
	}
}

func TestInterruptedPassiveSideEndsBothInOrder(t *testing.T) {
	active, passive := newSides(t)
	startSides(t, active, passive)
	passive.waitForOutput(t, `\n +1 +[1-9]`)
	passive.stop()
	for _, s := range []*side{active, passive} {
		if err := s.wait(); err != nil || !strings.Contains(s.output(), "(average)") {
			t.Errorf("ended with %v after:\n%s", err, s.output())
		}
	}
}

func TestEarlyEndWithoutGoodbyeIsADeath(t *testing.T) {
	active, passive := newSides(t)
	active.AbortAfter, active.Seconds = 1, 1000
	startSides(t, active, passive)
	if err := passive.wait(); err == nil || !strings.Contains(err.Error(), "died or failed") {
		t.Errorf("got %v", err)
	}
}

func TestRunWithoutTrafficFailsAndSaysWhy(t *testing.T) {
	active, passive := newSides(t)
	active.Node.Port, active.Seconds = 16400, 2
	active.pace.patience = 100 * time.Millisecond
	startSides(t, active, passive)
	if err := active.wait(); err == nil || !strings.Contains(err.Error(), "nothing came from") {
		t.Errorf("got %v", err)
	}
}

func TestLinkThatDiesForGoodFailsBothSides(t *testing.T) {
	if !testnet.Isolated(t, "nft") {
		return
	}
	for _, oneWay := range []bool{false, true} {
		testnet.Shell(t, "nft flush ruleset")
		active, passive := newSides(t)
		active.OneWay, active.pace.patience = oneWay, 200*time.Millisecond
		startSides(t, active, passive)
		active.waitForOutput(t, `\n +1 +[1-9]`)
		testnet.Shell(t, `nft add table inet cut; nft add chain inet cut in '{ type filter hook input priority 0; }'
			nft add rule inet cut in tcp dport 16385 drop; nft add rule inet cut in tcp sport 16385 drop`)
		active.stop()
		for _, s := range []*side{active, passive} {
			if err := s.wait(); !errors.Is(err, errUnanswered) {
				t.Errorf("with -o %v, a side ended with %v", oneWay, err)
			}
		}
	}
}

func TestPassiveSideOutlivesOtherCallersOnItsControlPort(t *testing.T) {
	active, passive := newSides(t)
	passive.Stderr = passive
	passive.start(t)
	passive.waitForOutput(t, "waiting for incoming connection on ")
	visit := func(text string) net.Conn {
		conn, err := net.Dial("tcp", netip.AddrPortFrom(passive.Active, passive.Port).String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		_, _ = io.WriteString(conn, text)
		return conn
	}
	visit("").Close()
	visit("hello\n").Close()
	visit("GET /healthz HTTP/1.1\r\n" + strings.Repeat("Accept: */*\r\n", 20))
	visit(string(make([]byte, 512)))
	for range maxCandidates + 1 {
		visit("")
	}
	active.start(t)
	active.waitForOutput(t, `(?m)^ +1 +[1-9]`)
	active.stop()
	if err := passive.wait(); err != nil || strings.Count(passive.output(), "ignoring") != 1 {
		t.Errorf("got %v after\n%s", err, passive.output())
	}
}

func TestLocalSideTakesHalfTheCPUsUnlessTold(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for setting, want := range map[string]int{"": 3, "6": 6} {
		t.Setenv("GOMAXPROCS", setting)
		runtime.GOMAXPROCS(6)
		restore := shareCPUs()
		if got := runtime.GOMAXPROCS(0); got != want {
			t.Errorf("with GOMAXPROCS=%q a side has %d, want %d", setting, got, want)
		}
		restore()
	}
}
