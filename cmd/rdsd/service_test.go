//go:build linux && !gords_portable

package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

// logPipe is a daemon's standard error.
type logPipe struct {
	r, w  *os.File
	lines *bufio.Scanner
}

func startLoggingDaemon(t *testing.T, args ...string) (*process, *logPipe) {
	r, w, err := os.Pipe()
	check(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	p := spawnWith(t, "rdsd", func(cmd *exec.Cmd) { cmd.Stderr = w }, args...)
	log := &logPipe{r, w, bufio.NewScanner(r)}
	log.await(t, `serving`, "version")
	return p, log
}

// await returns the next line that has all the words.
func (l *logPipe) await(t *testing.T, words ...string) string {
	t.Helper()
	deadline, _ := patient(t).Deadline()
	check(t, l.r.SetReadDeadline(deadline))
next:
	for l.lines.Scan() {
		t.Log(l.lines.Text())
		for _, word := range words {
			if !strings.Contains(l.lines.Text(), word) {
				continue next
			}
		}
		return l.lines.Text()
	}
	t.Fatalf("no line with %q: %v", words, l.lines.Err())
	return ""
}

func ping(t *testing.T, from *rds.Socket, to netip.Addr) {
	t.Helper()
	check(t, from.SendMsg(patient(t), &rds.Message{Addr: rds.Addr{IP: to}}))
	check(t, from.RecvMsg(patient(t), &rds.Message{}))
}

func TestBrokenLogStopsNothing(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(*testing.T, *logPipe){
		"closed": func(_ *testing.T, l *logPipe) { l.r.Close() },
		"full": func(t *testing.T, l *logPipe) {
			// A description of our own leaves that of rdsd blocking.
			fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", l.w.Fd()), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
			check(t, err)
			for err == nil {
				_, err = unix.Write(fd, make([]byte, 64))
			}
			check(t, unix.Close(fd))
		},
	} {
		t.Run(name, func(t *testing.T) {
			ips := testnet.Addrs(t, 4)
			daemon, log := startLoggingDaemon(t, "--log-level", "debug", ips[0].String())
			harm(t, log)
			daemon.signal(t, syscall.SIGHUP)
			for _, ip := range ips[1:] {
				ping(t, listen(t, ip, 0), ips[0])
			}
			client := spawn(t, "exchange", nil, netip.AddrPortFrom(ips[0], 4000).String())
			awaitState(t, ips[0], "the client", func(state rds.NodeState) bool { return len(state.Regions) == 1 })
			client.kill()
			awaitState(t, ips[0], "its port to be free, and lost lines to be counted", func(state rds.NodeState) bool {
				return len(state.Sockets) == 0 && (name == "full" || state.Counters["log_dropped"] > 0)
			})
			daemon.signal(t, syscall.SIGTERM)
			_, err := daemon.wait()
			check(t, err)
		})
	}
}

func TestEveryLineHasTheChosenFormat(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t).String()
	for want, args := range map[string][]string{
		"--max-peers":    {"--max-peers", "many", "--log-format", "json", ip},
		"unknown flag":   {"--no-such-flag", "--log-format=JSON", ip},
		"--group":        {"--group", "", "--log-format", "json", ip},
		"--peer-timeout": {"--log-format", "json", "--peer-timeout", "10ns", ip},
		"wildcard":       {"--log-format", "json", ip + ",0.0.0.0"},
	} {
		output, err := spawn(t, "rdsd", nil, args...).wait()
		if err == nil || !strings.Contains(output, want) {
			t.Errorf("%q: %v, and wrote %q; want %q", args, err, output, want)
		}
		for line := range strings.Lines(output) {
			if !json.Valid([]byte(line)) {
				t.Errorf("%q wrote %q", args, line)
			}
		}
	}

	daemon, log := startLoggingDaemon(t, "--log-format", "json", ip)
	check(t, os.WriteFile(fmt.Sprintf("/proc/%d/fd/2", daemon.Process.Pid), []byte("libibverbs: Warning\n"), 0))
	if line := log.await(t, "libibverbs"); !json.Valid([]byte(line)) {
		t.Errorf("a library's line became %q", line)
	}
}

