//go:build linux && !gords_portable

package scenario

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/rpc"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// remote is a Machine or a Party as the tests see it.
type remote struct {
	client *rpc.Client
	name   string
}

// try makes a call. Calls bound their own waits, so the limit here only
// catches a hang.
func try[In, Out any](r remote, method string, in In, out *Out) error {
	select {
	case done := <-r.client.Go(method, in, out, nil).Done:
		if done.Error != nil {
			return fmt.Errorf("%s: %s: %w", r.name, method, done.Error)
		}
		return nil
	case <-time.After(2 * testnet.Patience):
		return fmt.Errorf("%s: %s hangs", r.name, method)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// waitFor is testnet.WaitFor at a pace that leaves the guests time to work.
func waitFor(t *testing.T, what string, done func() bool) {
	t.Helper()
	testnet.WaitFor(t, what, func() bool {
		if done() {
			return true
		}
		time.Sleep(50 * time.Millisecond)
		return false
	})
}

type guest struct{ remote }

// guests returns the guest that runs the tests, and the other one.
func guests(t *testing.T) (near, far guest) {
	t.Helper()
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "needs two guests: go run ./test/kernel scenario")
	}
	return dialGuest(t, "1"), dialGuest(t, "2")
}

func dialGuest(t *testing.T, number string) guest {
	t.Helper()
	g := guest{remote{name: "guest " + number}}
	waitFor(t, g.name, func() bool {
		var err error
		g.client, err = rpc.Dial("tcp", net.JoinHostPort(controlHost(number), machinePort))
		return err == nil
	})
	t.Cleanup(func() { g.client.Close() })
	return g
}

func (g guest) shell(t *testing.T, script string) (output string) {
	t.Helper()
	check(t, try(g.remote, "Machine.Shell", script, &output))
	return output
}

// load gives the guest a transport of the kernel's RDS until the test ends. But
// rds_rdma stays, since unloading it can lock Linux 7 up: name a test that loads it
// TestKernel...RoCE, and the suite runs it after those that it would disturb.
func (g guest) load(t *testing.T, module string) {
	t.Helper()
	g.shell(t, "modprobe "+module)
	if module != "rds_rdma" {
		t.Cleanup(func() { g.shell(t, "rmmod "+module+"; "+unlessRDMAIsLoaded+"rmmod rds") })
	}
}

const unlessRDMAIsLoaded = "[ -d /sys/module/rds_rdma ] || "

// plugIn gives the guest an RDMA device until the test ends, or for as long as it has rds_rdma.
func (g guest) plugIn(t *testing.T) {
	t.Helper()
	g.shell(t, "soft-roce")
	t.Cleanup(func() { g.shell(t, unlessRDMAIsLoaded+"[ ! -d /sys/class/infiniband/rxe0 ] || rdma link delete rxe0") })
}

// layout is how two addresses relate.
type layout struct {
	name         string
	first        string // the lower address, with a verb for the subnet's number
	nearIsHigher bool
}

var (
	ipv4Lower       = layout{"IPv4/lower", "198.18.%d.1", false}
	ipv4Higher      = layout{"IPv4/higher", "198.18.%d.1", true}
	ipv6Lower       = layout{"IPv6/lower", "2001:db8:%x::1", false}
	ipv6Higher      = layout{"IPv6/higher", "2001:db8:%x::1", true}
	linkLocalLower  = layout{"LinkLocal/lower", "fe80::%x:1%%eth0", false}
	linkLocalHigher = layout{"LinkLocal/higher", "fe80::%x:1%%eth0", true}
)

// subnets counts the subnets used. Each test gets a new one, because a kernel
// never forgets a connection.
var subnets int

func addressCommand(verb string, addr netip.Addr) string {
	if addr.Is6() {
		return fmt.Sprintf("ip address %s %v/64 dev eth0", verb, addr.WithZone(""))
	}
	return fmt.Sprintf("ip address %s %v/24 dev eth0", verb, addr)
}

// site is an address of a guest.
type site struct {
	guest guest
	addr  netip.Addr
	seed  uint64
}

