package main

import (
	"context"
	_ "embed"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

// ZeroMQ is driven from C, so that it does not pay for cgo.
//
//go:embed zeromq/peer.c
var zeroMQSource string

func (r *runner) buildZeroMQ(ctx context.Context) error {
	r.zeroMQPath = filepath.Join(r.scratch, "zeromq")
	cc := exec.CommandContext(ctx, "cc", "-O2", "-x", "c", "-", "-o", r.zeroMQPath, "-lzmq")
	cc.Stdin = strings.NewReader(zeroMQSource)
	if err := cc.Run(); err != nil {
		return fmt.Errorf("it needs a C compiler and Debian's libzmq3-dev (%w)", err)
	}
	return nil
}

func (r *runner) zeroMQCommand(ctx context.Context, j job) *exec.Cmd {
	return exec.CommandContext(ctx, r.zeroMQPath, string(j.Role), "tcp://"+j.serverAddress(), string(j.Trial.Work),
		strconv.Itoa(j.Trial.Size), fmt.Sprint(j.warmUp().Seconds()), fmt.Sprint(j.Time.Seconds()))
}
