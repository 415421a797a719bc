//go:build linux && !gords_portable

package limittest

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

const (
	// serverEnv makes the test binary a node on the address that it holds.
	serverEnv = "GORDS_TEST_SERVER"
	// cgroupEnv names a cgroup's folder, in which that process then runs.
	cgroupEnv = "GORDS_TEST_CGROUP"
	memoryCap = 512 << 20
)

// serve runs a node with default settings, which echoes on one port and never
// reads two others. It answers each line of its input with its counters.
func serve(address string) {
	n, err := rds.NewNode(address, nil)
	if err != nil {
		log.Fatal(err)
	}
	listen := func(port uint16) *rds.Socket {
		s, err := n.Listen(port)
		if err != nil {
			log.Fatal(err)
		}
		return s
	}
	echo, _, _ := listen(echoPort), listen(unreadPort), listen(unreadPort+1)
	go func() {
		for buf := make([]byte, rds.MaxDatagram); ; {
			m := rds.Message{Data: buf}
			if err := echo.RecvMsg(context.Background(), &m); err != nil {
				log.Fatal(err)
			}
			if err := echo.SendMsg(context.Background(), &rds.Message{Addr: m.Addr, Data: buf[:m.N]}); err != nil {
				log.Fatal(err)
			}
		}
	}()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		_ = json.NewEncoder(os.Stdout).Encode(n.State(rds.StateQuery{}).Counters) // the test notices
	}
}

type server struct {
	t       *testing.T
	pid     int
	ask     io.Writer
	answers *json.Decoder
}

func startServer(t *testing.T, address string) *server {
	program, err := os.Executable()
	must(t, err)
	cmd := exec.Command(program)
	cmd.Env, cmd.Stderr = append(os.Environ(), serverEnv+"="+address), os.Stderr
	if path := os.Getenv(cgroupEnv); path != "" {
		group, err := os.Open(path)
		must(t, err)
		defer group.Close()
		cmd.SysProcAttr = &unix.SysProcAttr{UseCgroupFD: true, CgroupFD: int(group.Fd())}
	}
	ask, err := cmd.StdinPipe()
	must(t, err)
	answers, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	s := &server{t, cmd.Process.Pid, ask, json.NewDecoder(answers)}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(s.counters())
		}
		_ = ask.Close()
		if err := cmd.Wait(); err != nil {
			t.Errorf("the node failed: %v", err)
		}
	})
	s.counters() // it answers once it listens
	return s
}

func (s *server) counters() map[string]uint64 {
	s.t.Helper()
	fmt.Fprintln(s.ask)
	var counters map[string]uint64
	must(s.t, s.answers.Decode(&counters))
	return counters
}

func (s *server) sum(names string) (total uint64) {
	counters := s.counters()
	for name := range strings.FieldsSeq(names) {
		total += counters[name]
	}
	return total
}

func (s *server) peakMemory() (bytes int) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.pid))
	must(s.t, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(peak, &bytes)
	must(s.t, err)
	return bytes << 10
}

func raceDetectorIsOn() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// The abuses add up: what each has made the node keep is still there for the next.
func TestNodeServesAGoodPeerInBoundedMemoryUnderSiege(t *testing.T) {
	const silent, stalled = 5000, 600
	var files unix.Rlimit
	if must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &files)); files.Cur < 2*silent {
		testnet.Skip(t, "needs %d descriptors and may have %d; raise ulimit -Hn", 2*silent, files.Cur)
	}
	ips := testnet.Addrs(t, stalled+7)
	bad, stallers, target := ips[:5], ips[5:5+stalled], ips[stalled+6]
	s := startServer(t, target.String())
	good := startNode(t, ips[stalled+5], nil)
	client, data := good.socket(0), make([]byte, rds.MaxDatagram)

	for _, abuse := range []struct {
		name, counters string
		least          uint64
		start          func() *rawPeer // returns the flood to end, if it is one
	}{
		{"a flood to a port that nobody reads", "recv_deferred", 30, func() *rawPeer {
			return gordsPeer(t, bad[0], target, 0).flood(rds.MaxDatagram, unreadPort)
		}},
		{"the same from a kernel", "recv_link_paused", 1, func() *rawPeer { return kernelPeer(t, bad[1], target).flood(1000, unreadPort) }},
		{"empty datagrams", "recv_deferred", 20_000, func() *rawPeer { return gordsPeer(t, bad[2], target, 0).flood(0, unreadPort+1) }},
		{"pings", "send_drop_pong", 20_000, func() *rawPeer { return gordsPeer(t, bad[3], target, 0).flood(0, wire.PingPort) }},
		{"silent connections", "conn_drop_handshake_limit conn_drop_stranger", silent - 1024, func() *rawPeer {
			for range silent {
				connect(t, bad[4], target)
			}
			return nil
		}},
		{"datagrams that never end", "conn_drop_slow_frame conn_timed_out", stalled - reservations, func() *rawPeer {
			almost := frame(wire.Header{Seq: 1, Len: rds.MaxDatagram, SrcPort: 9, DstPort: echoPort})[:rds.MaxDatagram]
			for _, ip := range stallers {
				peer := gordsPeer(t, ip, target, 0)
				go func() { _, _ = peer.Write(almost) }() // until the link is closed
			}
			return nil
		}},
	} {
		flood := abuse.start()
		ctx, slowest := patient(t), time.Duration(0)
		for served := 0; served <= 20 || s.sum(abuse.counters) < abuse.least; served++ {
			size, start := 1<<served, time.Now()
			if served > 20 {
				size = 1 // leaves the CPU to the abuse
			}
			must(t, client.SendMsg(ctx, &rds.Message{Addr: rds.Addr{IP: target, Port: echoPort}, Data: data[:size]}))
			var m rds.Message
			if must(t, client.RecvMsg(ctx, &m)); m.Size != size {
				t.Fatalf("%s: %d bytes came back for %d", abuse.name, m.Size, size)
			}
			slowest = max(slowest, time.Since(start))
		}
		if flood != nil {
			_ = flood.Close()
		}
		t.Logf("%s: peak memory %d MiB, slowest echo %v", abuse.name, s.peakMemory()>>20, slowest)
	}

	limit := memoryCap
	if raceDetectorIsOn() {
		limit *= 3 // it keeps two bytes of its own for each one
	}
	if peak := s.peakMemory(); peak > limit {
		t.Errorf("the node took %d MiB, over the cap of %d", peak>>20, limit>>20)
	}
	if resets := good.state().Counters["conn_reset"]; resets > 0 {
		t.Errorf("the good peer's link was reset %d times: %+v", resets, good.state().Connections)
	}
}