func newSites(t *testing.T, near, far guest, l layout) (site, site) {
	t.Helper()
	if subnets == 0 { // an earlier step on these guests has left an address in each subnet that it used
		subnets = strings.Count(near.shell(t, "ip -oneline address show dev eth0"), " inet")
	}
	subnets = subnets%255 + 1
	first := netip.MustParseAddr(fmt.Sprintf(l.first, subnets))
	seed := testnet.Seed(t)
	a, b := site{near, first, seed}, site{far, first.Next(), seed}
	if l.nearIsHigher {
		a.addr, b.addr = b.addr, a.addr
	}
	near.shell(t, addressCommand("replace", a.addr))
	far.shell(t, addressCommand("replace", b.addr))
	return a, b
}

// party is a running Party.
type party struct {
	remote
	site
	stack      Stack
	control    string
	gone       bool
	mayTimeOut bool
}

func (s site) start(t *testing.T, stack Stack) *party {
	t.Helper()
	p, err := s.tryStart(t, stack)
	check(t, err)
	return p
}

// tryStart returns the error of starting the stack.
func (s site) tryStart(t *testing.T, stack Stack) (*party, error) {
	t.Helper()
	p := &party{remote: remote{name: "gords at " + s.addr.String()}, site: s, stack: stack}
	if stack.Kernel {
		p.name = "the kernel at " + s.addr.String()
	}
	check(t, try(s.guest.remote, "Machine.Spawn", stack.LockedKiB, &p.control))
	var err error
	p.client, err = rpc.Dial("tcp", p.control)
	check(t, err)
	t.Cleanup(func() { p.kill(t) })
	if err := try(p.remote, "Party.Open", Setup{stack, s.addr, s.seed}, &None{}); err != nil {
		return nil, err
	}
	t.Cleanup(func() {
		// Recovery by timeout would hide a stall from every other check.
		if !p.gone && !p.mayTimeOut && p.state(t).Counters["conn_timed_out"] > 0 {
			t.Errorf("a link of %s fell silent", p.name)
		}
		if t.Failed() && !p.gone {
			p.describe(t)
		}
		p.close(t)
	})
	return p, nil
}

func (p *party) describe(t *testing.T) {
	t.Helper()
	state, progress := p.state(t), Progress{}
	check(t, try(p.remote, "Party.Progress", None{}, &progress))
	maps.DeleteFunc(state.Counters, func(_ string, value uint64) bool { return value == 0 })
	t.Logf("%s: sent up to %d, received %d, %+v", p.name, progress.Next, len(progress.Arrived[mainPort]), state)
}

func (p *party) close(t *testing.T) {
	t.Helper()
	if !p.gone {
		p.gone = true
		order(t, p, "Close", None{})
	}
}

func (p *party) kill(t *testing.T) {
	t.Helper()
	p.gone = true
	p.client.Close()
	check(t, try(p.guest.remote, "Machine.Kill", p.control, &None{}))
}

// order makes a call that has no result.
func order[In any](t *testing.T, p *party, method string, in In) {
	t.Helper()
	check(t, try(p.remote, "Party."+method, in, &None{}))
}

func (p *party) state(t *testing.T) (state rds.NodeState) {
	t.Helper()
	check(t, try(p.remote, "Party.State", None{}, &state))
	return state
}

// connection returns a gords party's only connection, if it has one yet.
func (p *party) connection(t *testing.T) rds.ConnectionState {
	t.Helper()
	if all := p.state(t).Connections; len(all) > 0 {
		return all[0]
	}
	return rds.ConnectionState{}
}

// awaitLink waits until a gords party has a link of that transport.
func (p *party) awaitLink(t *testing.T, transport rds.Transport) (c rds.ConnectionState) {
	t.Helper()
	waitFor(t, fmt.Sprintf("%s to have a link over %s", p.name, transport), func() bool {
		c = p.connection(t)
		return c.State == "up" && c.Transport == string(transport)
	})
	return c
}

func requireMention(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q is missing from: %s", word, text)
		}
	}
}