func TestOrdinarySignalsLoseNothing(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	daemon, log := startLoggingDaemon(t, ips[0].String())
	peer := startDaemon(t, ips[1])
	sender, receiver := listen(t, ips[0], 0), listen(t, ips[1], 0)
	check(t, sender.SetLinger(testnet.Patience))
	peer.freeze(t)
	check(t, sender.SendMsg(patient(t), &rds.Message{Addr: receiver.Addr()}))
	for _, s := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGPIPE, syscall.SIGALRM, syscall.SIGWINCH, syscall.SIGHUP} {
		daemon.signal(t, s)
	}
	log.await(t, "nothing to reload")
	daemon.signal(t, syscall.SIGQUIT)
	log.await(t, "draining")
	daemon.signal(t, syscall.SIGHUP)
	log.await(t, "nothing to reload")
	peer.signal(t, syscall.SIGCONT)
	check(t, receiver.RecvMsg(patient(t), &rds.Message{}))
	_, err := daemon.wait()
	check(t, err)
}

func TestHangupReloadsAllTLSFilesOrNone(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 4)
	served, old, renewed := ips[1:3], testcert.New(t), testcert.New(t)
	certificate, key, authority := old.Files(served...)
	daemon, log := startLoggingDaemon(t, "--tls-cert", certificate, "--tls-key", key, "--tls-ca", authority, served[0].String(), served[1].String())
	replace := func(newCertificate, newKey, newAuthority string) {
		for from, to := range map[string]string{newCertificate: certificate, newKey: key, newAuthority: authority} {
			check(t, os.Rename(from, to))
		}
	}
	expectTrustIn := func(ca *testcert.Authority) {
		for _, ip := range []netip.Addr{ips[0], ips[3]} { // one dials, and one is dialled
			s, err := (&rds.Config{TLS: ca.Config(ip)}).Listen(netip.AddrPortFrom(ip, 0).String())
			check(t, err)
			for _, to := range served {
				ping(t, s, to)
			}
			check(t, s.Close())
		}
	}

	replace(renewed.Files(served[0]))
	daemon.signal(t, syscall.SIGHUP)
	log.await(t, "stay in use", "does not name "+served[1].String())
	check(t, os.Truncate(key, 40))
	daemon.signal(t, syscall.SIGHUP)
	log.await(t, "stay in use", "--tls-key")
	reload := func() (string, error) { return spawn(t, "rdsd", nil, "--reload", served[1].String()).wait() }
	if output, err := reload(); err == nil || !strings.Contains(output, "--tls-key") {
		t.Errorf("--reload of a broken key: %v, and wrote %q", err, output)
	}
	expectTrustIn(old)
	replace(renewed.Files(served...))
	daemon.signal(t, syscall.SIGHUP)
	log.await(t, "reloaded")
	expectTrustIn(renewed)

	replace(old.Files(served...))
	_, err := reload()
	check(t, err)
	expectTrustIn(old)
}

func TestMetricsAreServedInSums(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	startLoggingDaemon(t, "--metrics", ip.String()+":9385", ip.String())
	listen(t, ip, 0)
	listen(t, ip, 0)
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get(fmt.Sprintf("http://%v:9385/metrics", ip))
	check(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check(t, err)
	if text := string(body); !strings.Contains(text, fmt.Sprintf("rds_node_sockets{node=\"%v:16385\"} 2\n", ip)) || strings.Contains(text, "pid=") {
		t.Errorf("got\n%s", text)
	}
}

func TestDaemonOutOfDescriptorsSaysSoAndRecovers(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	daemon, _ := startLoggingDaemon(t, "--transport", "tcp", ip.String())
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", daemon.Process.Pid))
	check(t, err)
	limit := uint64(len(open) + 8)
	check(t, unix.Prlimit(daemon.Process.Pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: limit}, nil))
	var sockets []*rds.Socket
	var refusal error
	for refusal == nil {
		var s *rds.Socket
		if s, refusal = rds.Listen(netip.AddrPortFrom(ip, 0).String()); refusal == nil {
			sockets = append(sockets, s)
		}
	}
	wantError(t, refusal, syscall.EMFILE, "ulimit -n")
	for _, s := range sockets {
		check(t, s.Close())
	}
	testnet.WaitFor(t, "the refusal to show", func() bool {
		state, _ := control.State[rds.NodeState](t.Context(), control.Node{Addr: netip.AddrPortFrom(ip, rds.DefaultPort), Daemon: true}, rds.StateQuery{})
		return state.Counters["control_no_descriptors"] > 0
	})
}
