//go:build linux && !gords_portable

package main

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// BenchmarkOtherSockets shows what the filter costs a call on an empty UDP socket.
// It lets read through, and traps recv unless the library makes the call.
func BenchmarkOtherSockets(b *testing.B) {
	for _, call := range []string{"read", "recv"} {
		for _, program := range []build{static, preloaded} {
			b.Run(call+"/"+program.name, func(b *testing.B) {
				name, addresses := "repeat_"+call, testnet.Addrs(b, 3)
				b.ReportMetric(timeCalls(b, "env", program.command(b, name, addresses)), "plain-ns/op")
				b.ReportMetric(timeCalls(b, self(b, "rds-run"), program.arguments(b, name, addresses)), "ns/op")
			})
		}
	}
}

func timeCalls(b *testing.B, wrapper string, args []string) (nanoseconds float64) {
	command := exec.Command(wrapper, args...)
	command.Env = append(os.Environ(), fmt.Sprint("CALLS=", b.N))
	output, err := command.Output()
	check(b, err)
	_, err = fmt.Sscan(string(output), &nanoseconds)
	check(b, err)
	return nanoseconds / float64(b.N)
}
