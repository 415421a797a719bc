//go:build linux && !gords_portable

package main

import (
	"bufio"
	"context"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/internal/version"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// asCommand makes the test binary act as rds-stress.
const asCommand = "GORDS_TEST_RDS_STRESS"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	os.Exit(m.Run())
}

// process is a running rds-stress, whose output and errors are read as one.
type process struct {
	*exec.Cmd
	lines  *bufio.Scanner
	output string
}

func start(t *testing.T, args string) *process {
	t.Helper()
	return startFor(t, 2*testnet.Patience, args)
}

func startFor(t *testing.T, limit time.Duration, args string) *process {
	t.Helper()
	return startUnder(t, limit, "", args)
}

// startUnder has another command, such as nsenter, run it.
func startUnder(t *testing.T, limit time.Duration, wrapper, args string) *process {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	words := slices.Concat(strings.Fields(wrapper), []string{self}, strings.Fields(args))
	p := &process{Cmd: exec.CommandContext(ctx, words[0], words[1:]...)}
	p.Env = append(os.Environ(), asCommand+"=1")
	pipe, err := p.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	p.Stderr, p.lines = p.Stdout, bufio.NewScanner(pipe)
	if err := p.Start(); err != nil {
		t.Fatal(err)
	}
	return p
}

// expect reads on to a line that matches, and returns its submatches.
func (p *process) expect(t *testing.T, pattern string) []string {
	t.Helper()
	re := regexp.MustCompile(pattern)
	for p.lines.Scan() {
		p.output += p.lines.Text() + "\n"
		if match := re.FindStringSubmatch(p.lines.Text()); match != nil {
			return match
		}
	}
	t.Fatalf("no line matches %q in its place:\n%s", pattern, p.output)
	return nil
}

func (p *process) expectExit(t *testing.T, status int) {
	t.Helper()
	for p.lines.Scan() {
		p.output += p.lines.Text() + "\n"
	}
	if err := p.Wait(); p.ProcessState.ExitCode() != status {
		t.Errorf("ended with %v, want status %d:\n%s", err, status, p.output)
	}
}

const (
	busyRow = `^ +\d+ +[1-9]\d* +[1-9]\d*( +\d+\.\d\d){5} -1\.00$`
	average = `^ +\d+ +[1-9]\d* +[1-9]\d*( +\d+\.\d\d){5} -1\.00  \(average\)$`
)

func TestLocalRunPrintsRowsAndLeavesNoRegion(t *testing.T) {
	t.Parallel()
	p := start(t, "--local -T 2 -v -D 64k --rdma-use-once 1 --show-params --rdma-key")
	for _, line := range []string{
		`^  RDMA opts  use_once use_fence$`,
		`^tsks   tx/s   rx/s  tx\+rx K/s    mbi K/s    mbo K/s tx us/c   rtt us cpu %$`,
		busyRow, `^-{45}$`, average,
		`^rtt us: p50 [1-9].*, p99 [1-9].*, p99\.9 [1-9]`,
		`^transport: tcp$`, `^memory regions alive: 0$`, `^R_Keys: [1-9]\d* issued`,
	} {
		p.expect(t, line)
	}
	p.expectExit(t, 0)
}

func TestInterruptPrintsTheSummary(t *testing.T) {
	t.Parallel()
	p := start(t, "--local -t2 -d2")
	p.expect(t, busyRow)
	if err := p.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	p.expect(t, average)
	p.expectExit(t, 0)
}

func TestDeathOfThePeerIsAFailure(t *testing.T) {
	t.Parallel()
	p := start(t, "--local")
	peer, _ := strconv.Atoi(p.expect(t, `\(pid ([1-9]\d*)\) is passive`)[1])
	p.expect(t, busyRow)
	if err := syscall.Kill(peer, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	p.expect(t, `^rds-stress: the peer at 127\.\S+ died`)
	p.expectExit(t, 1)
}

func startNodes(t *testing.T) (addrs []netip.Addr, nodes []*rds.Node) {
	t.Helper()
	addrs = testnet.Addrs(t, 2)
	for _, addr := range addrs {
		node, err := rds.NewNode(addr.String(), nil)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { node.Close() })
		nodes = append(nodes, node)
	}
	return addrs, nodes
}

