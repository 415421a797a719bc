//go:build linux && !gords_portable

// Package ping is the prober behind rds-ping.
//
// A probe is an empty datagram to port 0, which the peer's RDS stack answers.
// It has no payload to match a reply by, so each socket has one probe at a time.
package ping

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"time"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/cmd/internal/stack"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/rds"
)

// Config describes a series of probes.
type Config struct {
	// Source, if it is the zero value, is that of the route to Destination.
	Source, Destination address.Node
	// Count is the number of probes, or 0 for no end.
	Count uint64
	// Interval is the gap between probes, and the wait for the last reply.
	Interval time.Duration
	Sockets  int
	TOS      uint8
	Node     rds.Config
	Stdout   io.Writer
}

// prober is one socket and its latest probe.
type prober struct {
	socket  stack.Socket
	number  uint64
	sentAt  time.Time
	waiting bool
	sendErr error // of the last probe
}

// reply is a datagram or an error that a prober's socket received.
type reply struct {
	prober *prober
	from   netip.Addr
	at     time.Time
	err    error
}

// Run sends probes and prints the replies, until the count is reached or ctx
// ends. It is an error if there was no reply, or if replies have ceased.
func Run(ctx context.Context, c Config) (err error) {
	if !c.Source.IP.IsValid() {
		if c.Source.IP, err = hostaddr.Source(c.Destination.IP); err != nil {
			return fmt.Errorf("no local address leads to %v (name one with -I): %w", c.Destination, err)
		}
	}
	if c.Node.Transport == stack.TransportKernel && c.Destination.ID != 0 {
		return stack.ErrKernelLinkPort
	}
	if !c.Source.IP.IsUnspecified() && c.Source.IP.Is6() != c.Destination.IP.Is6() {
		return fmt.Errorf("%v and %v are of different families; give -I an address like the destination's", c.Source, c.Destination)
	}
	s, err := stack.Open(c.Source, c.Node)
	if err != nil {
		return err
	}
	defer s.Close()

	var receiving sync.WaitGroup
	defer receiving.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if c.Count > 0 {
		c.Sockets = int(min(uint64(c.Sockets), c.Count))
	}
	probers, replies := make([]prober, c.Sockets), make(chan reply)
	for i := range probers {
		p := &probers[i]
		if p.socket, err = s.Listen(0, stack.Settings{TOS: c.TOS}); err != nil {
			return err
		}
		defer p.socket.Close()
		receiving.Go(func() { p.receive(ctx, replies) })
	}
	answered, err := c.probe(ctx, probers, replies)
	failed := c.firstFailed(probers)
	if err != nil || answered > 0 && failed == nil {
		return err
	}
	problem := fmt.Sprintf("no reply from %v", c.Destination)
	if answered > 0 {
		problem += fmt.Sprintf(" to probe %d", failed.number)
	}
	if failed != nil && failed.sendErr != nil {
		return fmt.Errorf("%s, because a probe could not be sent: %w", problem, failed.sendErr)
	}
	state, _ := s.State() // it only adds the cause
	return fmt.Errorf("%s (%s); check that a node or the kernel's RDS runs there, or wait longer with -i",
		problem, cmp.Or(state.Link(c.Destination.IP, c.TOS).Problem, "no cause is known"))
}

// overdue is how long a peer that has answered before may take for a reply.
func (c *Config) overdue() time.Duration { return max(c.Interval, time.Second) }

// firstFailed returns the prober with the earliest probe that was not sent, or whose
// reply is overdue. It returns nil if there is none.
func (c *Config) firstFailed(probers []prober) (first *prober) {
	for i := range probers {
		p := &probers[i]
		failed := p.sendErr != nil || p.waiting && time.Since(p.sentAt) >= c.overdue()
		if failed && (first == nil || p.number < first.number) {
			first = p
		}
	}
	return first
}

func (p *prober) receive(ctx context.Context, replies chan<- reply) {
	for batch := make([]rds.Message, 1); ; {
		n, err := p.socket.RecvBatch(ctx, batch)
		if n == 0 && err == nil {
			continue
		}
		select {
		case replies <- reply{p, batch[0].Addr.IP, time.Now(), err}:
		case <-ctx.Done():
			return
		}
		if err != nil {
			return
		}
	}
}

// probe returns how many probes were answered.
func (c *Config) probe(ctx context.Context, probers []prober, replies <-chan reply) (answered uint64, err error) {
	var sent uint64
	// due is set while a probe waits for a socket whose last one has been answered.
	due, latest := true, &probers[0]
	timer := time.NewTimer(c.patience(false))
	defer timer.Stop()
	for c.Count == 0 || answered < c.Count {
		if p := nextFree(probers); due && p != nil {
			sent++
			c.send(ctx, p, sent)
			due, latest = false, p
			timer.Reset(c.patience(sent == c.Count))
		}
		select {
		case <-ctx.Done():
			return answered, nil
		case <-timer.C:
			left := c.overdue() - time.Since(latest.sentAt)
			switch {
			case sent == c.Count && answered > 0 && left > 0: // a short interval does not make a reply late
				timer.Reset(left)
			case sent == c.Count || c.Count > 0 && due:
				return answered, nil
			default:
				due = true
				timer.Reset(c.overdue())
			}
		case r := <-replies:
			if r.err != nil {
				if ctx.Err() != nil {
					return answered, nil
				}
				fmt.Fprintf(c.Stdout, " %3d: ERROR: %s\n", r.prober.number, cli.Describe(r.err))
				return answered, r.err
			}
			if c.print(r) {
				answered++
			}
		}
	}
	return answered, nil
}

// nextFree returns the prober whose turn it is, or nil if all wait for replies. One whose
// probe was lost, as in a restart of the peer, must not hold up the others.
func nextFree(probers []prober) (next *prober) {
	for i := range probers {
		if p := &probers[i]; !p.waiting && (next == nil || p.number < next.number) {
			next = p
		}
	}
	return next
}

// patience returns how long to wait after a probe. An interval of zero is no
// timeout that the last probe could meet, so it gets a second.
func (c *Config) patience(last bool) time.Duration {
	if last && c.Interval == 0 {
		return time.Second
	}
	return c.Interval
}

func (c *Config) send(ctx context.Context, p *prober, number uint64) {
	p.number, p.sentAt = number, time.Now()
	_, err := p.socket.SendBatch(ctx, []rds.Message{{Addr: rds.Addr{IP: c.Destination.IP, Node: c.Destination.ID}, Flags: rds.DontWait}})
	p.waiting, p.sendErr = err == nil, nil
	if err != nil && ctx.Err() == nil { // an interrupt is no error
		p.sendErr = err
		fmt.Fprintf(c.Stdout, " %3d: ERROR: %s\n", number, cli.Describe(err))
	}
}

// print shows a reply, and reports whether it is its probe's first.
func (c *Config) print(r reply) bool {
	p := r.prober
	line := fmt.Sprintf(" %3d: %d usec", p.number, r.at.Sub(p.sentAt).Microseconds())
	if r.from.WithZone("") != c.Destination.IP.WithZone("") {
		line += fmt.Sprintf(" (%v)", r.from)
	}
	first := p.waiting
	p.waiting = false
	if !first {
		line += " DUP!"
	}
	fmt.Fprintln(c.Stdout, line)
	return first
}
