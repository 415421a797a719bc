//go:build linux && !gords_portable

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func TestBadFlagsSayWhatIsWrong(t *testing.T) {
	for args, want := range map[string]string{
		"-h":                     "^rds-info version .*\nusage: ",
		"-x":                     "-h lists the flags",
		"--key 9-3":              "a range goes upwards",
		"--key 1-0x100000000":    "keys end at 0xffffffff",
		"--key banana":           `bad value "banana" for --key`,
		"--watch --interval 0":   "at least 100ms",
		"--watch --interval NaN": "a number with a unit",
		"--interval 2":           "needs --watch",
		"--health -k":            "--sockets does not go with --health",
		"--metrics-detail 0":     "needs --metrics",
		"--check -k":             "--sockets does not go with --check",
		"--trace --watch":        "--watch does not go with --trace",
		"--node-port 7000":       "needs --check or --trace",
		"--metrics 9385":         "such as 127.0.0.1:9385",
		"--metrics=":             "such as 127.0.0.1:9385",
	} {
		expect(t, args, 1, want)
	}
}

func TestStressRunShowsItsNodesAndKeysAndThenNothing(t *testing.T) {
	if !isolated(t) {
		return
	}
	program := filepath.Join(t.TempDir(), "rds-stress")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-o", program, "../rds-stress").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	stress := exec.CommandContext(t.Context(), program, "--local", "-D", "64k")
	var out transcript
	stress.Stdout, stress.Stderr = &out, &out
	must(t, stress.Start())

	eventually(t, "", `(^127\S+:16385 +embedded +running +\d+ rds-stress .*\n){2}`, `(^ +127\S+ +127\S+ +0 +\d+ +\d+ .-C-\n){2}`)
	eventually(t, "-m", `^ *127\S+ 0x[0-9a-f]{8} +\d+ +[1-9]\d* +65536 +rw `)

	must(t, stress.Process.Signal(os.Interrupt))
	if err := stress.Wait(); err != nil {
		t.Logf("rds-stress: %v\n%s", err, &out)
	}
	eventually(t, "", `\Ards-info: no node runs in this network namespace.*\n\z`)
	expect(t, "-m", 1, `\Ards-info: no node runs`)
	expect(t, "--json", 1, `"nodes":\[\]`)
	expect(t, "--health", 2, `\Ards-info: no node runs`)
}

func TestReaderThatStoppedIsNamedFromBothEnds(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	reader := startIdle(t, addrs[0])
	_, s := listen(t, addrs[1], nil)
	testnet.WaitFor(t, "congestion", func() bool {
		m := rds.Message{Addr: rds.Addr{IP: addrs[0], Port: idlePort}, Data: make([]byte, 4096), Flags: rds.DontWait}
		return errors.Is(s.SendMsg(t.Context(), &m), syscall.ENOBUFS)
	})
	name := regexp.QuoteMeta(control.Printable(hostileName))
	eventually(t, fmt.Sprintf("--only %v -kr --why", addrs[0]),
		fmt.Sprintf(`^not-reading pid %d \(%s\) is not reading %v:4000`, reader.Pid, name, addrs[0]),
		fmt.Sprintf(` 1 +%d +%s$`, reader.Pid, name),
		fmt.Sprintf(`^ *%v +4000 +%v +%d +0 +\d+ +4096$`, addrs[0], addrs[1], s.Addr().Port))
	expect(t, fmt.Sprintf("--only %v -P --why", addrs[1]), 0,
		fmt.Sprintf(`^held-back +%v -> %v: the peer is not reading port 4000`, addrs[1], addrs[0]), ` up +tcp +gords .* 4000$`)
}

func TestPortThatRefusesIsNamedFromBothEnds(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	_, connected := listen(t, addrs[0], nil)
	must(t, connected.Connect(rds.Addr{IP: addrs[0], Port: 9}))
	_, s := listen(t, addrs[1], nil)
	refusing := []rds.Addr{{IP: addrs[0], Port: 4321}, connected.Addr()}
	testnet.Every(t, 10*time.Millisecond, func(round int) { _, _ = s.WriteTo(nil, refusing[round%2]) })
	for _, to := range refusing {
		eventually(t, fmt.Sprintf("--only %v --health", addrs[0]), fmt.Sprintf(`^no-socket +%v refused \d+ datagrams, the last from %v `, to, addrs[1]))
		eventually(t, fmt.Sprintf("--only %v --why", addrs[1]), fmt.Sprintf(`^no-socket +%v refused \d+ datagrams that %v sent`, to, addrs[1]))
	}
}