func TestSidesAttachToTheNodesOfAnotherProgram(t *testing.T) {
	t.Parallel()
	addrs, nodes := startNodes(t)
	passive := start(t, "-r "+addrs[1].String())
	passive.expect(t, `^waiting for incoming connection on 127\.\S+:4000$`)
	active := start(t, "-T 2 -v -t 2 -d 3 -D 8k --rdma-use-once 1 -r "+addrs[0].String()+" -s "+addrs[1].String())
	passive.expect(t, `^accepted connection from 127\.\S+$`)
	for i, p := range []*process{active, passive} {
		p.expect(t, `^negotiated options, tasks will start in 2 seconds$`)
		p.expect(t, average)
		p.expect(t, `^memory regions alive: 0$`)
		p.expectExit(t, 0)
		if nodes[i].State(rds.StateQuery{}).Pools[0].Peak == 0 {
			t.Errorf("the node on %v held no region", addrs[i])
		}
	}
}

func TestResetBreaksTheLinkOfARunningNode(t *testing.T) {
	t.Parallel()
	addrs, nodes := startNodes(t)
	s, err := nodes[0].Listen(0)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := s.WriteTo(nil, rds.Addr{IP: addrs[1]}); err != nil {
		t.Fatal(err)
	}
	if _, err := s.Read(nil); err != nil {
		t.Fatal(err)
	}
	start(t, "--reset -r "+addrs[0].String()+" -s "+addrs[1].String()).expectExit(t, 0)
	testnet.WaitFor(t, "the link to drop", func() bool { return nodes[0].State(rds.StateQuery{}).Connections[0].DropReason != "" })
}

func TestBadArgumentsGetCauseAndRemedy(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	ends := "-r " + addrs[0].String() + " -s " + addrs[1].String()
	for _, c := range []struct {
		args   string
		status int
		text   string
	}{
		{"-h", 2, "rds-stress version " + version.Release},
		{"--bogus", 2, "rds-stress -h lists the flags"},
		{"--rdma-use 1", 2, "is ambiguous"},
		{"--local -q 1kk", 1, "at most one suffix"},
		{"--local -q 62", 1, "give -q from 63"},
		{"--local -a 60", 1, "give -a from 63"},
		{"--local -D 1m -I 2", 1, "keep -D times -I within 1m"},
		{"--local --rdma-cache-mrs 1", 1, "needs --rdma-use-get-mr 1"},
		{"--local --transport udp", 1, "choose one of auto, tcp, rdma, kernel"},
		{"--local --transport rdma", 1, "no RDMA device serves"},
		{"--local --always-bursty", 1, "needs the JSON exchange"},
		{"--local --peer-version new", 1, "such as 2.0.7"},
		{"-r 127.0.0.1@20001 -s 127.0.0.2", 1, "only the passive side"},
		{"--local --allow everyone", 1, "such as 10.0.0.0/8"},
		{"--local " + ends, 1, "leave out -r and -s"},
		{"--local peer", 1, "name the peer with -s"},
		{"-r ::1 -s " + addrs[1].String(), 1, "different families"},
		{ends, 1, "errno: 111 (Connection refused)\n"},
		{"--reset", 1, "give the local address with -r"},
		{"--reset " + ends, 1, "no gords node runs on that address"},
		{"--reset --transport kernel " + ends, 1, "only Oracle's kernels"},
	} {
		var stdout, stderr strings.Builder
		if status := run(t.Context(), strings.Fields(c.args), &stdout, &stderr); status != c.status || !strings.Contains(stderr.String(), c.text) {
			t.Errorf("%s: status %d and %q; want %d and %q", c.args, status, &stderr, c.status, c.text)
		}
	}
}

func TestPassiveSideOnALinkPortOfTheSameAddress(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t).String()
	passive := start(t, "-r "+ip+"@20001")
	passive.expect(t, "waiting")
	active := start(t, "-r "+ip+" -s "+ip+"@20001 -T 1 -v")
	for _, p := range []*process{active, passive} {
		p.expect(t, average)
		p.expectExit(t, 0)
	}
}
