package tcp

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"

	"github.com/gords/gords/internal/core/wire"
)

// sourcePorts returns a few ports that leave path when divided by [wire.MaxPaths], of
// those that Linux would pick itself. A bind to a given port checks neither setting.
func sourcePorts(path uint8) (ports []uint16) {
	const few = 16
	first, last := 32768, 60999 // the default, for a sandbox that hides the setting
	text, _ := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
	_, _ = fmt.Sscan(string(text), &first, &last)

	var reserved [][2]int
	text, _ = os.ReadFile("/proc/sys/net/ipv4/ip_local_reserved_ports")
	for field := range strings.SplitSeq(string(text), ",") {
		var from, to int
		_, _ = fmt.Sscanf(field, "%d-%d", &from, &to) // one port has no second number
		reserved = append(reserved, [2]int{from, max(from, to)})
	}

	size := last - first + 1
	start := rand.IntN(size)
	for i := 0; i < size && len(ports) < few; i++ {
		port := first + (start+i)%size
		if port%wire.MaxPaths == int(path) && !slices.ContainsFunc(reserved, func(r [2]int) bool { return r[0] <= port && port <= r[1] }) {
			ports = append(ports, uint16(port))
		}
	}
	return ports
}
