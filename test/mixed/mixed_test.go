//go:build linux && !gords_portable

package mixed

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testdaemon"
	"github.com/gords/gords/test/testnet"
)

var faultCount = flag.Int("faults", 12, "how many faults each cluster goes through")

// memberEnv holds the order of a process that plays a member.
const memberEnv = "GORDS_MIXED_MEMBER"

func TestMain(m *testing.M) {
	if text := os.Getenv(memberEnv); text != "" {
		runMember(text)
	}
	goleak.VerifyTestMain(m)
}

func TestFeaturesTogetherThroughFaults(t *testing.T) {
	seed, rdsd := testnet.Seed(t), testdaemon.Build(t)
	for stream, name := range []string{"plain", "TLS"} {
		t.Run(name, func(t *testing.T) {
			startCluster(t, rdsd, rand.New(rand.NewPCG(seed, uint64(stream))), name == "TLS", false).goThroughFaults()
		})
	}
}

func TestWildcardsAndLinkPortsThroughFaults(t *testing.T) {
	if testnet.Isolated(t) {
		startCluster(t, testdaemon.Build(t), testnet.Rand(t), true, true).goThroughFaults()
	}
}

func (c *cluster) goThroughFaults() {
	c.awaitEverything()
	for round := 0; round < *faultCount && !c.t.Failed(); round += len(faults) {
		for _, i := range c.random.Perm(len(faults)) {
			c.ledger.note(faults[i].name)
			faults[i].cause(c)
			c.awaitSomeWork()
		}
		c.awaitEverything()
	}
}

var faults = []struct {
	name  string
	cause func(*cluster)
}{
	{"reset links", (*cluster).resetLinks},
	{"stop a program", func(c *cluster) { c.pause(c.someProcess().signal) }},
	{"kill a program", (*cluster).replaceProcess},
	{"stop rdsd", func(c *cluster) { c.pause(c.daemon.Signal) }},
	{"restart rdsd", func(c *cluster) { c.daemon.Restart(syscall.SIGTERM) }},
	{"kill rdsd", func(c *cluster) { c.daemon.Restart(syscall.SIGKILL) }},
}

// A cluster has two members with nodes of their own, two that share an rdsd, and a client.
type cluster struct {
	t         *testing.T
	random    *rand.Rand
	daemon    *testdaemon.Daemon
	order     order
	processes []*process
	ledger    *ledger
}

func startCluster(t *testing.T, rdsd string, random *rand.Rand, secure, wildcards bool) *cluster {
	ips := testnet.Addrs(t, 3)
	random.Shuffle(len(ips), func(i, j int) { ips[i], ips[j] = ips[j], ips[i] })
	c := &cluster{t: t, random: random, ledger: newLedger(t)}
	c.order.Seats = []seat{
		{IP: ips[0], FirstPort: 100},
		{IP: ips[1], FirstPort: 100},
		{IP: ips[2], FirstPort: 100, Attached: true},
		{IP: ips[2], FirstPort: 200, Attached: true},
		{IP: netip.MustParseAddr("127.0.0.1"), Client: true},
	}
	ips = append(ips, c.order.Seats[4].IP) // which the routes choose
	if wildcards {                         // the last member binds one address of an rdsd that has all
		for i, linkPort := range []rds.NodeID{20001, 20002, 20003, 20003} {
			c.order.Seats[i].LinkPort, c.order.Seats[i].Wildcard = linkPort, i%2 == 0
		}
	}
	var flags []string
	if secure {
		c.order.Certificate, c.order.Key, c.order.Authority = testcert.New(t).Files(ips...)
		flags = []string{"--tls-cert", c.order.Certificate, "--tls-key", c.order.Key, "--tls-ca", c.order.Authority}
	}
	c.daemon = testdaemon.StartAt(t, rdsd, c.order.Seats[2].local(), flags...)
	t.Cleanup(func() {
		for _, p := range c.processes {
			p.kill()
		}
	})
	for self := range c.order.Seats {
		c.processes = append(c.processes, c.start(self))
	}
	return c
}

type process struct {
	cmd      *exec.Cmd
	commands io.Writer
	reader   sync.WaitGroup
}

