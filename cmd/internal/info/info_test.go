//go:build linux && !gords_portable

package info

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"go.uber.org/goleak"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/internal/exporter"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	noon        = time.Date(2026, 3, 4, 12, 0, 0, 0, time.Local)
	local, peer = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
)

const sampleNode, samplePID = "192.0.2.1:16385", 77

// sampleState has a row for each section, and nothing wrong.
func sampleState() *rds.NodeState {
	return &rds.NodeState{
		Counters: map[string]uint64{"send_queued": 1000, "conn_reset": 0},
		Sockets:  []rds.SocketState{{Port: 4000, PID: samplePID, ReadBuffer: 2000, WriteBuffer: 3000}},
		Connections: []rds.ConnectionState{
			{
				Peer: peer, State: "up", Transport: "tcp", TransportReason: "no device", Stack: "gords", Version: "1.0",
				Features: []string{"acks", "heartbeats"}, NextSend: 11, NextRecv: 22, Sending: true, RoundTrip: 42 * time.Microsecond,
				Link: rds.LinkState{LocalPort: 40000, RemotePort: 16385, HeaderRemain: 48, Written: 500, Unconfirmed: 100},
			},
			{Peer: peer.Next(), TOS: 4, State: "up", Transport: "rdma", Link: rds.LinkState{
				LocalGID: local, RemoteGID: peer.Next(), LocalQP: 17, RemoteQP: 18, SendSlots: 64, RecvSlots: 32, SendSGEs: 1,
			}},
		},
		Pools: []mr.Pool{{Class: "8K", Limit: 2048, InUse: 1, Peak: 3, Bytes: 4096, Flushes: 5, Exhausted: 6}},
		Regions: []mr.Region{
			{Key: 0xabc, Port: 4000, Size: 4096, Access: mr.RemoteWrite, UseOnce: true, State: "software", Age: 1500 * time.Millisecond},
		},
		Refusals:  []rds.Refusal{{Peer: peer, Reason: "not allowed", Count: 2, RefusedAt: noon.Add(-time.Hour)}},
		Datagrams: []rds.DatagramState{{Queue: sendQueue, Port: 4000, Remote: netip.AddrPortFrom(peer, 9), Seq: 10, Size: 64}},
	}
}

func reportOf(state *rds.NodeState, p report.Process) *report.Report {
	r := report.New(report.Query{Regions: &report.AllKeys})
	r.Time, r.Processes[samplePID] = noon, p
	r.Add(report.Node{Name: sampleNode, Kind: report.Embedded, Status: report.Running, PID: samplePID}, local, state)
	r.Diagnose()
	return r
}

func tables(tb testing.TB, r *report.Report, o Options) (text string, warnings []string) {
	tb.Helper()
	var out strings.Builder
	warnings, err := WriteTables(&out, r, o)
	if err != nil {
		tb.Fatal(err)
	}
	return out.String(), warnings
}

func wantAll(tb testing.TB, text string, wanted ...string) {
	tb.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			tb.Errorf("no %q in\n%s", want, text)
		}
	}
}

