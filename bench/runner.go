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
	"runtime"
	"time"
)

// runner starts the processes of trials.
type runner struct {
	scratch    string
	time       time.Duration
	zeroMQPath string
}

// available returns the chosen trials whose peer is installed, and names the
// peers that are not.
func (r *runner) available(ctx context.Context, only *regexp.Regexp) []trial {
	missing := map[peer]error{zeroMQ: r.buildZeroMQ(ctx), ucx: findUCX()}
	for p, err := range missing {
		if err != nil {
			fmt.Fprintf(os.Stderr, "%s is left out: %v\n", p, err)
		}
	}
	var chosen []trial
	for _, t := range allTrials() {
		if t.Work != stress && missing[t.Peer] == nil && only.MatchString(t.name()) {
			chosen = append(chosen, t)
		}
	}
	return chosen
}

// measure runs one trial on addresses of its own.
func (r *runner) measure(ctx context.Context, t trial) (sample, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute+20*r.time)
	defer cancel()
	j := job{Trial: t, Time: r.time}
	j.Server = netip.AddrFrom4([4]byte{127, byte(1 + rand.IntN(254)), byte(rand.IntN(256)), 1})
	if t.Peer == ucx {
		return measureUCX(ctx, j)
	}
	if t.Work == longRun {
		j.Time *= 10
	}
	if t.Condition == busyCores {
		for range runtime.NumCPU() {
			hog, err := r.start(ctx, j, roleHog)
			if err != nil {
				return sample{}, err
			}
			defer hog.stop()
		}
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
	s.CoreShare, s.PeerMemory = other.CoreShare, other.PeerMemory
	return s, err
}

// process is one side of a trial. It prints a line when it is ready, and one
// with its sample when it is done. It exits when its input ends.
type process struct {
	cmd    *exec.Cmd
	input  io.Closer
	output *bufio.Reader
	errors bytes.Buffer
}

func (r *runner) start(ctx context.Context, j job, as role) (*process, error) {
	j.Role = as
	p := &process{}
	if j.Trial.Peer == zeroMQ {
		p.cmd = r.zeroMQCommand(ctx, j)
	} else {
		encoded, err := json.Marshal(j)
		if err != nil {
			return nil, err
		}
		p.cmd = exec.CommandContext(ctx, "/proc/self/exe")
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
