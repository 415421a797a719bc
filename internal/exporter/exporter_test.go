package exporter

import (
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds"
)

var (
	noon  = time.Date(2026, 3, 4, 12, 0, 0, 0, time.UTC)
	local = netip.MustParseAddr("192.0.2.1")
)

// values returns those of a scrape by name and labels, as in rds_nodes{} or rds_node_up{node=a}.
func values(t *testing.T, e *Exporter, detail int, r *report.Report) map[string]float64 {
	t.Helper()
	r.Diagnose()
	metrics, _ := e.Scrape(detail, func() (*report.Report, error) { return r, nil })
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(metrics)
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	all := map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			var labels []string
			for _, l := range m.GetLabel() {
				labels = append(labels, l.GetName()+"="+l.GetValue())
			}
			all[family.GetName()+"{"+strings.Join(labels, ",")+"}"] = m.GetGauge().GetValue() + m.GetCounter().GetValue()
		}
	}
	return all
}

func TestSeriesStayBoundedWhileSocketsPeersAndProcessesComeAndGo(t *testing.T) {
	const detail, rows, minutes = 5, 50, 60
	var e Exporter
	ever := map[string]float64{}
	for minute := range minutes + 1 {
		var state rds.NodeState
		for i := range rows {
			state.Sockets = append(state.Sockets, rds.SocketState{Port: uint16(1 + minute*rows + i), Unread: 2})
			state.Connections = append(state.Connections, rds.ConnectionState{Peer: netip.AddrFrom4([4]byte{10, 0, byte(minute), byte(i)})})
		}
		state.Sockets[rows-1].Congested = minute == minutes
		r := report.New(report.Query{})
		r.Time = noon.Add(time.Duration(minute) * time.Minute)
		r.Add(report.Node{Name: "a", Status: report.Running, PID: -minute}, local, &state)
		now := values(t, &e, detail, r)
		if now["rds_node_unread_bytes{node=a}"] != 2*rows || now["rds_node_connections{node=a}"] != rows {
			t.Fatalf("the sums lack rows: %v", now)
		}
		maps.Copy(ever, now)
	}
	counts := map[string]int{}
	for series := range ever {
		name, _, _ := strings.Cut(series, "{")
		counts[name]++
	}
	for _, name := range []string{"rds_socket_congested", "rds_connection_up", "rds_node_info"} {
		if n := counts[name]; n <= detail || n > 2*detail+1 {
			t.Errorf("%s had %d series in an hour", name, n)
		}
	}
	if last := fmt.Sprintf("rds_socket_congested{comm=,local=%v,node=a,pid=0,port=%d}", local, (minutes+1)*rows); ever[last] != 1 {
		t.Errorf("the healthy sockets have kept out %s", last)
	}
}

func TestClientsAreOneNodeWhoseCountersOnlyGrow(t *testing.T) {
	var e Exporter
	const frozen = 0
	for i, step := range []struct {
		sent map[string]uint64
		want float64
	}{
		{map[string]uint64{"x1": 10, "x2": 5}, 15},
		{map[string]uint64{"x1": frozen, "x3": 1}, 16},
		{map[string]uint64{"x1": 12}, 18},
		{nil, 18},
	} {
		r, sockets := report.New(report.Query{}), 0.0
		for name, sent := range step.sent {
			if sent == frozen {
				r.Add(report.Node{Name: name, Kind: report.Client, Status: report.Frozen}, local, &rds.NodeState{})
				continue
			}
			sockets++
			r.Add(report.Node{Name: name, Kind: report.Client, Status: report.Running}, local, &rds.NodeState{
				Counters: map[string]uint64{"send_queued": sent}, Pools: []mr.Pool{{Class: "8K", InUse: 1, Flushes: sent}},
				Sockets: []rds.SocketState{{Port: 1}}, Connections: []rds.ConnectionState{{Peer: local, PeerDown: true}},
			})
		}
		got := values(t, &e, 10, r)
		for series, want := range map[string]float64{
			"rds_send_queued_total{node=clients}": step.want, "rds_pool_flushes_total{class=8K,node=clients}": step.want,
			"rds_node_sockets{node=clients}": sockets, "rds_node_peers_down{node=clients}": sockets,
			"rds_pool_in_use_regions{class=8K,node=clients}": sockets,
		} {
			if got[series] != want {
				t.Errorf("step %d: %s is %v, want %v", i, series, got[series], want)
			}
		}
		for series := range got {
			if strings.Contains(series, "node=x") {
				t.Errorf("step %d: a client has the series %s", i, series)
			}
		}
	}
}