func TestSectionsHaveTheLayoutOfTheCTool(t *testing.T) {
	const (
		ib     = "%15v %15v %4v %3v %32v %32v %10v %10v"
		tcp    = "%15v %5v %15v %5v %10v %10v %10v %10v %10v\n"
		socket = "%15v %5v %15v %5v %10v %10v %8v %8v %10v %16v\n"
		conn   = "%15v %15v %4v %16v %16v %4v\n"
		queue  = "%15v %5v %15v %5v %4v %16v %10v\n"
	)
	f := fmt.Sprintf
	queueHeading := f(queue, "LocalAddr", "LPort", "RemoteAddr", "RPort", "Tos", "Seq", "Bytes")
	want := "\nRDS IB Connections:\n" +
		f(ib+"\n", "LocalAddr", "RemoteAddr", "Tos", "SL", "LocalDev", "RemoteDev", "SrcQPNo", "DstQPNo") +
		f(ib, local, "192.0.2.3", 4, 0, "::ffff:192.0.2.1", "::ffff:192.0.2.3", 17, 18) +
		"  send_wr=64, recv_wr=32, send_sge=1, rdma_mr_max=2048, rdma_mr_size=256, cache_allocs=0\n" +
		"\nTCP Connections:\n" +
		f(tcp, "LocalAddr", "LPort", "RemoteAddr", "RPort", "HdrRemain", "DataRemain", "SentNxt", "ExpectUna", "SeenUna") +
		f(tcp, local, 40000, peer, 16385, 48, 0, 500, 500, 400) +
		"\nCounters:\n" + f("%32v %16v\n%32v %16v\n%32v %16v\n", "CounterName", "Value", "conn_reset", 0, "send_queued", 1000) +
		"\nRDS Sockets:\n" +
		f(socket, "BoundAddr", "BPort", "ConnAddr", "CPort", "SndBuf", "RcvBuf", "Inode", "Cong", "Pid", "Comm") +
		f(socket, local, 4000, "0.0.0.0", 0, 3000, 2000, 0, 0, samplePID, "server") +
		"\nRDS Connections:\n" + f(conn, "LocalAddr", "RemoteAddr", "Tos", "NextTX", "NextRX", "Flgs") +
		f(conn, local, peer, 0, 11, 22, "s-C-") + f(conn, local, "192.0.2.3", 4, 0, 0, "--C-") +
		"\nReceive Message Queue:\n" + queueHeading +
		"\nSend Message Queue:\n" + queueHeading + f(queue, local, 4000, peer, 9, 0, 10, 64) +
		"\nRetransmit Message Queue:\n" + queueHeading
	r := reportOf(sampleState(), report.Process{Comm: "server"})
	r.IBConnections[0].RegionPages = 256 // whatever this host's page size
	got, _ := tables(t, r, Options{Verbose: true, Flags: []string{
		"retransmit-queue", "send-queue", "recv-queue", "connections", "sockets", "counters", "tcp", "ib",
	}})
	if got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestPathsPeersAndRegionsShowTheirFacts(t *testing.T) {
	state := sampleState()
	c := &state.Connections[0]
	c.DroppedAt, c.ConnectedAt, c.DropReason = noon.Add(-20*time.Second), noon.Add(-15*time.Second), "reset by peer"
	c.Unacknowledged, c.OldestAge, c.CongestedPorts = 2, time.Second, []uint16{1, 2, 3, 4, 5, 6}
	text, _ := tables(t, reportOf(state, report.Process{}), Options{Flags: []string{"paths", "peers", "memory"}})
	zone := noon.Format("MST")
	wantAll(t, text, "\n\t      LocalAddr      RemoteAddr  Tos   Trans\n", "\nP    Connected@               Attempt@ ")
	wantAll(t, strings.Join(strings.Fields(text), " "),
		"0 03/04/26 11:59:45 "+zone+" --- 03/04/26 11:59:40 "+zone+" 0 s-C- 5 reset by peer",
		"192.0.2.1 0x00000abc 4000 77 4096 -w yes software 1.5s",
		"192.0.2.1 192.0.2.2 2 1h0m0s not allowed",
		"192.0.2.1 8K 2048 1 0 3 4096 5 6",
		"192.0.2.1 192.0.2.2 0 up tcp gords 1.0 42us 2 1s 1,2,3,4,+2 transport: no device "+
			"features: acks, heartbeats last drop: 20s ago: reset by peer")
}

func TestIPv6RowsNeedTheFlagAndAreNotHiddenInSilence(t *testing.T) {
	r := reportOf(sampleState(), report.Process{})
	r.Sockets[0].Local = netip.MustParseAddr("2001:db8::1")
	text, warnings := tables(t, r, Options{Flags: []string{"sockets"}})
	if strings.Contains(text, "2001:db8::1") || len(warnings) != 1 || !strings.Contains(warnings[0], "-a") {
		t.Errorf("got %s\nand %q", text, warnings)
	}
	text, _ = tables(t, r, Options{Flags: []string{"sockets"}, IPv6: true})
	wantAll(t, text, fmt.Sprintf("\n%37s  4000 %37s ", "2001:db8::1", "::"))
}

func TestWildcardSocketIsShownAmongThoseOfIPv4(t *testing.T) {
	r := reportOf(sampleState(), report.Process{})
	r.Sockets[0].Local, r.Datagrams[0].Local = netip.IPv6Unspecified(), netip.IPv6Unspecified()
	text, warnings := tables(t, r, Options{Flags: []string{"sockets", "send-queue"}})
	if strings.Count(text, " 0.0.0.0  4000 ") != 2 || warnings != nil {
		t.Errorf("got %s\nand %q", text, warnings)
	}
}

func TestVersionsOfTheNodesAreShown(t *testing.T) {
	state := sampleState()
	state.Version = "0.2.0+0123456789ab"
	r, terminal := reportOf(state, report.Process{}), Options{Width: cli.ScreenWidth, Height: cli.ScreenHeight}
	text, _ := tables(t, r, terminal)
	wantAll(t, text, "connections; gords 0.2.0+0123456789ab\n")

	r.Add(report.Node{Name: "same", Status: report.Running}, peer, state)
	r.Add(report.Node{Name: "older", Status: report.Running}, peer, &rds.NodeState{})
	text, _ = tables(t, r, terminal)
	wantAll(t, text, "; 2 versions of gords\n")
	text, _ = tables(t, r, Options{Flags: []string{"why"}})
	wantAll(t, text, "gords 0.2.0+0123456789ab on "+sampleNode+" and 1 other node\n", "gords of an unknown version on older\n")
}

func TestFindingsNameCausesFirst(t *testing.T) {
	if found := reportOf(sampleState(), report.Process{}).Findings; len(found) != 0 {
		t.Errorf("a healthy node has %v", found)
	}
	state := sampleState()
	state.Sockets[0].Congested, state.Sockets[0].Unread = true, 2500
	state.Refusals[0].RefusedAt = noon.Add(-time.Second)
	state.Pools = append(state.Pools, mr.Pool{Class: "1M", Limit: 2048, InUse: 2047})
	state.Connections = []rds.ConnectionState{
		{Peer: peer, State: "up", Transport: "tcp", DroppedAt: noon.Add(-time.Minute), DropReason: "device removed"},
		{Peer: peer, State: "up", DroppedAt: noon.Add(-time.Hour), DropReason: "long ago"},
		{Peer: peer, State: "up", Unacknowledged: 3, OldestAge: 5 * time.Second},
		{Peer: peer, State: "up", TOS: 2, CongestedPorts: []uint16{9}},
		{
			Peer: peer, State: "down", Unacknowledged: 1, DroppedAt: noon.Add(-time.Hour), DropReason: "silent for 10s",
			Attempts: 7, ConnectError: "connection refused",
		},
	}
	want := []string{
		"not-reading pid 77 (db) is not reading 192.0.2.1:4000, or too slowly: 2500 bytes are unread",
		"pool-full 192.0.2.1 uses all 2048 regions",
		"refused 192.0.2.1 refused a link of 192.0.2.2 1s ago (2 in all): not allowed",
		"down 192.0.2.1 -> 192.0.2.2 is down with 1 datagram waiting; it dropped 1h0m0s ago: silent for 10s; after 7 attempts: connection refused",
		"held-back 192.0.2.1 -> 192.0.2.2 (TOS 2): the peer is not reading port 9",
		"stalled 192.0.2.1 -> 192.0.2.2 is up, but its oldest datagram has waited 5s (3 datagrams waiting)",
		"dropped 192.0.2.1 -> 192.0.2.2 dropped 1m0s ago: device removed; it is up again on tcp",
	}
	found := reportOf(state, report.Process{Comm: "db"}).Findings
	if !slices.EqualFunc(found, want, func(f report.Finding, want string) bool { return strings.HasPrefix(f.Kind+" "+f.Text, want) }) {
		t.Errorf("got %q", briefFindings(found, 10))
	}
	if f := reportOf(state, report.Process{Comm: "db", Stopped: true}).Findings[0]; f.Kind != "stopped" || f.PID != samplePID {
		t.Errorf("a stopped reader gave %+v", f)
	}
	if lines := briefFindings(slices.Repeat(found[:1], 1000), 3); len(lines) != 4 || !strings.Contains(lines[3], "997 more") {
		t.Errorf("a thousand findings gave %q", lines)
	}
}

func TestKernelTablesJoinTheSameSections(t *testing.T) {
	bound, remote := netip.AddrPortFrom(local, 5), netip.AddrPortFrom(peer, 6)
	nowhere := netip.AddrPortFrom(netip.IPv6Unspecified(), 0)
	r := report.New(report.Query{})
	r.Processes[samplePID] = report.Process{Comm: "oracle"}
	addKernelTables(r, &kernelTables{
		sockets: []afrds.SocketInfo{
			{Bound: bound, Connected: nowhere, ReceiveBuffer: 100, SendBuffer: 200, Inode: 9},
			{Bound: nowhere, Connected: nowhere, ReceiveBuffer: 100, SendBuffer: 200, Inode: 10},
		},
		connections: []afrds.Connection{{Local: local, Remote: peer, Transport: "infiniband", Connecting: true}},
		queues: map[string][]afrds.QueuedMessage{
			receiveQueue: {{Local: bound, Remote: remote, Bytes: 101}},
			sendQueue:    {{Local: bound, Remote: remote, Bytes: 1}},
		},
	}, map[uint64]int{9: samplePID})
	r.Diagnose()
	text, _ := tables(t, r, Options{})
	wantAll(t, strings.Join(strings.Fields(text), " "),
		"192.0.2.1 5 0.0.0.0 0 200 100 9 1 77 oracle 0.0.0.0 0 0.0.0.0 0 200 100 10 0 0 -", "0 0 -c--", "connecting rdma",
		"pid 77 (oracle) is not reading 192.0.2.1:5", "is down with 1 datagram waiting")
}

func TestJSONHasTheChosenKeys(t *testing.T) {
	var out bytes.Buffer
	if err := WriteJSON(&out, reportOf(sampleState(), report.Process{}), Options{Flags: []string{"memory", "recv-queue"}}); err != nil {
		t.Fatal(err)
	}
	wantAll(t, out.String(), `"findings":[]`, `"datagrams":[]`, `"node":"192.0.2.1:16385","local":"192.0.2.1","key":2748,`)
	if text := out.String(); strings.Contains(text, `"sockets"`) || strings.Contains(text, `"counters"`) {
		t.Errorf("got more than was asked for: %s", text)
	}
}

func TestDashboardShowsRatesAndFitsTheScreen(t *testing.T) {
	state := sampleState()
	for i := range 100 {
		state.Connections = append(state.Connections, rds.ConnectionState{Peer: netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), State: "up"})
	}
	earlier := reportOf(state, report.Process{})
	state.Counters = map[string]uint64{"send_queued": 4000}
	state.Connections[50].NextSend += 6e6
	state.Connections[0].NextRecv, state.Connections[0].ConnectedAt = 1<<50, noon // the peer has restarted
	v := view{Report: reportOf(state, report.Process{}), earlier: earlier}
	v.Time = noon.Add(2 * time.Second)
	lines := v.frame("heading", 120, 24)
	if len(lines) != 24 {
		t.Errorf("%d lines for a screen of 24", len(lines))
	}
	wantAll(t, strings.Join(strings.Fields(strings.Join(lines, " ")), " "),
		"running 77 1 1.5k 0", "CongPorts 192.0.2.1 10.0.0.48 0 up - 3.0M 0", "192.0.2.2 0 up tcp 0 0", "send_queued 4000 1.5k")
}

