package main

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// BenchmarkOtherSockets shows what the filter costs a call on an empty UDP socket.
// It traps recv, and lets read through.
func BenchmarkOtherSockets(b *testing.B) {
	for _, call := range []string{"read", "recv"} {
		b.Run(call, func(b *testing.B) {
			program := conformance(b, "repeat_"+call, testnet.Addrs(b, 3))
			timeUnder := func(wrapper string) (nanoseconds float64) {
				command := exec.Command(wrapper, program...)
				command.Env = append(os.Environ(), fmt.Sprint("CALLS=", b.N))
				output, err := command.Output()
				check(b, err)
				_, err = fmt.Sscan(string(output), &nanoseconds)
				check(b, err)
				return nanoseconds / float64(b.N)
			}
			b.ReportMetric(timeUnder("env"), "plain-ns/op")
			b.ReportMetric(timeUnder(self(b, name)), "ns/op")
		})
	}
}
