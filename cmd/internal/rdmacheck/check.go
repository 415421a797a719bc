//go:build linux && !gords_portable

// Package rdmacheck answers whether gords can use RDMA on this host, and says
// what to do if not. It binds no port of RDS, loads no RDS module, and connects a
// device only to itself.
package rdmacheck

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/rds"
)

const (
	// With less locked memory than this, the buffers of one link do not fit.
	leastLockedMemory = 1100 << 10
	// With less than this, a node soon runs out for further links and regions.
	ampleLockedMemory = 256 << 20
)

// Level grades one item.
type Level string

const (
	OK   Level = "ok"
	Warn Level = "warn" // something is wrong, but RDMA can work
	Fail Level = "fail" // RDMA cannot work
)

// Item is one thing that was looked at.
type Item struct {
	Level  Level  `json:"level"`
	Topic  string `json:"topic"`
	Text   string `json:"text"`
	Remedy string `json:"remedy,omitempty"`
}

// Result is the outcome of [Run].
type Result struct {
	// RDMA is set if no item failed.
	RDMA  bool   `json:"rdma"`
	Items []Item `json:"items"`
}

// Run checks the host for nodes that listen on the given port.
func Run(port uint16) (Result, error) {
	h, err := readHost(port)
	if err != nil {
		return Result{}, err
	}
	if h.Err == nil {
		h.trials = tryDevices(verbs.System(), h.addresses)
	}
	return h.judge(), nil
}

func (r *Result) add(level Level, topic, text, remedy string) {
	r.Items = append(r.Items, Item{level, topic, text, remedy})
}

func (h *host) judge() Result {
	var r Result
	h.judgeLibraries(&r)
	h.judgeDevices(&r)
	h.judgeKeys(&r)
	h.judgeLockedMemory(&r)
	h.judgePorts(&r)
	r.RDMA = !slices.ContainsFunc(r.Items, func(i Item) bool { return i.Level == Fail })
	return r
}

func (h *host) judgeLibraries(r *Result) {
	explained := false
	for _, l := range h.Libraries {
		if l.Err != nil {
			r.add(Fail, "library", l.Err.Error(), "")
			explained = explained || errors.Is(h.Err, l.Err)
		} else {
			r.add(OK, "library", l.Name+" is "+l.Path, "")
		}
	}
	if h.Err != nil && !explained {
		r.add(Fail, "verbs", h.Err.Error(), "") // its text has the remedy
	}
}

func (h *host) judgeDevices(r *Result) {
	usable := false
	for _, d := range h.Devices {
		switch {
		case d.Err != nil:
			r.add(Warn, "device", fmt.Sprintf("%s: %v", d.Name, d.Err), "check this user's access to /dev/infiniband")
		case d.IWARP:
			r.add(Warn, "device", d.Name+" is iWARP, which cannot carry RDS", "use RoCE or InfiniBand")
		default:
			r.add(OK, "device", fmt.Sprintf("%s takes %d regions, and %d work requests in a queue", d.Name, d.MaxRegions, d.MaxWork), "")
			for _, p := range d.Ports {
				usable = h.judgePort(r, d.Name, p) || usable
			}
		}
	}
	if !usable && h.Err == nil {
		r.add(Fail, "device", "no RDMA device has an active port with an IP address",
			"mend the warnings above, or add Soft-RoCE: modprobe rdma_rxe; rdma link add rxe0 type rxe netdev INTERFACE")
	}
}

