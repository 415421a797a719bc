package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

const ucxTool = "ucx_perftest"

// ucxSettings keep UCX on TCP over loopback, with what was found to suit the trial
// best: large segments and no rendezvous, and Nagle's algorithm for streams of
// smaller messages, which UCX does not coalesce by itself.
func ucxSettings(t trial) []string {
	if t.Peer == ucxShared {
		return []string{"UCX_TLS=posix"}
	}
	settings := []string{
		"UCX_TLS=tcp", "UCX_NET_DEVICES=lo", "UCX_TCP_TX_SEG_SIZE=256k", "UCX_TCP_RX_SEG_SIZE=256k", "UCX_RNDV_THRESH=inf",
	}
	if t.Work == oneWay && t.Size < large {
		settings = append(settings, "UCX_TCP_NODELAY=n")
	}
	return settings
}

func findUCX() error {
	if _, err := exec.LookPath(ucxTool); err != nil {
		return fmt.Errorf("it needs Debian's ucx-utils (%w)", err)
	}
	return nil
}

// measureUCX runs UCX's own benchmark. That counts iterations, not time, so the
// count is set for a rough guess of what one takes.
func measureUCX(ctx context.Context, j job) (sample, error) {
	test, guess := "tag_bw", 3*time.Microsecond+time.Duration(j.Trial.Size/8)
	if j.Trial.Work == roundTrip {
		test, guess = "tag_lat", 8*time.Microsecond
	}
	if j.Trial.Peer == ucxShared {
		guess = time.Microsecond
	}
	controlPort := strconv.Itoa(20000 + rand.IntN(10000))
	command := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, ucxTool, append(args, "-p", controlPort)...)
		cmd.Env = append(ucxSettings(j.Trial), os.Environ()...) // the user's settings win
		return cmd
	}
	server := command()
	if err := server.Start(); err != nil {
		return sample{}, err
	}
	defer func() { _, _ = server.Process.Kill(), server.Wait() }()

	// The server does not say when it listens.
	for attempt := 0; ; attempt++ {
		time.Sleep(50 * time.Millisecond)
		output, err := command(j.Server.String(), "-t", test, "-s", strconv.Itoa(j.Trial.Size), "-R", "99", "-f", "-v",
			"-n", fmt.Sprint(1+int(j.Time/guess)), "-w", fmt.Sprint(1+int(j.warmUp()/guess))).CombinedOutput()
		if err == nil {
			return parseUCX(string(output), j.Trial.Work)
		}
		if attempt == 40 || !strings.Contains(string(output), "refused") {
			return sample{}, fmt.Errorf("%s: %w: %s", ucxTool, err, output)
		}
	}
}

// parseUCX reads the last row: iterations, then the percentile, recent and
// overall time of half a round trip, two bandwidths, and two message rates.
func parseUCX(output string, w work) (sample, error) {
	lines := strings.Split(strings.TrimSpace(output), "\n")
	var row []float64
	for field := range strings.SplitSeq(lines[len(lines)-1], ",") {
		if value, err := strconv.ParseFloat(strings.TrimSpace(field), 64); err == nil {
			row = append(row, value)
		}
	}
	if len(row) != 8 {
		return sample{}, errors.New("cannot read the output of " + ucxTool + ": " + output)
	}
	if w == roundTrip {
		return sample{Micros: 2 * row[3], P99: 2 * row[1]}, nil
	}
	return sample{Rate: row[7]}, nil
}
