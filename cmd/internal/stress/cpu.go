//go:build linux && !gords_portable

package stress

import (
	"bytes"
	"fmt"
	"os"
)

// cpuTimes are the host's totals since it booted: ticks, and a count of interrupts.
type cpuTimes struct{ user, system, idle, irq, interrupts uint64 }

// readCPUTimes returns zeros if /proc/stat cannot be read.
func readCPUTimes() cpuTimes {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, ioWait, irq, softIRQ, interrupts uint64
	for line := range bytes.Lines(stat) {
		if rest, found := bytes.CutPrefix(line, []byte("cpu ")); found {
			_, _ = fmt.Sscan(string(rest), &user, &nice, &system, &idle, &ioWait, &irq, &softIRQ)
		} else if rest, found := bytes.CutPrefix(line, []byte("intr ")); found {
			_, _ = fmt.Sscan(string(rest), &interrupts)
		}
	}
	return cpuTimes{user + nice, system, idle + ioWait, irq + softIRQ, interrupts}
}

func (c cpuTimes) since(start cpuTimes) cpuTimes {
	// The time spent waiting for I/O, and so idle, can step back.
	return cpuTimes{
		c.user - start.user, c.system - start.system, max(c.idle, start.idle) - start.idle,
		c.irq - start.irq, c.interrupts - start.interrupts,
	}
}

// percent returns ticks as a share of all in c.
func (c cpuTimes) percent(ticks uint64) float64 {
	return 100 * float64(ticks) / float64(max(1, c.user+c.system+c.idle+c.irq))
}

func (c cpuTimes) busyPercent() float64 { return c.percent(c.user + c.system + c.irq) }
