//go:build linux && !gords_portable

package info

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/gords/gords/internal/report"
)

// WriteJSON prints the report as one line. The nodes and the findings are
// always there. Each other key is there if its section is chosen, even with no rows.
func WriteJSON(w io.Writer, r *report.Report, o Options) error {
	chosen := report.Report{
		Time: r.Time, Nodes: rowsIf(true, slices.Clone(r.Nodes)), Findings: rowsIf(true, r.Findings),
		IBConnections:  rowsIf(o.shows("ib"), r.IBConnections),
		TCPConnections: rowsIf(o.shows("tcp"), r.TCPConnections),
		Sockets:        rowsIf(o.shows("sockets"), r.Sockets),
		Connections:    rowsIf(o.shows("connections", "paths", "peers"), r.Connections),
		Refusals:       rowsIf(o.shows("peers"), r.Refusals),
		RefusedPorts:   rowsIf(o.shows("peers"), r.RefusedPorts),
		Pools:          rowsIf(o.shows("memory"), r.Pools),
		Regions:        rowsIf(o.NeedsRegions(), r.Regions),
		Datagrams: rowsIf(o.NeedsDatagrams(), slices.DeleteFunc(slices.Clone(r.Datagrams), func(d report.Datagram) bool {
			return !o.shows(queueFlags[d.Queue])
		})),
	}
	if !o.shows("counters") {
		for i := range chosen.Nodes {
			chosen.Nodes[i].Counters = nil
		}
	}
	return WriteJSONLine(w, &chosen)
}

var queueFlags = map[string]string{receiveQueue: "recv-queue", sendQueue: "send-queue", retransmitQueue: "retransmit-queue"}

func rowsIf[Row any](wanted bool, rows []Row) []Row {
	switch {
	case !wanted:
		return nil
	case rows == nil:
		return []Row{}
	default:
		return rows
	}
}

// WriteJSONLine prints value as a line of JSON that is safe on a terminal. The
// encoder alone would let DEL, the C1 controls and direction overrides through.
func WriteJSONLine[T any](w io.Writer, value T) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	line := make([]byte, 0, len(encoded)+1)
	for _, r := range string(encoded) {
		if r < 0x7f || strconv.IsPrint(r) {
			line = utf8.AppendRune(line, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			line = fmt.Appendf(line, `\u%04x`, unit)
		}
	}
	_, err = w.Write(append(line, '\n'))
	return err
}
