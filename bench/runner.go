package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"time"
)

// runner starts the processes of trials.
type runner struct {
	programs string // a folder
	time     time.Duration
	networks map[condition]*network
}

// available returns the chosen trials whose peer is installed, and names the
// peers that are not.
func (r *runner) available(ctx context.Context, only *regexp.Regexp, withBase bool) []trial {
	var chosen []trial
	for _, t := range allTrials() {
		if t.Work == stress || !only.MatchString(t.name()) {
			continue
		}
		switch err := r.prepare(ctx, t); {
		case err != nil:
			fmt.Fprintf(os.Stderr, "%s is left out: %v\n", t.name(), err)
		case withBase && t.hasBase():
			chosen = append(chosen, t, t.atBase())
		default:
			chosen = append(chosen, t)
		}
	}
	return chosen
}

// prepare builds a trial's peer, or says what the machine lacks for it.
func (r *runner) prepare(ctx context.Context, t trial) error {
	c, inC := cPeers[t.Peer]
	switch {
	case inC:
		return c.build(ctx, r.programs)
	case t.Peer == ucx || t.Peer == ucxShared:
		return findUCX()
	case t.Condition.hosts() > 0:
		return checkNamespaces()
	}
	return nil
}

func (r *runner) close() {
	for _, n := range r.networks {
		n.close()
	}
}

// measure runs one trial on addresses of its own.
func (r *runner) measure(ctx context.Context, t trial) (sample, error) {
	j := job{Trial: t, Time: r.time}
	j.Server = netip.AddrFrom4([4]byte{127, byte(1 + rand.IntN(254)), byte(rand.IntN(256)), 1})
	if t.Condition.hosts() > 0 {
		if err := r.prepareNetwork(ctx, t.Condition); err != nil {
			return sample{}, err
		}
		j.Server = hostAddress(0)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute+20*r.time)
	defer cancel()
	switch {
	case t.Peer == ucx || t.Peer == ucxShared:
		return measureUCX(ctx, j)
	case t.Work == incast:
		return r.measureIncast(ctx, j)
	case t.Peer == gordsTLS || t.Peer == plainTLS:
		if err := j.makeCertificate(); err != nil {
			return sample{}, err
		}
	case t.needsDaemon():
		stop, err := r.startDaemon(ctx, j)
		if err != nil {
			return sample{}, err
		}
		defer stop()
	}
	switch t.Work {
	case longRun:
		j.Time *= 10
	case openLoop:
		j.Time = max(j.Time, leastRequests*time.Second/time.Duration(t.Load))
	}

	server, err := r.start(ctx, j, roleServer)
	if err != nil {
		return sample{}, err
	}
	defer server.stop()
	client, err := r.start(ctx, j, roleClient)
	if err != nil {
		return sample{}, err
	}
	defer client.stop()
	s, err := client.result()
	if err != nil {
		return s, err
	}
	other, err := server.result()
	s.Allocations = (s.Allocations + other.Allocations) / float64(max(s.Count, 1))
	s.PeakMemory += other.PeakMemory
	s.CoreShare, s.PeerMemory = other.CoreShare, max(s.PeerMemory, other.PeerMemory)
	s.CPU = other.CPU / float64(max(s.Count, 1))
	return s, err
}

// process is one side of a trial. It prints a line when it is ready, and one
// with its sample when it is done. It exits when its input ends. The senders of an
// incast begin at the first byte of their input.
type process struct {
	cmd    *exec.Cmd
	input  io.WriteCloser
	output *bufio.Reader
	errors bytes.Buffer
}

func (r *runner) start(ctx context.Context, j job, as role) (*process, error) {
	if j.Role = as; as == roleClient {
		j.Host = max(j.Host, 1)
	}
	p := &process{}
	if c, ok := cPeers[j.Trial.Peer]; ok {
		p.cmd = c.command(ctx, r.programs, j)
	} else {
		encoded, err := json.Marshal(j)
		if err != nil {
			return nil, err
		}
		p.cmd = r.command(ctx, j, r.program(j.Trial, "bench"))
		if as == roleRelay {
			p.cmd.SysProcAttr = inNewNamespace
		}
		p.cmd.Env = append(os.Environ(), jobEnv+"="+string(encoded))
		if j.Trial.Condition == oneThread {
			p.cmd.Env = append(p.cmd.Env, string(oneThread))
		}
	}
	p.cmd.Stderr = &p.errors
	input, inputErr := p.cmd.StdinPipe()
	output, outputErr := p.cmd.StdoutPipe()
	if err := errors.Join(inputErr, outputErr, p.cmd.Start()); err != nil {
		return nil, err
	}
	p.input, p.output = input, bufio.NewReader(output)
	_, err := p.line()
	return p, err
}

func (p *process) line() ([]byte, error) {
	line, err := p.output.ReadBytes('\n')
	if err != nil {
		p.stop()
		return nil, fmt.Errorf("a process ended early (%v): %s", p.cmd.ProcessState, &p.errors)
	}
	return line, nil
}

func (p *process) result() (s sample, err error) {
	line, err := p.line()
	if err != nil {
		return s, err
	}
	return s, json.Unmarshal(line, &s)
}

func (p *process) stop() {
	_ = p.input.Close()
	_ = p.cmd.Wait() // its sample is all that counts
}