func TestSenderThatWaitsForADeadPeerIsAFinding(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	reader := startIdle(t, addrs[0])
	_, s := listen(t, addrs[1], nil)
	m := rds.Message{Addr: rds.Addr{IP: addrs[0], Port: idlePort}, Data: make([]byte, 4096), Flags: rds.DontWait}
	deliver(t, s, m.Addr) // a datagram that is cancelled at once brings no link up
	testnet.WaitFor(t, "congestion with nothing queued", func() bool {
		err := s.SendMsg(t.Context(), &m)
		must(t, s.CancelSentTo(m.Addr))
		return errors.Is(err, syscall.ENOBUFS)
	})
	must(t, reader.Kill())
	var sending sync.WaitGroup
	t.Cleanup(sending.Wait)
	m.Flags = 0
	sending.Go(func() { _ = s.SendMsg(t.Context(), &m) })
	eventually(t, fmt.Sprintf("--only %v --why", addrs[1]), `^down .* is down with 0 datagrams waiting and 1 sender blocked`)
}

func TestFrozenNodeIsShownWithItsPIDBesideTheOthers(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	frozen := startIdle(t, addrs[0])
	listen(t, addrs[1], nil)
	must(t, frozen.Signal(syscall.SIGSTOP))
	only := fmt.Sprintf("--only %v --only %v", addrs[0], addrs[1])
	eventually(t, only, fmt.Sprintf(`^%v:16385 +embedded +frozen +%d `, addrs[0], frozen.Pid),
		fmt.Sprintf(`^%v:16385 +embedded +running `, addrs[1]), fmt.Sprintf("kill -CONT %d", frozen.Pid))
	expect(t, only+" -k", 0, "^rds-info: node .* is frozen")

	must(t, frozen.Signal(syscall.SIGCONT))
	eventually(t, only+" --why", `( running .*\n.*){2}`, "^Findings:\nnone$")
}

func TestDroppedLinkKeepsItsReason(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	peer := startIdle(t, addrs[1])
	node, s := listen(t, addrs[0], nil)
	to := rds.Addr{IP: addrs[1], Port: idlePort}
	deliver(t, s, to)
	must(t, node.Reset(addrs[1], 0))
	deliver(t, s, to)
	reason := node.State(rds.StateQuery{}).Connections[0].DropReason
	if reason == "" {
		t.Fatal("the node gives no reason")
	}
	reason = regexp.QuoteMeta(reason)
	only := "--only " + addrs[0].String()
	expect(t, only, 0, "^dropped .* ago: "+reason+"; it is up again on tcp$", "last drop: .* ago: "+reason, "^0 .*C- .*"+reason)
	expect(t, only+" --health", 0, `\Ahealthy: 1 node, 1 socket, 1 connection\n\z`)

	must(t, peer.Kill())
	eventually(t, only+" -n", ` -.-.$`)
	must(t, s.SendMsg(t.Context(), &rds.Message{Addr: to}))
	eventually(t, only+" --why", `^down .* is down with 1 datagram waiting; it dropped .* ago: .+; after \d+ attempts?: .*refused`)
	expect(t, only+" --health", 1, `\Adown .*\n\z`)
	expect(t, only+" --why", 0, `^down `)
}

func TestExpiringCertificateIsAFinding(t *testing.T) {
	addr := testnet.Addr(t)
	listen(t, addr, &rds.Config{TLS: testcert.New(t).Config(addr)}) // it lasts for a day
	only := "--only " + addr.String()
	expect(t, only, 0, `\A\nAttention.*\ncertificate `, `^Findings:\ncertificate .* expires in 2[34]h.*Node.SetTLS`)
	expect(t, only+" --health --json --expiry-warning 8h", 0, `"tls_expires_at".*"findings":\[\]`)
}