// crowdedReport has hundreds of long findings, of many kinds.
func crowdedReport() *report.Report {
	state, reason := sampleState(), strings.Repeat("a long reason ", 12)
	for i := range 300 {
		ip := netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)})
		state.Sockets = append(state.Sockets, rds.SocketState{Port: uint16(5000 + i), Congested: i > 100})
		state.Refusals = append(state.Refusals, rds.Refusal{Peer: ip, Reason: reason, RefusedAt: noon})
		state.Connections = append(state.Connections,
			rds.ConnectionState{Peer: ip, State: "down", Unacknowledged: 1, ConnectError: reason, CongestedPorts: []uint16{1}},
			rds.ConnectionState{Peer: ip, TOS: 1, State: "up", OldestAge: time.Minute, DroppedAt: noon, Link: rds.LinkState{ReducedMSS: 1220}})
	}
	return reportOf(state, report.Process{})
}

func TestEveryKindOfFindingIsOnASmallScreen(t *testing.T) {
	r := crowdedReport()
	text, _ := tables(t, r, Options{})
	rows := cli.Wrap(strings.Split(text, "\n"), cli.ScreenWidth)
	screens := map[string][]string{"the end of the tables": rows[len(rows)-cli.ScreenHeight:]}
	for _, flags := range [][]string{nil, {"sockets"}, {"why"}} {
		v := view{Report: r, earlier: r, Options: Options{Flags: flags}}
		lines := v.frame("heading", cli.ScreenWidth, cli.ScreenHeight)
		screens[fmt.Sprint("--watch ", flags)] = lines[:min(len(lines), cli.ScreenHeight)]
	}
	for name, lines := range screens {
		t.Run(name, func(t *testing.T) {
			wantAll(t, strings.Join(lines, "\n"), "Findings:\nnot-reading ", "\nmtu ", "\nrefused ", "\ndown ", "\nheld-back ", "\nstalled ", "\ndropped ")
		})
	}
}

