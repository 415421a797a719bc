package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
)

// guestScript runs rds-stress on gords and on the kernel in turn. The kernel's
// module holds RDS's TCP port, so gords takes another.
const guestScript = `modprobe rds_tcp
for round in $(seq %d); do
	for stack in "tcp --node-port 16386" kernel; do
		rds-stress --json --transport $stack %s || exit
	done
done`

// measureGuests adds the trials between two guests to r. It uses the launcher of
// the kernel suite, so the working directory must be bench.
func measureGuests(ctx context.Context, rounds int, r results) error {
	const active = "-r 192.0.2.1 -s 192.0.2.2 --connect-retries 60 -t 4 -d 16 -q 1k -T 3 -z"
	launcher := exec.CommandContext(ctx, "go", "run", "-C", "..", "./test/kernel",
		"--exec", fmt.Sprintf(guestScript, rounds, active),
		"--peer", fmt.Sprintf(guestScript, rounds, "-r 192.0.2.2 >/dev/null"))
	launcher.Stderr = os.Stderr
	output, err := launcher.Output()
	if err != nil {
		return fmt.Errorf("guests: %w: %s", err, output)
	}
	for line := range strings.Lines(string(output)) {
		var row struct {
			Type, Transport string
			Rate            float64 `json:"tx_per_s"`
		}
		_, object, _ := strings.Cut(line, "{") // the launcher may put the guest's name in front
		if json.Unmarshal([]byte("{"+object), &row) != nil || row.Type != "summary" {
			continue
		}
		t := guestStress
		if strings.HasPrefix(row.Transport, "kernel") {
			t.Peer = kernelRDS
		}
		r[t.name()] = append(r[t.name()], sample{Rate: row.Rate})
	}
	return nil
}
