//go:build linux && !gords_portable

package rdmacheck

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/verbs"
)

// host holds the facts that are judged.
type host struct {
	verbs.Inventory
	addresses  []netip.Addr
	hasIPoIB   bool
	mayLockAll bool
	trials     []trial

	port                  uint16
	listeners             []netip.AddrPort // on that TCP port
	nodes                 []control.Node   // likewise
	kernelTCP, kernelRDMA bool
}

func readHost(port uint16) (*host, error) {
	h := &host{
		Inventory: verbs.Survey(), mayLockAll: verbs.MayLockAll(), port: port,
		kernelTCP: moduleLoaded("rds_tcp"), kernelRDMA: moduleLoaded("rds_rdma"),
	}
	nodes, err := control.Discover()
	if err != nil {
		return nil, err
	}
	h.nodes = slices.DeleteFunc(nodes, func(n control.Node) bool { return n.Addr.Port() != port })
	for _, name := range []string{"tcp", "tcp6"} {
		table, _ := os.ReadFile("/proc/thread-self/net/" + name) // a kernel may lack IPv6
		h.listeners = append(h.listeners, parseListeners(string(table), port)...)
	}
	return h, h.readAddresses()
}

func (h *host) readAddresses() error {
	const ipoibAddressLength = 20
	interfaces, err := net.Interfaces()
	if err != nil {
		return fmt.Errorf("list the network interfaces: %w", err)
	}
	for _, i := range interfaces {
		addrs, _ := i.Addrs() // the interface may have gone since
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
				h.addresses = append(h.addresses, prefix.Addr())
				h.hasIPoIB = h.hasIPoIB || len(i.HardwareAddr) == ipoibAddressLength
			}
		}
	}
	return nil
}

func moduleLoaded(name string) bool {
	_, err := os.Stat("/sys/module/" + name)
	return err == nil
}

// parseListeners reads /proc/net/tcp or tcp6, whose addresses are 32-bit words
// in the host's order.
func parseListeners(table string, port uint16) []netip.AddrPort {
	const localColumn, stateColumn, listening = 1, 3, "0A"
	var found []netip.AddrPort
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) <= stateColumn || fields[stateColumn] != listening {
			continue
		}
		digits, onPort := strings.CutSuffix(fields[localColumn], fmt.Sprintf(":%04X", port))
		var raw []byte
		for ; onPort && len(digits) >= 8; digits = digits[8:] {
			word, _ := strconv.ParseUint(digits[:8], 16, 32)
			raw = binary.NativeEndian.AppendUint32(raw, uint32(word))
		}
		if addr, ok := netip.AddrFromSlice(raw); ok {
			found = append(found, netip.AddrPortFrom(addr.Unmap(), port))
		}
	}
	return found
}
