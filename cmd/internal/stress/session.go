//go:build linux && !gords_portable

package stress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/stack"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
)

const (
	// farewellTimeout bounds the wait for the peer to stop too.
	farewellTimeout = 5 * time.Second
	// datagramOverhead is what gords charges a datagram beside its payload.
	datagramOverhead = 48
	defaultRegions   = 2048
)

// The last byte on the control connection says how a side's run went. The C tool sends none.
const goodbye, goodbyeUnanswered = 0, 1

var errUnanswered = errors.New("the link died or lost datagrams")

var errAborted = errors.New("left the run because of --abort-after")

// session is one side of a run, from the binding of its sockets on.
type session struct {
	*Config
	control controlConn
	active  bool
	stack   stack.Stack
	load    *load
	tasks   []*task

	// failed takes the errors of tasks.
	failed chan error
	// peerStopped closes when the control connection ends. Then orderly tells
	// whether the peer said goodbye, and peerUnanswered whether it had waited in vain.
	peerStopped             chan struct{}
	orderly, peerUnanswered bool

	reporter reporter
	// whole includes the warm-up, and measured does not.
	whole, measured tally
	elapsed         time.Duration
	// heardAt is when the tasks were last found to have got what they wait for.
	heardAt time.Duration
	cpu     cpuTimes
	keys    keyOMeter
}

func openSession(c *Config, control controlConn, active bool) (*session, error) {
	if c.Async && c.Node.Transport == stack.TransportKernel {
		return nil, errors.New("--async on the kernel's RDS needs an Oracle kernel and the C tool; leave it out, or use gords")
	}
	if c.Mode >= ModeFetchAdd && c.Node.Transport == stack.TransportKernel {
		return nil, fmt.Errorf("-M %d needs gords on both sides; choose another --transport", c.Mode)
	}
	if c.LinkPort != 0 && c.Node.Transport == stack.TransportKernel {
		return nil, stack.ErrKernelLinkPort
	}
	l := &load{
		Options: &c.Options, requesting: active || !c.OneWay, epoch: time.Now(), outlier: c.Outlier,
		local: rds.Addr{IP: c.Passive, Port: c.Port + 1, Node: c.LinkPort}, remote: rds.Addr{IP: c.Active, Port: c.Port + 1},
		log: log.New(c.Stderr, "", 0),
	}
	if active {
		l.local, l.remote = l.remote, l.local
	}
	if c.Verify {
		l.pattern = payloadPattern(int(max(c.RequestSize, c.AckSize)))
	}
	if c.RDMASize > 0 || c.atomics() {
		// Keys that await a lazy flush count too.
		c.Node.MaxRegions = max(defaultRegions, 2*c.slots())
	}
	opened, err := stack.Open(address.Node{IP: cmp.Or(c.wildcard, l.local.IP), ID: l.local.Node}, c.Node)
	if err != nil {
		return nil, err
	}
	s := &session{
		Config: c, control: control, active: active, stack: opened, load: l,
		failed: make(chan error, c.Tasks), peerStopped: make(chan struct{}), reporter: reporter{Config: c},
	}
	if err := s.bind(); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *session) bind() error {
	if err := s.load.allocateWord(); err != nil {
		return err
	}
	inFlight := int(s.Tasks) * int(s.Depth) * int(s.RequestSize+s.AckSize+2*datagramOverhead)
	settings := stack.Settings{TOS: s.TOS, Buffer: min(2*inFlight, 256<<20), CongestionMonitor: s.CongestionMonitor}
	for i := range s.Tasks {
		socket, err := s.stack.Listen(s.load.local.Port+i, settings)
		if err != nil {
			return err
		}
		t, err := newTask(s.load, socket, i)
		s.tasks = append(s.tasks, t)
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *session) close() {
	for _, t := range s.tasks {
		t.close()
	}
	s.stack.Close()
	if s.load.word != nil {
		_ = rds.Free(s.load.word) // fails only for memory that is not from Alloc
	}
}

// run does everything that follows the handshake.
func (s *session) run(ctx context.Context) error {
	go func() {
		var last [1]byte
		n, _ := s.control.Read(last[:])
		s.orderly, s.peerUnanswered = n > 0, last[0] == goodbyeUnanswered
		close(s.peerStopped)
	}()
	if s.pace.delay > 0 {
		fmt.Fprintf(s.progress(), "negotiated options, tasks will start in %v seconds\n", s.pace.delay.Seconds())
	}
	// A ping brings the link up during the delay. Linux reorders datagrams that
	// are sent before it knows how many TCP paths there are. If the ping fails,
	// so will the tasks, and they report it.
	_, _ = s.tasks[0].socket.SendBatch(ctx, []rds.Message{{Addr: rds.Addr{IP: s.load.remote.IP, Node: s.load.remote.Node}, Flags: rds.DontWait}})

	var running sync.WaitGroup
	taskCtx, endTasks := context.WithCancel(context.Background())
	for _, t := range s.tasks {
		running.Go(func() {
			if sleep(taskCtx, s.pace.delay) {
				s.failed <- t.run(taskCtx)
			}
		})
	}
	err := s.withPriority(func() error { return s.measure(ctx) })
	if err == nil {
		err = s.awaitAnswers()
	}
	s.load.stopping.Store(true)
	if err == nil {
		s.sayGoodbye(goodbye)
	} else if errors.Is(err, errUnanswered) {
		s.sayGoodbye(goodbyeUnanswered)
	}
	s.control.Close()
	<-s.peerStopped
	if err == nil && s.peerUnanswered {
		err = fmt.Errorf("%w: the peer got no answers from this side", errUnanswered)
	}
	endTasks()
	running.Wait()
	close(s.failed)
	for failure := range s.failed {
		err = cmp.Or(err, failure)
	}
	if s.CancelSentTo {
		err = cmp.Or(err, s.cancelAll())
	}
	if errors.Is(err, errAborted) {
		return err
	}
	return s.finish(err)
}

// withPriority calls f, under -R on a real-time thread that ends with it.
func (s *session) withPriority(f func() error) error {
	if !s.RealTime {
		return f()
	}
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if err := unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_RR, Priority: 1}, 0); err != nil {
			s.load.log.Printf("going on without -R, which needs CAP_SYS_NICE: %v", err)
		}
		done <- f()
	}()
	return <-done
}