func TestTerminalGetsOneScreenOfWholeWords(t *testing.T) {
	r := crowdedReport()
	for i := range r.Connections {
		r.Connections[i].Local = netip.MustParseAddr("192.168.100.100")
	}
	overview, _ := tables(t, r, Options{Width: cli.ScreenWidth, Height: cli.ScreenHeight})
	if rows := strings.Count(overview, "\n"); rows >= cli.ScreenHeight {
		t.Errorf("%d rows:\n%s", rows, overview)
	}
	healthy, _ := tables(t, reportOf(sampleState(), report.Process{}), Options{Width: cli.ScreenWidth, Height: cli.ScreenHeight})
	wantAll(t, healthy, "1 node, ", "\nNodes:\n", "\nPeers:\n", "192.0.2.2", "\nSockets:\n", "192.0.2.1:4000")
	why, _ := tables(t, r, Options{Flags: []string{"why", "peers"}, Width: cli.ScreenWidth})
	r.Findings = nil
	live := (&view{Report: r, earlier: r}).frame("heading", cli.ScreenWidth, cli.ScreenHeight)
	for line := range strings.SplitSeq(overview+healthy+why+strings.Join(live, "\n"), "\n") {
		if len(line) > cli.ScreenWidth {
			t.Errorf("%q is too long", line)
		}
	}
	for pad := range cli.ScreenWidth {
		wantAll(t, strings.Join(cli.Wrap([]string{"stopped     " + strings.Repeat("a ", pad/2) + "kill -CONT 1111 resumes it"}, cli.ScreenWidth), "\n"), "kill -CONT 1111")
	}
}

