package main

// A step runs the tests of one package in the first guest of a pair, as root,
// in the package's folder, with GORDS_REQUIRE=all and GORDS_GUEST=1.
type step struct {
	name  string
	pkg   string // its last element names the binary, and must be unique
	run   string // which tests, if not all
	setup string // a script to run before the tests
	peer  string // a script for the second guest; what it leaves running ends with the step
}

// steps is the suite. All steps share one pair of guests for each kernel, and
// each starts after [reset].
var steps = []step{
	{name: "afrds", pkg: "./internal/afrds", setup: "modprobe rds_tcp"},
}

// reset undoes what a step may leave behind in a guest.
// If it fails, the next step gets new guests.
const reset = `
if [ -d ` + stepGroup + ` ]; then
	echo 1 >` + stepGroup + `/cgroup.kill
	until rmdir ` + stepGroup + ` 2>/dev/null; do sleep 0.1; done
fi
for module in rds_rdma rds_tcp rds; do
	[ ! -d /sys/module/$module ] || rmmod $module
done
[ ! -d /sys/class/infiniband/rxe0 ] || rdma link delete rxe0
tc qdisc delete dev eth0 root 2>/dev/null || true
`

// stepGroup is the cgroup that holds a step's processes, and enterStep joins it.
const (
	stepGroup = "/sys/fs/cgroup/step"
	enterStep = "mkdir -p " + stepGroup + "; echo $$ >" + stepGroup + "/cgroup.procs\n"
)
