//go:build linux && !gords_portable

package compat

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

// side is one end of a run: its tools, and the rdsd that they attach to, if any.
type side struct{ tools, daemon build }

func (s side) String() string {
	if s.daemon == "" {
		return s.tools.String()
	}
	return fmt.Sprintf("%v-on-%v-rdsd", s.tools, s.daemon)
}

// load is what a run does.
type load struct {
	name, flags string
	tls         bool
	// resets is how often each end breaks the link. That may drop RDMA operations.
	resets int
}

var loads = []load{
	{name: "small", flags: "-t 2 -d 8 -q 200 --async", resets: 2},
	{name: "large-tls", flags: "-d 2 -q 600k -a 70k -Q 3", tls: true, resets: 1},
	{name: "rdma", flags: "-t 2 -d 2 -D 32k -I 2 --rdma-use-once 1"},
}

func TestReleaseAgainstCurrent(t *testing.T) {
	if !*enabled {
		t.Skip("it builds two versions of the commands; run go test ./test/compat -compat")
	}
	released, current := buildBoth(t)
	t.Run("names", func(t *testing.T) { checkNames(t, released, current) })
	t.Run("services", func(t *testing.T) { checkServices(t, released, current) })
	t.Run("old program", func(t *testing.T) { checkRefusal(t, side{released, current}, "upgrade the program") })
	t.Run("old rdsd", func(t *testing.T) {
		checkRefusal(t, side{current, released}, "must be built from one release of gords", "upgrade the older one")
	})
	t.Run("client", func(t *testing.T) { checkClientIsTold(t, released) })
	// Runs mostly wait, so more go at once than t.Parallel would allow.
	for _, l := range loads {
		var runs sync.WaitGroup
		for _, pair := range [][2]side{
			{{released, ""}, {current, ""}},
			{{released, released}, {current, current}},
		} {
			// The active side has the lower address, so each version dials once.
			for _, ends := range [][2]side{pair, {pair[1], pair[0]}} {
				runs.Go(func() {
					t.Run(fmt.Sprintf("%s/%v_to_%v", l.name, ends[0], ends[1]), func(t *testing.T) { l.run(t, ends) })
				})
			}
		}
		runs.Wait()
	}
}

// checkRefusal requires that a program does not attach to the rdsd of another version, and says why.
func checkRefusal(t *testing.T, s side, wanted ...string) {
	ip := testnet.Addr(t)
	s.daemon.startDaemon(t, ip, "")
	p := s.tools.start(t, fmt.Sprintf("rds-ping -c 1 -I %v %v", ip, ip))
	testnet.WaitFor(t, "rds-ping to end", p.ended)
	_, stderr := p.output()
	for _, text := range wanted {
		if p.ProcessState.Success() || !strings.Contains(stderr, text) {
			t.Errorf("rds-ping did not fail with %q", text)
		}
	}
}

// checkClientIsTold requires that a client of a node which takes none gets the remedy.
func checkClientIsTold(t *testing.T, released build) {
	ip := testnet.Addr(t)
	released.startDaemon(t, ip, "")
	s, err := rds.Listen(":0")
	check(t, err)
	defer s.Close()
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()
	check(t, s.SendMsg(ctx, &rds.Message{Addr: rds.Addr{IP: ip}}))
	if err := s.Flush(ctx); !errors.Is(err, syscall.EOPNOTSUPP) || !strings.Contains(err.Error(), "upgrade the peer") {
		t.Errorf("a ping ended with %v", err)
	}
}

// run puts a verified load between an active and a passive side.
func (l load) run(t *testing.T, ends [2]side) {
	ips := testnet.Addrs(t, 2)
	var security string
	if l.tls {
		certificate, key, authority := testcert.New(t).Files(ips...)
		security = fmt.Sprintf("--tls-cert %s --tls-key %s --tls-ca %s", certificate, key, authority)
	}
	var daemons []*process
	var flags [2]string
	for i, end := range ends {
		if flags[i] = security; end.daemon != "" {
			daemons, flags[i] = append(daemons, end.daemon.startDaemon(t, ips[i], security)), ""
		}
	}
	passive := ends[1].tools.start(t, fmt.Sprintf("rds-stress -r %v %s", ips[1], flags[1]))
	active := ends[0].tools.start(t, fmt.Sprintf("rds-stress -r %v -s %v --connect-retries 60 -v --json %s %s",
		ips[0], ips[1], l.flags, flags[0]))

	awaitTraffic(t, active)
	for i, end := range ends {
		other := ends[1-i].tools
		end.tools.start(t, fmt.Sprintf("rds-ping -c 1 -i 60 -I %v %v", ips[i], ips[1-i])).succeed(t)
		checkView(t, other, ips[i], ips[1-i])
		for range l.resets {
			l.reset(t, other, ips[i], ips[1-i])
		}
	}
	awaitTraffic(t, active)

	check(t, active.Process.Signal(os.Interrupt))
	active.succeed(t)
	passive.succeed(t)
	for _, daemon := range daemons {
		check(t, daemon.Process.Signal(syscall.SIGTERM))
		daemon.succeed(t)
	}
}

// awaitTraffic waits for a further second in which requests went both ways.
func awaitTraffic(t *testing.T, stress *process) {
	t.Helper()
	earlier, _ := stress.output()
	testnet.WaitFor(t, "requests in both directions", func() bool {
		stdout, _ := stress.output()
		for line := range strings.Lines(stdout[len(earlier):]) {
			var row struct {
				Sent     int `json:"requests_sent"`
				Received int `json:"requests_received"`
			}
			if json.Unmarshal([]byte(line), &row) == nil && row.Sent > 0 && row.Received > 0 {
				return true
			}
		}
		if stress.ended() {
			t.Fatal("the run ended early")
		}
		return false
	})
}

func (l load) reset(t *testing.T, tools build, local, peer netip.Addr) {
	t.Helper()
	testnet.WaitFor(t, "a link to reset", func() bool {
		p := tools.start(t, fmt.Sprintf("rds-stress --reset -r %v -s %v %s", local, peer, l.flags))
		<-p.exited
		return p.ProcessState.Success()
	})
}

// checkView requires that rds-info reads a node, and finds its peer to be gords.
func checkView(t *testing.T, tools build, local, peer netip.Addr) {
	t.Helper()
	var report struct {
		Connections []struct {
			Peer           netip.Addr
			Stack, Version string
		}
	}
	testnet.WaitFor(t, "rds-info to show a link of version 3.1 to a gords node", func() bool {
		check(t, json.Unmarshal([]byte(tools.start(t, "rds-info --json -P --only "+local.String()).succeed(t)), &report))
		for _, c := range report.Connections {
			if c.Peer == peer && c.Stack == "gords" && c.Version == "3.1" {
				return true
			}
		}
		return false
	})
}
