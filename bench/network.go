package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"syscall"
)

// shapedRate is that of the reader's link in an incast, in bits a second.
const shapedRate = 1e9

// hosts returns how many network namespaces a trial needs. The first is the server's.
func (c condition) hosts() int {
	return map[condition]int{delayed: 2, shaped: 1 + manyPeers}[c]
}

func hostAddress(host int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + host)}) }

func checkNamespaces() error {
	for _, tool := range []string{"nsenter", "ip", "tc"} {
		if _, err := exec.LookPath(tool); err != nil {
			return fmt.Errorf("it needs Debian's util-linux and iproute2 (%w)", err)
		}
	}
	if os.Geteuid() != 0 {
		return errors.New("it needs root, to make network namespaces")
	}
	return nil
}

var inNewNamespace = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}

// namespace is the process that keeps a network namespace alive. The namespace has no
// name, so nothing is left behind however the benchmark ends.
type namespace int

func (n namespace) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "nsenter", append([]string{"--net", "--target", strconv.Itoa(int(n)), program}, args...)...)
}

func (n namespace) run(ctx context.Context, format string, args ...any) error {
	return runCommand(n.command(ctx, "sh", "-ec", fmt.Sprintf(format, args...)))
}

// network is hosts that each have an eth0. It has no way out.
type network struct {
	hosts []namespace
	stops []func()
}

// command returns one that runs on the job's host.
func (r *runner) command(ctx context.Context, j job, program string, args ...string) *exec.Cmd {
	if n := r.networks[j.Trial.Condition]; n != nil {
		return n.hosts[j.Host].command(ctx, program, args...)
	}
	return exec.CommandContext(ctx, program, args...)
}

func (n *network) close() {
	for _, stop := range n.stops {
		stop()
	}
}

func (n *network) newNamespace() (namespace, error) {
	cmd := exec.Command("cat")
	cmd.SysProcAttr, cmd.Stdout = inNewNamespace, io.Discard
	input, err := cmd.StdinPipe()
	if err = errors.Join(err, cmd.Start()); err != nil {
		return 0, err
	}
	n.stops = append(n.stops, func() { _, _ = input.Close(), cmd.Wait() })
	return namespace(cmd.Process.Pid), nil
}

// prepareNetwork makes the network of a condition, once for all its trials.
func (r *runner) prepareNetwork(ctx context.Context, c condition) (err error) {
	if r.networks[c] != nil {
		return nil
	}
	n := &network{hosts: make([]namespace, c.hosts())}
	r.networks[c] = n
	for i := range n.hosts {
		if n.hosts[i], err = n.newNamespace(); err != nil {
			return err
		}
	}
	if c == shaped {
		err = n.joinByBridge(ctx)
	} else {
		err = r.joinWithDelay(ctx, n)
	}
	for i := 0; i < len(n.hosts) && err == nil; i++ {
		err = n.hosts[i].run(ctx, "ip address add %v/24 dev eth0; ip link set eth0 addrgenmode none; ip link set eth0 up; ip link set lo up", hostAddress(i))
	}
	return err
}

// joinByBridge gives each host a veth pair to a bridge, and shapes the way to the first.
func (n *network) joinByBridge(ctx context.Context) error {
	bridge, err := n.newNamespace()
	if err != nil {
		return err
	}
	script := "ip link add br0 up type bridge\n"
	for i, host := range n.hosts {
		script += fmt.Sprintf("ip link add port%d up master br0 type veth peer name eth0 netns %d\n", i, host)
	}
	return bridge.run(ctx, "%stc qdisc add dev port0 root tbf rate %.0f burst 256kb latency 50ms", script, shapedRate)
}

// joinWithDelay holds packets back in each direction, with netem on a veth pair or else
// with a relay.
func (r *runner) joinWithDelay(ctx context.Context, n *network) error {
	if err := n.hosts[0].run(ctx, "ip link add eth0 type veth peer name eth0 netns %d", n.hosts[1]); err != nil {
		return err
	}
	netem := fmt.Sprintf("tc qdisc add dev eth0 root netem delay %dus limit %d", delay.Microseconds(), maxDelayed)
	if n.hosts[0].run(ctx, "%s", netem) == nil {
		return n.hosts[1].run(ctx, "%s", netem)
	}
	fmt.Fprintln(os.Stderr, "this kernel has no netem, so a relay between TUN devices adds the delay")
	p, err := r.start(ctx, job{}, roleRelay)
	if err != nil {
		return err
	}
	n.stops = append(n.stops, p.stop)
	err = n.hosts[0].run(ctx, "ip link delete eth0")
	for i, host := range n.hosts {
		err = errors.Join(err, namespace(p.cmd.Process.Pid).run(ctx, "ip link set tun%d netns %d name eth0 txqueuelen %d", i, host, maxDelayed))
	}
	return err
}