func TestAdviceNamesTheFieldAndTheFlag(t *testing.T) {
	for _, shared := range []bool{true, false} {
		addrs := testnet.Addrs(t, 2)
		listen(t, addrs[1], &rds.Config{Shared: shared, Allow: []netip.Prefix{netip.PrefixFrom(addrs[1], 32)}})
		_, stranger := listen(t, addrs[0], nil)
		must(t, stranger.SendMsg(t.Context(), &rds.Message{Addr: rds.Addr{IP: addrs[1]}}))
		eventually(t, "--why --only "+addrs[1].String(), `^refused .* Config.Allow \(--allow\)`)
		expect(t, "--health --only "+addrs[1].String(), 0, "^healthy")
	}
}

func TestPeerThatStoppedInOrderIsAFindingOnlyOnceDatagramsWait(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	_, s := listen(t, addrs[0], nil)
	peer, to := listen(t, addrs[1], nil)
	deliver(t, s, to.Addr())
	must(t, peer.Close())
	only := "--only " + addrs[0].String()
	eventually(t, only+" -P", "last drop: .* ago: the peer stopped its node")
	expect(t, only+" --why", 0, `^Findings:\nnone$`)
	must(t, s.SendMsg(t.Context(), &rds.Message{Addr: to.Addr()}))
	expect(t, only+" --why", 0, "^down .* 1 datagram waiting; it dropped .* ago: the peer stopped its node")
}

func TestKeysAreLookedUp(t *testing.T) {
	addr := testnet.Addr(t)
	_, s := listen(t, addr, nil)
	var cookie rds.Cookie
	for range 5 {
		var err error
		cookie, err = s.Register(rds.Region{Data: make([]byte, 100), Access: rds.RemoteRead, UseOnce: true})
		must(t, err)
	}
	only := "--only=" + addr.String()
	all := readReport(t, only, "-m").Regions
	if len(all) != 5 || readReport(t, only).Regions != nil {
		t.Fatalf("-m lists %+v, and nothing else may", all)
	}
	if got := readReport(t, only, fmt.Sprintf("--key=%d-%#x", all[1].Key, all[3].Key)).Regions; len(got) != 3 || got[0].Key != all[1].Key {
		t.Errorf("a range of three gave %+v", got)
	}
	row := fmt.Sprintf(`Age\n *%v 0x%08x +%d +%d +100 +r- +yes +software +\S+\n\n`, addr, cookie.Key(), s.Addr().Port, os.Getpid())
	expect(t, fmt.Sprintf("%s --key %#x", only, uint64(cookie)), 0, row)
	must(t, s.Unregister(cookie))
	expect(t, fmt.Sprintf("%s --key %d", only, cookie.Key()), 1, fmt.Sprintf("no region has the key 0x%08x", cookie.Key()))
	expect(t, only+" --key 0", 1, "no region has the key 0x00000000")
}

func TestMetricsFollowTheNode(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	_, from := listen(t, addrs[0], nil)
	_, to := listen(t, addrs[1], nil)
	out := background(t, "--only", addrs[0].String(), "--metrics", netip.AddrPortFrom(addrs[0], 0).String())
	out.await(t, "serving http.*\n")
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	for sent := 1; sent <= 2; sent++ {
		deliver(t, from, to.Addr())
		response, err := client.Get(regexp.MustCompile(`http\S+`).FindString(out.String()))
		must(t, err)
		body, err := io.ReadAll(response.Body)
		must(t, errors.Join(err, response.Body.Close()))
		if want := fmt.Sprintf("rds_send_queued_total{node=\"%v:16385\"} %d\n", addrs[0], sent); !strings.Contains(string(body), want) {
			t.Fatalf("no %q in\n%s", want, body)
		}
	}
}

