//go:build linux && !gords_portable

package info

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/rds"
)

// threePaths has one connection, whose paths all broke a minute ago.
func threePaths() *rds.NodeState {
	state := sampleState()
	state.Connections = nil
	for path := range uint8(3) {
		state.Connections = append(state.Connections, rds.ConnectionState{
			Peer: peer, Path: path, State: "up", Transport: "tcp", Revision: 2, NextSend: 10, Unacknowledged: 1,
			CongestedPorts: []uint16{9}, DroppedAt: noon.Add(-time.Minute), DropReason: "reset",
		})
	}
	return state
}

func wantFindings(t *testing.T, r *report.Report, want ...string) {
	t.Helper()
	if !slices.EqualFunc(r.Findings, want, func(f report.Finding, want string) bool { return strings.HasPrefix(f.Kind+" "+f.Text, want) }) {
		t.Errorf("got %q, want %q", briefFindings(r.Findings, 10), want)
	}
}

func words(t *testing.T, r *report.Report, flags ...string) string {
	t.Helper()
	text, _ := tables(t, r, Options{Flags: flags, Verbose: true})
	return strings.Join(strings.Fields(text), " ")
}

func TestPathsMakeOneConnection(t *testing.T) {
	const labels = `{local="192.0.2.1",node="192.0.2.1:16385",peer="192.0.2.2",tos="0"} `
	state := threePaths()
	r := reportOf(state, report.Process{})
	wantFindings(t, r, "held-back 192.0.2.1 -> 192.0.2.2: the peer is not reading port 9;", "dropped ")
	wantAll(t, scrape(t, r), "rds_connection_unacknowledged_datagrams"+labels+"3", "rds_connection_paths_up"+labels+"3",
		`rds_node_connections{node="192.0.2.1:16385"} 1`, `rds_node_congested_peer_ports{node="192.0.2.1:16385"} 1`)
	wantAll(t, words(t, r, "connections", "peers"), "Flgs 192.0.2.1 192.0.2.2 0 30 0 --C- Peers:", "paths: 3 of 3 up revision: 2")

	broken := &state.Connections[2]
	broken.State, broken.ConnectError = "connecting", "no route"
	r = reportOf(state, report.Process{})
	wantFindings(t, r, "down 192.0.2.1 -> 192.0.2.2 is down on 1 of 3 paths with 3 datagrams waiting", "held-back ")
	if text := words(t, r, "paths"); strings.Count(text, "Connected@") != 1 {
		t.Errorf("the paths are not in one table: %s", text)
	} else {
		wantAll(t, text, "Reason 0 ---", "--C- 0 reset 1 ---", "--C- 0 reset 2 ---", "-c-E 60 reset")
	}
}

func TestGrantsAndPeersThatAreDownAreShown(t *testing.T) {
	state := sampleState()
	state.Counters["send_fail_unreachable"] = 5
	wantFindings(t, reportOf(state, report.Process{}))

	state.Sockets[0].WaitingSenders, state.Connections[0].AwaitingGrants = 4, 2
	gone := &state.Connections[1]
	gone.State, gone.PeerDown = "down", true
	state.Connections = append(state.Connections, rds.ConnectionState{Peer: gone.Peer, State: "down", PeerDown: true})
	r := reportOf(state, report.Process{Comm: "db"})
	wantFindings(t, r, "not-reading pid 77 (db) reads 192.0.2.1:4000 too slowly: 0 bytes are unread, and 4 senders asked for buffer space",
		"held-back 192.0.2.1 -> 192.0.2.2: the peer has yet to grant buffer space to 2 pairs",
		"gave-up node 192.0.2.1:16385 has 1 peer down, and has given up 5 datagrams")
	wantAll(t, words(t, r, "peers", "why", "counters"), "grants: awaited by 2 pairs", "peer: down", "db 1 2 1 yes", "5 Datagrams given up")
	const node = `{node="192.0.2.1:16385"} `
	wantAll(t, scrape(t, r), "rds_node_peers_down"+node+"1", "rds_node_waiting_senders"+node+"4", "rds_node_awaiting_grants"+node+"2",
		"# HELP rds_send_fail_unreachable_total Datagrams given up")
}

func TestTheClientsOfOneHostAreToldApart(t *testing.T) {
	state := sampleState()
	state.Connections = []rds.ConnectionState{
		{Peer: peer, PeerID: 1<<63 | 1, Client: true, State: "up"},
		{Peer: peer, PeerID: 1<<63 | 2, Path: 1, Client: true, State: "down", Unacknowledged: 1},
	}
	r := reportOf(state, report.Process{})
	wantAll(t, words(t, r, "peers"), "192.0.2.2@x8000000000000001 0 up", "192.0.2.2@x8000000000000002 0 down", "client: the peer is one")
	wantFindings(t, r, "down 192.0.2.1 -> 192.0.2.2@x8000000000000002 is down with 1 datagram waiting; it is a client")
}
