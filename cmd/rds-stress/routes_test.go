//go:build linux && !gords_portable

package main

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

var (
	losses = flag.Int("losses", 2, "how often a network is lost in each way")
	timed  = flag.Bool("timed", false, "hold the stalls to their limits, which needs a quiet machine")
)

// Either side fails a run with these flags if an operation fails or moves wrong bytes,
// or if a datagram is lost or repeated.
const verifiedRun = "-r 0.0.0.0 --connect-retries 60 -v -d 4 -D 256k --rdma-use-once 1"

// observer follows the wildcard node of a run.
type observer struct {
	*testing.T
	node  control.Node
	pause time.Duration // between two looks
	state rds.NodeState
}

func observe(t *testing.T, active *process, pause time.Duration) *observer {
	t.Helper()
	active.expect(t, `^ +1( +[1-9][\d.]*){7} -1\.00$`)
	node, err := control.Find(netip.AddrPortFrom(netip.IPv6Unspecified(), rds.DefaultPort))
	if err != nil {
		t.Fatal(err)
	}
	o := &observer{T: t, node: node, pause: pause}
	t.Cleanup(func() {
		if t.Failed() {
			maps.DeleteFunc(o.state.Counters, func(_ string, value uint64) bool { return value == 0 })
			t.Logf("the node was last seen as %+v", o.state)
		}
	})
	return o
}

// look reports whether the node has answered, for which an emulated guest can be too busy.
func (o *observer) look() bool {
	o.Helper()
	time.Sleep(o.pause)
	state, err := control.State[rds.NodeState](o.Context(), o.node, rds.StateQuery{})
	if errors.Is(err, control.ErrFrozen) {
		return false
	} else if err != nil || len(state.Connections) != 1 {
		o.Fatalf("the node has the connections %+v: %v", state.Connections, err)
	}
	o.state = state
	return true
}

func (o *observer) route(remote string) rds.RouteState {
	routes := o.state.Connections[0].Routes
	if i := slices.IndexFunc(routes, func(r rds.RouteState) bool { return r.Remote.String() == remote }); i >= 0 {
		return routes[i]
	}
	return rds.RouteState{}
}

func (o *observer) awaitRoute(remote, state string) {
	o.Helper()
	testnet.WaitFor(o, "the route to "+remote+" to be "+state, func() bool { return o.look() && o.route(remote).State == state })
}

// awaitOperations returns when more than were in flight have gone to that address, with
// the longest time meanwhile in which no datagram arrived.
func (o *observer) awaitOperations(remote, transport string) (stall time.Duration) {
	o.Helper()
	const operations = 10
	var goal, arrived uint64
	arrivedAt := time.Now()
	testnet.WaitFor(o, fmt.Sprintf("operations over %s to %s", transport, remote), func() bool {
		if !o.look() {
			return false
		}
		if count := o.state.Counters["recv_delivered"]; count != arrived {
			stall = max(stall, time.Since(arrivedAt))
			arrived, arrivedAt = count, time.Now()
		}
		done := o.state.Counters["send_rdma"]
		if c := o.state.Connections[0]; goal == 0 || c.State != "up" || c.Transport != transport || !o.route(remote).InUse {
			goal = done + operations
		}
		return done >= goal
	})
	return stall
}

func (p *process) expectCleanEnd(t *testing.T) {
	t.Helper()
	p.expect(t, `^memory regions alive: 0$`)
	p.expectExit(t, 0)
}

// twoNetworks joins this host to another by 10.0.0.0/24 and 10.0.1.0/24, and returns
// the command that runs a program there.
func twoNetworks(t *testing.T) (far string) {
	t.Helper()
	holder := exec.CommandContext(t.Context(), "sleep", "1d")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if err := holder.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = holder.Wait() }) // it reports the signal
	far = fmt.Sprint("nsenter -n -t ", holder.Process.Pid)
	for network := range 2 {
		testnet.Shell(t, fmt.Sprintf(`ip link add near%[1]d type veth peer name far%[1]d netns %[2]d
			ip address add 10.0.%[1]d.1/24 dev near%[1]d; ip link set near%[1]d up
			%[3]s sh -ec 'ip address add 10.0.%[1]d.2/24 dev far%[1]d; ip link set far%[1]d up'`, network, holder.Process.Pid, far))
	}
	return far
}