func TestLackOfADeviceIsSaidOnce(t *testing.T) {
	state := sampleState()
	state.RDMAError, state.Connections = "no device", nil
	for tos := range uint8(3) {
		state.Connections = append(state.Connections, rds.ConnectionState{Peer: peer, TOS: tos, TransportReason: "no device"})
	}
	if text, _ := tables(t, reportOf(state, report.Process{}), Options{Flags: []string{"peers"}}); strings.Count(text, "no device") != 1 {
		t.Errorf("got\n%s", text)
	}
}

func TestQueueThatIsCutShortSaysSo(t *testing.T) {
	state := sampleState()
	state.Datagrams = slices.Repeat([]rds.DatagramState{{Queue: sendQueue, Remote: netip.AddrPortFrom(peer, 1)}}, maxListed)
	_, warnings := tables(t, reportOf(state, report.Process{}), Options{Flags: []string{"send-queue"}})
	wantAll(t, strings.Join(warnings, "\n"), "only the first 10000 datagrams of its send queue")
}

func TestHealthKeepsOnlyWhatLasts(t *testing.T) {
	for name, c := range map[string]struct {
		change func(state *rds.NodeState, look int)
		want   int
	}{
		"a drop that healed": {func(s *rds.NodeState, _ int) { s.Connections[0].DroppedAt = noon }, 0},
		"a link being dialled": {func(s *rds.NodeState, look int) {
			s.Connections[look/2%2].State, s.Connections[look/2%2].Unacknowledged = "connecting", 1
		}, 0},
		"a link that stays down": {func(s *rds.NodeState, _ int) { s.Connections[0].State, s.Connections[0].Unacknowledged = "down", 1 }, 1},
		"a busy reader": {func(s *rds.NodeState, _ int) {
			s.Sockets[0].Congested, s.Sockets[0].CongestedFor = true, time.Millisecond
		}, 0},
		"a reader that has just stopped": {func(s *rds.NodeState, look int) {
			s.Sockets[0].Congested, s.Sockets[0].CongestedFor = true, time.Millisecond+time.Duration(look)*healthPause
		}, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			look := -1
			r, err := health(t.Context(), func() (*report.Report, error) {
				state := sampleState()
				look++
				c.change(state, look)
				return reportOf(state, report.Process{}), nil
			})
			if err != nil || len(r.Findings) != c.want {
				t.Errorf("%s: got %v, %v", name, r.Findings, err)
			}
		})
	}
}

func TestSeriesAreBoundedAndPreferTrouble(t *testing.T) {
	crowded := crowdedReport()
	sums := scrapeDetail(t, crowded, 0)
	if many, few := strings.Count(sums, "\n"), strings.Count(scrapeDetail(t, reportOf(sampleState(), report.Process{}), 0), "\n"); many != few {
		t.Errorf("a large node has %d lines, and a small one %d", many, few)
	}
	wantAll(t, sums, `rds_node_congested_sockets{node="192.0.2.1:16385"} 199`, `rds_node_connections_up{node="192.0.2.1:16385"} 302`)
	if text := scrapeDetail(t, crowded, 1); strings.Count(text, "\nrds_socket_congested{") != 1 || !strings.Contains(text, `port="5101"} 1`) {
		t.Errorf("one socket's detail is\n%s", text)
	}
}