// measure prints a row for each interval until the run is over.
func (s *session) measure(ctx context.Context) error {
	fmt.Fprint(s.progress(), "Starting up")
	over, err := false, error(nil)
	for i := 0; i < 4 && !over; i++ {
		over, err = s.wait(ctx, time.Now().Add((s.pace.delay+s.pace.warmUp)/4))
		fmt.Fprint(s.progress(), ".")
	}
	fmt.Fprintln(s.progress())
	s.reporter.heading(s.counters())
	s.collect()

	start, startCPU := time.Now(), readCPUTimes()
	for n := uint32(1); !over; n++ {
		over, err = s.wait(ctx, start.Add(time.Duration(n)*s.pace.second))
		interval, elapsed, cpu := s.collect(), time.Since(start), readCPUTimes().since(startCPU)
		if !over {
			res := s.reporter.result("interval", interval, elapsed-s.elapsed, cpu.since(s.cpu))
			s.reporter.interval(&res, cpu.since(s.cpu), s.counters())
		}
		s.measured.add(interval)
		s.elapsed, s.cpu = elapsed, cpu
		if !over && n == s.AbortAfter {
			return errAborted
		}
		if !over && s.wildcard.IsValid() && s.load.now()-s.heardAt > hostTimeout {
			return fmt.Errorf("%w: nothing has come for %v", errUnanswered, hostTimeout)
		}
		over = over || s.active && n == s.Seconds
	}
	return err
}

// wait waits for a moment, or reports that the run is over before it.
func (s *session) wait(ctx context.Context, until time.Time) (over bool, err error) {
	select {
	case <-time.After(time.Until(until)):
		return false, nil
	case <-ctx.Done():
		return true, nil
	case err := <-s.failed:
		return true, err
	case <-s.peerStopped:
	}
	if s.orderly && s.active && !s.peerUnanswered {
		s.load.log.Print("the passive side was interrupted")
	}
	// An active C tool ends a run without a goodbye. Its clock started a little
	// before or after ours, so the last second is not held against it.
	due := s.pace.delay + s.pace.warmUp + (time.Duration(s.Seconds)-1)*s.pace.second
	if s.orderly || !s.active && s.Seconds > 0 && s.load.now() >= due {
		return true, nil
	}
	return true, fmt.Errorf("the peer at %v died or failed before the end of the run; see its output", s.load.remote.IP)
}