func TestWatchShowsRatesWithoutATerminal(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	_, from := listen(t, addrs[0], nil)
	_, to := listen(t, addrs[1], nil)
	screen := background(t, "--watch", "--interval=100ms", "--only", addrs[0].String())
	lines := background(t, "--watch", "--interval=0.1", "--json", "--only", addrs[0].String())
	screen.await(t, " running ")
	deliver(t, from, to.Addr())
	screen.await(t, `^send_queued +1 +[0-9.]+$`)
	lines.await(t, `(^\{"time":.*\}\n){2}`)
	if strings.Contains(screen.String(), "\x1b") {
		t.Errorf("escapes went to a pipe: %q", screen)
	}
}

// openTerminal returns both sides of a pseudo-terminal, and what is printed on it.
func openTerminal(t *testing.T) (master, terminal *os.File, screen *transcript) {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		testnet.Skip(t, "no pseudo-terminals: %v", err)
	}
	t.Cleanup(func() { master.Close() })
	must(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	must(t, err)
	terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	t.Cleanup(func() { terminal.Close() }) // which ends the copy
	screen = new(transcript)
	go func() { _, _ = io.Copy(screen, master) }()
	return master, terminal, screen
}

func TestErrorOnATerminalHasWholeWords(t *testing.T) {
	_, terminal, screen := openTerminal(t)
	must(t, unix.IoctlSetWinsize(int(terminal.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: 24, Col: 40}))
	run(t.Context(), []string{"--all-netns"}, terminal, terminal)
	screen.await(t, `rds-info: --all-netns needs --trace; for\r\n +the tables, use ip netns\r\n +exec or nsenter`)
}

func TestWatchGivesTheTerminalBack(t *testing.T) {
	master, terminal, screen := openTerminal(t)
	watch := role("rds-info", "--watch", "--only", testnet.Addr(t).String())
	watch.Env = append(watch.Env, "TERM=xterm")
	watch.Stdin, watch.Stdout = terminal, terminal
	watch.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	must(t, watch.Start())
	context.AfterFunc(t.Context(), func() { _ = watch.Process.Kill() })
	screen.await(t, `\x1b\[\?1049h.*q quits`)
	_, err := master.WriteString("q")
	must(t, err)
	screen.await(t, `\x1b\[\?1049l`)
	must(t, watch.Wait())
	if mode, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS); err != nil || mode.Lflag&unix.ECHO == 0 {
		t.Errorf("the terminal stays raw: %v", err)
	}
}

func TestCheckAgreesWithItsExitStatus(t *testing.T) {
	out, status := rdsInfo(t, "--check")
	if want := []string{"can do RDMA", "cannot do RDMA"}[status]; !strings.Contains(out, want) || !strings.Contains(out, "memlock") {
		t.Errorf("status %d:\n%s", status, out)
	}
	expect(t, "--check --json", status, fmt.Sprintf(`^\{"rdma":%v,"items":\[\{"level":`, status == 0))
}

func TestNodeOnAnotherPortIsFound(t *testing.T) {
	addr := testnet.Addr(t)
	listen(t, addr, &rds.Config{Port: 17000})
	r := readReport(t, "--only", addr.String(), "ignored-operand")
	if n := r.Nodes[0]; n.Name != addr.String()+":17000" || n.Status != report.Running || n.PID != os.Getpid() {
		t.Errorf("got %+v", r.Nodes)
	}
}

func TestEachPathIsShownAndTheConnectionOnce(t *testing.T) {
	addrs := testnet.Addrs(t, 2)
	peer := startIdle(t, addrs[1])
	node, _ := listen(t, addrs[0], &rds.Config{Transport: rds.TransportTCP, Paths: 3})
	only, to := "--only "+addrs[0].String(), rds.Addr{IP: addrs[1], Port: idlePort}
	for range 3 {
		s, err := node.Listen(0)
		must(t, err)
		must(t, s.SetPeerMonitor(true))
		deliver(t, s, to)
	}
	eventually(t, only+" -pP", `^0 .*C- .*\n1 .*C- .*\n2 .*C- `, `paths: +3 of 3 up`)
	expect(t, only+" --health", 0, `\Ahealthy: 1 node, 4 sockets, 1 connection\n\z`)
	must(t, peer.Kill())
	eventually(t, only+" -P --why", `peer: +down`, `Findings:\ndropped .*the peer is down.*\n\z`)
}
