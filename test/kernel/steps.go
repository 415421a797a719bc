//go:build linux && !gords_portable

package main

import (
	"fmt"
	"strings"
)

// A step runs the tests of one package in the first guest of a pair, as root,
// in the package's folder, with GORDS_REQUIRE=all and GORDS_GUEST=1.
type step struct {
	name string
	pkg  string // its last element names the binary, and must be unique
	run  string // which tests, if not all
	// prepare names a test that the host runs first, with the folder of the guests' programs
	// in GORDS_PREPARE. It is for work that an emulated CPU would take long for.
	prepare string
	setup   string // a script to run before the tests
	peer    string // a script for the second guest; what it leaves running ends with the step
	// once matches slow tests in which the kernel's version matters little.
	// Without --full or --run, only the last kernel runs them.
	once string
	// extra matches tests that repeat others in another layout, or whose kind the
	// host runs too. Only --full and --run run them, which keeps the suite short.
	extra string
	// newest matches tests of what only the newest kernel does, and elsewhere those
	// that another step runs.
	newest, elsewhere string
	// loadsRDMA says that the step loads rds_rdma. Unloading that can lock Linux 7 up,
	// so only other such steps can use its guests afterwards.
	loadsRDMA bool
}

const (
	// wholeStep, as once or extra, leaves out the step unless the command line names it.
	wholeStep = "."
	// inProcessDevice matches the subtests that need no guest.
	inProcessDevice = "./^soft|././^soft"
	// kernelOnRoCE matches the scenarios that load rds_rdma.
	kernelOnRoCE = "^TestKernel.*RoCE"
)

// steps is the suite. Steps share their guests, and each starts after [reset].
var steps = []step{
	{name: "afrds", pkg: "./internal/afrds", setup: "modprobe rds_tcp"},
	{name: "splice", pkg: "./rds/tcp", run: "Splice"},
	{name: "info", pkg: "./cmd/rds-info", run: "^TestGuest", setup: "soft-roce", once: "KernelIsListed"},
	{name: "verbs", pkg: "./internal/verbs", setup: twoRDMAAddresses("192.0.2.1", "192.0.2.101/24"), extra: "Layouts|" + inProcessDevice},
	{name: "ib", pkg: "./rds/ib", setup: twoRDMAAddresses("192.0.2.1", "192.0.2.101/24"), once: wholeStep, extra: inProcessDevice},
	{name: "ib-ipv6", pkg: "./rds/ib", run: "FramesArrive|LinkState|Refus.*Reason|ListenSays", setup: twoRDMAAddresses("2001:db8::1", "2001:db8::101/64 nodad"), extra: inProcessDevice},
	{name: "keys", pkg: "./test/ibtest", run: "StaleCookie|Guessing|Clients", setup: twoRDMAAddresses("192.0.2.1", "192.0.2.101/24"), once: wholeStep, extra: inProcessDevice},
	{name: "rdsd", pkg: "./cmd/rdsd", run: "OnADevice", setup: twoRDMAAddresses("192.0.2.1", "192.0.2.101/24"), once: wholeStep},
	{name: "stream", pkg: "./stream", run: "OnADevice", setup: twoRDMAAddresses("192.0.2.1", "192.0.2.101/24"), once: wholeStep},
	{name: "call", pkg: "./call", run: "OnADevice", setup: twoRDMAAddresses("192.0.2.1", "192.0.2.101/24"), once: wholeStep},
	{name: "client", pkg: "./rds", run: "^TestGuest(Client|Ranges|LargeCalls)", setup: twoRDMAAddresses("192.0.2.1", "192.0.2.101/24"), peer: "modprobe rds_tcp"},
	{name: "tools-tcp", pkg: "./cmd/rds-stress", run: "KernelPeerOverTCP", peer: "modprobe rds_tcp\n" + kernelStress},
	{name: "tools-faults", pkg: "./cmd/rds-stress", run: "OutliveResets", setup: "soft-roce", peer: "soft-roce\nrds-stress -z &", once: wholeStep},
	{name: "tools-cards", pkg: "./cmd/rds-stress", run: "BetweenCards", setup: "soft-roce", peer: "soft-roce\nrds-stress -z -r 0.0.0.0 &", once: wholeStep},
	{name: "netem", pkg: "./test/soak", run: "DamagedNetwork", setup: damageLoopback, extra: wholeStep},
	{
		name: "scenario", pkg: "./test/kernel/scenario", setup: serveScenarios, peer: serveScenarios,
		newest: "RestartsBesideEightPaths", elsewhere: kernelOnRoCE,
		once:  "KernelOverTCP/(IPv6|LinkLocal)|KernelOverTCP/./higher/(Cong|.*Restart)|GordsOverRoCE|WildcardOverRoCE|RegisteredMemory|AddressThatReturns|LowLockedMemory|NodeWithDevice|DeviceRemoval|AnswersNoPings|RestartEnds",
		extra: "KernelOverTCP/IPv6/./(Kernel|Congestion|Resets|Restart)|(Gords|Wildcard)OverRoCE/IPv6|NoPings/./higher|WithDevice.*/./higher|RestartEnds/./higher",
	},
	{
		name: "tools-rdma", pkg: "./cmd/rds-stress", run: "KernelPeerOverRDMA", loadsRDMA: true, once: wholeStep,
		setup: "soft-roce", peer: "soft-roce; modprobe rds_rdma\n" + kernelStress,
	},
	{
		name: "run-rdma", pkg: "./cmd/rds-run", run: "KernelPeerOverRDMA", loadsRDMA: true, once: wholeStep,
		setup: "soft-roce", peer: "soft-roce; modprobe rds_rdma\n" + kernelStress,
	},
	{
		name: "scenario-rdma", pkg: "./test/kernel/scenario", run: kernelOnRoCE, loadsRDMA: true, setup: serveScenarios, peer: serveScenarios,
		once: "OverRoCE/IPv6|Chooses|Wildcard", extra: "OverRoCE/IPv6/./(Peer|Congestion|Transfers)",
	},
	// Last, because RDS cannot be unloaded after it, and new guests take time.
	{
		name: "run", pkg: "./cmd/rds-run", run: "LinuxGives|Conformance$|UnderSignals", once: wholeStep, extra: "UnderSignals", loadsRDMA: true,
		prepare: "TestProgramsCompile", setup: twoRDMAAddresses("192.0.2.1", "192.0.2.101/24") + "\nmodprobe -a rds_tcp rds_rdma",
	},
}

