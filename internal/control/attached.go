//go:build linux && !gords_portable

package control

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
)

// attachedTo has the nodes that this process has attached to, by address.
var attachedTo = struct {
	mu    sync.Mutex
	nodes map[netip.AddrPort]Node
}{nodes: map[netip.AddrPort]Node{}}

func rememberAttached(node Node) {
	attachedTo.mu.Lock()
	defer attachedTo.mu.Unlock()
	attachedTo.nodes[node.Addr] = node
}

// Attached returns the nodes that [Attach] has bound a port of, as they were at the time.
func Attached() []Node {
	attachedTo.mu.Lock()
	defer attachedTo.mu.Unlock()
	return slices.Collect(maps.Values(attachedTo.nodes))
}