func TestLongFindingsAreWrapped(t *testing.T) {
	got := cli.Wrap([]string{"down        one two three four five", "down        " + strings.Repeat("x", 30)}, 25)
	want := []string{"down        one two three", "            four five", "down        " + strings.Repeat("x", 30)}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func scrape(tb testing.TB, r *report.Report) string { return scrapeDetail(tb, r, 1000) }

func scrapeDetail(tb testing.TB, r *report.Report, detail int) string {
	tb.Helper()
	response := httptest.NewRecorder()
	metrics, _ := new(exporter.Exporter).Scrape(detail, func() (*report.Report, error) { return r, nil })
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(metrics)
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	text := response.Body.String()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	if _, err := parser.TextToMetricFamilies(strings.NewReader(text)); err != nil || response.Code != http.StatusOK {
		tb.Fatalf("status %d, %v:\n%s", response.Code, err, text)
	}
	return text
}

func TestMetricsSurviveRepeatedRowsAndClashingNames(t *testing.T) {
	state := sampleState()
	state.Sockets = append(state.Sockets, state.Sockets...)
	state.Counters["pool_flushes"] = 99
	wantAll(t, scrape(t, reportOf(state, report.Process{Comm: "db"})),
		"# TYPE rds_send_queued_total counter\n"+`rds_send_queued_total{node="192.0.2.1:16385"} 1000`,
		`rds_socket_read_buffer_bytes{comm="db",local="192.0.2.1",node="192.0.2.1:16385",pid="77",port="4000"} 2000`,
		`rds_connection_round_trip_seconds{local="192.0.2.1",node="192.0.2.1:16385",peer="192.0.2.2",tos="0"} 4.2e-05`,
		`rds_pool_flushes_total{class="8K",node="192.0.2.1:16385"} 5`, `rds_findings{kind="frozen"} 0`)
}

// taint appends text to every string and address within v, also to those that
// the snapshot gains later.
func taint(v reflect.Value, text string) {
	if addr, ok := v.Addr().Interface().(*netip.Addr); ok {
		*addr = netip.IPv6Loopback().WithZone(text)
		return
	}
	switch v.Kind() {
	case reflect.String:
		v.SetString(v.String() + text)
	case reflect.Slice:
		for i := range v.Len() {
			taint(v.Index(i), text)
		}
	case reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() {
				taint(value, text)
			}
		}
	}
}

func FuzzForeignTextIsHarmless(f *testing.F) {
	for _, seed := range []string{"\x1b[2J\x1b]0;x\a", "a\nforged 1\r\t", `"}\`, "\xff\x9b\u009b\x7f\u202e\U000e0001", "%s%n é"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		outputs := func(text string) (lines int, all string) {
			state := sampleState()
			state.Sockets[0].Congested, state.Connections[0].DroppedAt = true, noon
			taint(reflect.ValueOf(state).Elem(), "?"+text)
			state.Counters["\t"+text] = 1
			r := reportOf(state, report.Process{Comm: "?" + text})
			plain, _ := tables(t, r, Options{IPv6: true})
			memory, _ := tables(t, r, Options{Flags: []string{"memory"}})
			var out bytes.Buffer
			var decoded report.Report
			if err := WriteJSON(&out, r, Options{}); err != nil || json.Unmarshal(out.Bytes(), &decoded) != nil ||
				utf8.ValidString(text) && decoded.Nodes[0].Comm != "?"+text {
				t.Fatalf("%v: %s", err, &out)
			}
			if err := (&screen{w: &out}).draw(&view{Report: r, earlier: r}, time.Second); err != nil {
				t.Fatal(err)
			}
			all = strings.ReplaceAll(plain, "\n\t ", "\n") + memory + out.String() + scrape(t, r)
			return strings.Count(all, "\n"), all
		}
		lines, all := outputs(text)
		if want, _ := outputs(""); lines != want {
			t.Errorf("%d lines became %d", want, lines)
		}
		if i := strings.IndexFunc(all, func(r rune) bool { return r != '\n' && !strconv.IsPrint(r) }); i >= 0 || !utf8.ValidString(all) {
			t.Errorf("a terminal would get %.40q", all[max(i, 0):])
		}
	})
}