// serveScenarios has a guest take the orders of the scenarios.
const serveScenarios = "scenario.test -role machine &"

// kernelStress serves one run of rds-stress on the kernel's RDS.
const kernelStress = "rds-stress --transport kernel &"

// damageLoopback loses, repeats and corrupts packets for the length of a step.
const damageLoopback = `trap 'tc qdisc delete dev lo root; ip link set lo mtu 65536' EXIT
ip link set lo mtu 9000
tc qdisc add dev lo root netem loss 5% duplicate 5% corrupt 5%`

// twoRDMAAddresses adds a second address for the length of a step, so that both
// ends of a link can be in one guest.
func twoRDMAAddresses(first, second string) string {
	address, _, _ := strings.Cut(second, "/")
	return fmt.Sprintf(`soft-roce
ip addr add %s dev eth0
trap 'ip addr flush dev eth0 to %s' EXIT
export GORDS_RDMA_ADDRESSES=%s,%[2]s`, second, address, first)
}

// reset undoes what a step may leave behind in a guest.
// If it fails, the next step gets new guests.
const reset = `
if [ -d ` + stepGroup + ` ]; then
	echo 1 >` + stepGroup + `/cgroup.kill
	until rmdir ` + stepGroup + ` 2>/dev/null; do sleep 0.1; done
fi
[ ! -d /sys/module/rds_tcp ] || rmmod rds_tcp
if [ ! -d /sys/module/rds_rdma ]; then
	[ ! -d /sys/module/rds ] || rmmod rds
	[ ! -d /sys/class/infiniband/rxe0 ] || rdma link delete rxe0
fi
tc qdisc delete dev eth0 root 2>/dev/null || true
`

// stepGroup is the cgroup that holds a step's processes, and enterStep joins it.
const (
	stepGroup = "/sys/fs/cgroup/step"
	enterStep = "mkdir -p " + stepGroup + "; echo $$ >" + stepGroup + "/cgroup.procs\n"
)