// Each loss strikes the network in use, just when the other has come back.
func TestRunOutlivesTheLossOfEitherNetwork(t *testing.T) {
	if !testnet.Isolated(t, "nsenter", "nft") {
		return
	}
	far, limit := twoNetworks(t), time.Duration(2+*losses)*testnet.Patience
	passive := startUnder(t, limit, far, "-z -r 0.0.0.0")
	active := startFor(t, limit, verifiedRun+" -s 10.0.0.2")
	o := observe(t, active, 10*time.Millisecond)
	address := func(network int) string { return fmt.Sprintf("10.0.%d.2", network) }
	const drop = "nft 'add table inet loss%[1]d; add chain inet loss%[1]d in { type filter hook input priority 0; }; add rule inet loss%[1]d in iifname %[2]s%[1]d drop'\n"
	for _, fault := range []struct {
		name       string
		lose, mend func(network int) string
		limit      time.Duration
	}{
		{
			"carrier",
			func(n int) string { return fmt.Sprintf("%s ip link set far%d down", far, n) },
			func(n int) string { return fmt.Sprintf("%s ip link set far%d up", far, n) }, time.Second,
		},
		{
			"silent drop",
			func(n int) string { return fmt.Sprintf(drop, n, "near") + far + " " + fmt.Sprintf(drop, n, "far") },
			func(n int) string {
				return fmt.Sprintf("nft delete table inet loss%d; %s nft delete table inet loss%[1]d", n, far)
			}, 2 * time.Second,
		},
	} {
		o.awaitRoute(address(1), "up")
		var stalls []time.Duration
		for i := range *losses {
			lost, other := i%2, 1-i%2
			if i > 0 {
				testnet.Shell(t, fault.mend(other))
			}
			testnet.Shell(t, fault.lose(lost))
			stalls = append(stalls, o.awaitOperations(address(other), "tcp").Round(time.Millisecond))
			o.awaitRoute(address(lost), "down")
		}
		testnet.Shell(t, fault.mend((*losses-1)%2))
		o.awaitOperations(address(0), "tcp")
		slices.Sort(stalls)
		longest := stalls[len(stalls)-1]
		t.Logf("%d losses by %s: the median stall is %v, and the longest %v", len(stalls), fault.name, stalls[len(stalls)/2], longest)
		if *timed && longest >= fault.limit {
			t.Errorf("the limit is %v", fault.limit)
		}
	}
	if late := o.state.Counters["conn_timed_out"]; late > 0 {
		t.Errorf("%d links waited for PeerTimeout", late)
	}
	_ = active.Process.Signal(os.Interrupt) // if it has ended, its status shows why
	active.expectCleanEnd(t)
	passive.expectCleanEnd(t)
}

// The passive side waits in the second guest, whose carrier never changes. Only the
// first card of each has a device.
func TestOperationsMoveBetweenCards(t *testing.T) {
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "it needs the kernel suite: go run ./test/kernel tools-cards")
	}
	const first, second = "192.0.2.2", "198.51.100.2"
	testnet.Shell(t, "echo 1 >/proc/sys/net/ipv6/conf/eth0/keep_addr_on_down")
	t.Cleanup(func() { testnet.Shell(t, "ip link set eth0 up state up") })
	// Soft-RoCE leaves its management queue pair in error if that sends while the interface
	// takes no packets, which it also does not while it gets a new queueing discipline.
	testnet.Shell(t, "tc qdisc add dev eth0 root netem")
	const newDevice = "rdma link delete rxe0; soft-roce"
	active := startFor(t, 10*time.Minute, verifiedRun+" -s "+first)
	o := observe(t, active, 100*time.Millisecond)
	o.awaitOperations(first, "rdma")
	o.awaitRoute(second, "up")
	const drop, pass = "tc qdisc change dev eth0 root netem loss 100%", "tc qdisc change dev eth0 root netem loss 0%"
	for _, fault := range []struct{ name, lose, mend string }{
		{"silent drop", drop, pass},
		// A guest cannot pull its cable, but a dormant card gives the same news.
		{"carrier", drop + "; ip link set eth0 state dormant", pass + "; ip link set eth0 state up; " + newDevice},
		{"interface", "ip link set eth0 down", "ip link set eth0 up; " + newDevice},
	} {
		testnet.Shell(t, fault.lose)
		away := o.awaitOperations(second, "tcp")
		testnet.Shell(t, fault.mend)
		t.Logf("%s: stalls of %v to the other card, and %v back to RDMA", fault.name, away, o.awaitOperations(first, "rdma"))
	}
	_ = active.Process.Signal(os.Interrupt) // if it has ended, its status shows why
	active.expectCleanEnd(t)
}