func (c *cluster) start(self int) *process {
	o := c.order
	o.Self, o.Seed = self, c.random.Uint64()
	text, _ := json.Marshal(o) // it has only plain fields
	p := &process{cmd: exec.Command(os.Args[0])}
	p.cmd.Env = append(os.Environ(), memberEnv+"="+string(text))
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	p.commands, _ = p.cmd.StdinPipe() // nothing else has set them
	output, _ := p.cmd.StdoutPipe()
	p.cmd.Stderr = p.cmd.Stdout
	if err := p.cmd.Start(); err != nil {
		c.t.Fatal(err)
	}
	p.reader.Go(func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			c.ledger.record(self, lines.Text())
		}
	})
	return p
}

func (p *process) signal(signal syscall.Signal) {
	_ = p.cmd.Process.Signal(signal) // the ledger has heard why it has ended
}

func (p *process) kill() {
	p.signal(syscall.SIGKILL)
	p.reader.Wait()
	_ = p.cmd.Wait() // the signal is its status
}

func (c *cluster) someProcess() *process { return c.processes[c.random.IntN(len(c.processes))] }

func (c *cluster) resetLinks() {
	for range 5 {
		fmt.Fprintln(c.someProcess().commands, "reset")
		c.awaitSomeWork()
	}
}

// pause stops a process, which must not keep the others from their work.
func (c *cluster) pause(signal func(syscall.Signal)) {
	signal(syscall.SIGSTOP)
	defer signal(syscall.SIGCONT)
	c.awaitSomeWork()
}

func (c *cluster) replaceProcess() {
	self := c.random.IntN(len(c.processes))
	c.processes[self].kill()
	c.awaitSomeWork()
	c.processes[self] = c.start(self)
}

func (c *cluster) awaitSomeWork() {
	c.ledger.forgetSuccesses()
	testnet.WaitFor(c.t, "some work to succeed", func() bool { return c.t.Failed() || c.ledger.successCount() >= 60 })
}

// awaitEverything returns when each member has done each kind of work with each other.
func (c *cluster) awaitEverything() {
	c.ledger.forgetSuccesses()
	for self := range c.processes {
		for peer := range c.processes {
			for _, w := range workloads {
				what := fmt.Sprintf("%s of member %d with member %d", w.name, self, peer)
				testnet.WaitFor(c.t, what, func() bool {
					return self == peer || c.order.Seats[peer].Client || c.t.Failed() || c.ledger.succeeded(work{self, fmt.Sprint(w.name, " ", peer)})
				})
			}
		}
	}
}

type work struct {
	member int
	what   string
}

// A ledger checks what no member can see alone, and keeps the history for a failure.
type ledger struct {
	t         *testing.T
	mu        sync.Mutex
	successes map[work]int
	calls     map[string]string // by id: whether it ran, or was said not to
	history   []string
}

func newLedger(t *testing.T) *ledger {
	l := &ledger{t: t, successes: map[work]int{}, calls: map[string]string{}}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the last faults and errors:\n%s", strings.Join(l.history[max(0, len(l.history)-80):], "\n"))
		}
	})
	return l
}

func (l *ledger) note(line string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.history = append(l.history, line)
}

func (l *ledger) record(member int, line string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch event, rest, _ := strings.Cut(line, " "); event {
	case eventSucceeded:
		l.successes[work{member, rest}]++
	case eventFailed:
		l.history = append(l.history, fmt.Sprintf("member %d: %s", member, line))
	case eventRan, eventNotRun:
		if earlier, seen := l.calls[rest]; seen {
			l.t.Errorf("call %s: %s, and then %s", rest, earlier, event)
		}
		l.calls[rest] = event
	default: // a violation, a panic or a data race
		l.t.Errorf("member %d: %s", member, line)
	}
}

func (l *ledger) forgetSuccesses() {
	l.mu.Lock()
	defer l.mu.Unlock()
	clear(l.successes)
}

func (l *ledger) successCount() (total int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, count := range l.successes {
		total += count
	}
	return total
}

func (l *ledger) succeeded(w work) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.successes[w] > 0
}
