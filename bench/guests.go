package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
)

// guestRound is what both guests run for each round. A line that starts with
// "run" is a trial of rds-stress, and they come in the order of guestTrials. The
// kernel's modules are unloaded for the turns of gords.
const guestRound = `
run tcp -t 4 -d 16 -q 1k
modprobe rds_tcp
run kernel -t 4 -d 16 -q 1k
rmmod rds_tcp
soft-roce
run rdma -q 1k -d 8
run rdma -q 256k -d 4
run rdma -D 256k -d 4
modprobe rds_rdma
run kernel -q 1k -d 8
run kernel -q 256k -d 4
run kernel -D 256k -d 4
rmmod rds_rdma
rdma link delete rxe0
`

var guestTrials = []trial{
	guestStress, guestStress.with(kernelRDS),
	roceRequests, roceBulk, roceTransfers,
	roceRequests.with(kernelRDS), roceBulk.with(kernelRDS), roceTransfers.with(kernelRDS),
}

// How each guest runs a trial. Each has a port of its own, so that the active
// side cannot reach the passive side of the last one.
const (
	activeRun  = `rds-stress -p $((port += 10)) -r 192.0.2.1 -s 192.0.2.2 --connect-retries 60 -T 3 -z --json --transport "$@"`
	passiveRun = `rds-stress -p $((port += 10)) -r 192.0.2.2 --transport "$1" >/dev/null`
)

// measureGuests adds the trials between two guests to r. It uses the launcher of
// the kernel suite, so the working directory must be bench.
func measureGuests(ctx context.Context, rounds int, r results) error {
	script := func(run string) string {
		return "set -e; port=4000; run() { " + run + "; }" + strings.Repeat(guestRound, rounds)
	}
	launcher := exec.CommandContext(ctx, "go", "run", "-C", "..", "./test/kernel", "--timeout", fmt.Sprint(2*rounds, "m"),
		"--exec", script(activeRun), "--peer", script(passiveRun))
	output, err := launcher.CombinedOutput()
	if err != nil {
		return fmt.Errorf("guests: %w: %s", err, output)
	}
	summaries := 0
	for line := range strings.Lines(string(output)) {
		var row struct {
			Type string
			Rate float64 `json:"tx_per_s"`
		}
		_, object, _ := strings.Cut(line, "{") // the launcher may put the guest's name in front
		if json.Unmarshal([]byte("{"+object), &row) == nil && row.Type == "summary" {
			name := guestTrials[summaries%len(guestTrials)].name()
			r[name] = append(r[name], sample{Rate: row.Rate})
			summaries++
		}
	}
	if summaries != rounds*len(guestTrials) {
		return fmt.Errorf("guests: %d of %d trials gave a summary: %s", summaries, rounds*len(guestTrials), output)
	}
	return nil
}