// awaitAnswers stops new requests, and waits for the answers to the rest. A peer that
// has ended the run owes none, unless it had long been silent by then.
func (s *session) awaitAnswers() error {
	s.load.ending.Store(true)
	for began := s.load.now(); ; time.Sleep(s.pace.drain / 10) {
		s.collect()
		now, open := s.load.now(), s.whole.sent-min(s.whole.acked, s.whole.sent)
		silence, stopped := now-max(s.heardAt, s.pace.delay), false
		select {
		case err := <-s.failed:
			return err
		case <-s.peerStopped:
			stopped = true
		default:
		}
		switch long := silence > s.pace.patience; {
		case long && !s.load.requesting:
			return fmt.Errorf("%w: no request has come for %v", errUnanswered, silence.Round(time.Second))
		case open == 0 || stopped && !long:
			return nil
		case long && (stopped || now-began > s.pace.second): // this process may just have been resumed
			return fmt.Errorf("%w: no answer has come for %v, with %d of the requests still open", errUnanswered, silence.Round(time.Second), open)
		}
	}
}

// collect returns what the tasks have done since the last call.
func (s *session) collect() *tally {
	var sum tally
	var keys []issuedKey
	for _, t := range s.tasks {
		keys = t.meter.drain(&sum, keys)
	}
	if sum.acked > 0 || sum.received > 0 && !s.load.requesting {
		s.heardAt = s.load.now()
	}
	s.whole.add(&sum)
	s.keys.add(keys)
	return &sum
}

func (s *session) counters() map[string]uint64 {
	if !s.ShowPerfdata {
		return nil
	}
	state, _ := s.stack.State() // finish reports a stack that does not answer
	return state.Counters
}

// sayGoodbye returns when the peer has stopped too, and what was on its way has
// had time to arrive and be checked.
func (s *session) sayGoodbye(how byte) {
	// A peer that is gone needs no goodbye.
	_, _ = s.control.Write([]byte{how})
	_ = s.control.CloseWrite()
	select {
	case <-s.peerStopped:
	case <-time.After(farewellTimeout):
	}
	time.Sleep(s.pace.drain)
}

func (s *session) cancelAll() error {
	for _, t := range s.tasks {
		for i := range t.peers {
			to, start := t.peers[i].addr, time.Now()
			if err := t.socket.CancelSentTo(to); err != nil {
				return err
			}
			fmt.Fprintf(s.progress(), "RDS_CANCEL_SENT_TO(%v)[%d] took %d msec\n", to, os.Getpid(), time.Since(start).Milliseconds())
		}
	}
	return nil
}

// finish checks what the run left behind, and prints its summary.
func (s *session) finish(err error) error {
	s.collect()
	for _, t := range s.tasks {
		err = cmp.Or(err, t.freeRegions())
	}
	state, stateErr := s.stack.State()
	err = cmp.Or(err, stateErr)
	link := state.Link(s.load.remote.IP, s.TOS)
	cause, unanswered := cmp.Or(link.Problem, "no cause is known"), errors.Is(err, errUnanswered)
	if s.whole.received+s.whole.acked == 0 && (unanswered || err == nil && s.elapsed >= s.pace.second) {
		err = fmt.Errorf("nothing came from %v over RDS (%s); check that both sides have the same --transport and "+
			"--node-port, and that no firewall is between them", s.load.remote.IP, cause)
	} else if unanswered {
		err = fmt.Errorf("%w (%s); check the network to %v", err, cause, s.load.remote.IP)
	}

	res := s.reporter.result("summary", &s.measured, s.elapsed, s.cpu)
	res.Transport = link.Transport
	if s.RDMASize > 0 && state.Regions != nil {
		// The sockets are still open, so this counts what the stack failed to free.
		alive := 0
		for _, t := range s.tasks {
			alive += state.Regions[t.port]
		}
		res.RegionsAlive = &alive
		if alive > 0 {
			err = cmp.Or(err, fmt.Errorf("%d memory regions outlived their requests, which is a fault in this side or its peer", alive))
		}
	}
	if s.atomics() {
		res.Additions, err = new(s.load.additions.done.Load()), cmp.Or(err, s.load.additions.check())
	}
	if s.KeyOMeter {
		res.Keys = &s.keys
	}
	if s.ShowHistogram {
		res.Histogram = s.whole.rows[:]
	}
	if err != nil {
		res.Error = err.Error()
	}
	s.reporter.summary(&res)
	return err
}