// judgePort reports whether a node could use the port.
func (h *host) judgePort(r *Result, device string, p verbs.PortInfo) bool {
	name, layer := fmt.Sprintf("%s/%d", device, p.Number), "InfiniBand"
	if p.Ethernet {
		layer = "Ethernet"
	}
	if !p.Active {
		r.add(Warn, "port", fmt.Sprintf("%s (%s) is not active", name, layer),
			"bring its interface up and check the cable; InfiniBand also needs a subnet manager")
		return false
	}
	r.add(OK, "port", fmt.Sprintf("%s (%s) is active, with MTU %d", name, layer, p.MTU), "")
	// InfiniBand's GIDs are no IP addresses; rdma_cm finds a port through IPoIB.
	usable := !p.Ethernet && h.hasIPoIB
	for _, g := range p.GIDs {
		text := strings.Join(strings.Fields(fmt.Sprintf("%s %v %s %s", name, g.GID, g.Type, g.Interface)), " ")
		r.add(OK, "gid", text, "")
		usable = usable || p.Ethernet && slices.Contains(h.addresses, g.GID)
	}
	switch {
	case usable:
	case p.Ethernet:
		r.add(Warn, "gid", name+" has no GID for an IP address of this network namespace",
			"give its interface an address: ip address add ADDRESS/BITS dev INTERFACE")
	default:
		r.add(Warn, "gid", name+" has no IPoIB interface with an IP address", "modprobe ib_ipoib, and give ib0 an address")
	}
	return usable
}

func (h *host) judgeLockedMemory(r *Result) {
	const remedy = "raise it with ulimit -l, or LimitMEMLOCK=infinity in a systemd unit, or --ulimit memlock=-1 for a container"
	limit := fmt.Sprintf("locked memory is limited to %d KiB", h.LockedMemory>>10)
	switch {
	case h.LockedMemory == verbs.Unlimited:
		r.add(OK, "memlock", "locked memory is unlimited", "")
	case h.LockedMemory >= ampleLockedMemory:
		r.add(OK, "memlock", limit, "")
	case h.mayLockAll:
		r.add(OK, "memlock", limit+", but this process has CAP_IPC_LOCK; check as the user who runs the node", "")
	case h.LockedMemory < leastLockedMemory:
		r.add(Fail, "memlock", limit+", too little for one link", remedy)
	default:
		r.add(Warn, "memlock", limit+", which is enough for only a few links and regions", remedy)
	}
}

func (h *host) judgePorts(r *Result) {
	const otherPort = ", or give all nodes another Config.Port (--node-port)"
	if h.kernelRDMA && h.port == rds.DefaultPort {
		r.add(Fail, "conflict", "the kernel's rds_rdma holds the RDMA ports 18634 and 16385", "blacklist rds_rdma and reboot"+otherPort)
	} else {
		r.add(OK, "conflict", "the kernel's rds_rdma is not in the way", "")
	}
	strangers := slices.DeleteFunc(slices.Clone(h.listeners), func(l netip.AddrPort) bool {
		return slices.ContainsFunc(h.nodes, func(n control.Node) bool { return n.Addr.Addr().WithZone("") == l.Addr() })
	})
	switch {
	case h.kernelTCP && h.port == rds.DefaultPort:
		r.add(Warn, "conflict", "the kernel's rds_tcp holds TCP port 16385 on all addresses, so only a node without TCP can start",
			"rmmod rds_tcp"+otherPort)
	case len(strangers) > 0:
		r.add(Warn, "conflict", fmt.Sprintf("a program that is no gords node listens on TCP %v", strangers),
			fmt.Sprintf("find it with ss -ltnp 'sport = %d' and move it%s", h.port, otherPort))
	default:
		r.add(OK, "conflict", fmt.Sprintf("nothing but gords listens on TCP port %d", h.port), "")
	}
}

// WriteText prints a line for each item, and the verdict.
func (r Result) WriteText(w io.Writer) error {
	var text strings.Builder
	for _, i := range r.Items {
		fmt.Fprintf(&text, "%-4s %-8s %s\n", i.Level, i.Topic, control.Printable(i.Text))
		if i.Remedy != "" {
			fmt.Fprintf(&text, "%13s remedy: %s\n", "", i.Remedy)
		}
	}
	verdict := "This host can do RDMA."
	if !r.RDMA {
		verdict = "This host cannot do RDMA; nodes use TCP if they can."
	}
	_, err := fmt.Fprintf(w, "%s\n%s\n", text.String(), verdict)
	return err
}
