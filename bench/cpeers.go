package main

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
)

// cPeer is a peer that is driven from C, so that it does not pay for cgo.
type cPeer struct {
	name      string // of the program, and of its transport's file in the folder c
	libraries []string
	packages  string // Debian's
}

var cPeers = map[peer]cPeer{
	zeroMQ:   {name: "zeromq", libraries: []string{"-lzmq"}, packages: "gcc and libzmq3-dev"},
	sendLoop: {name: "tcp", packages: "gcc"},
}

func (p cPeer) build(ctx context.Context, folder string) error {
	program := filepath.Join(folder, p.name)
	if exists(program) {
		return nil
	}
	args := append([]string{"-O2", "-Wall", "-Wextra", "-Werror", "-o", program, "c/trial.c", "c/" + p.name + ".c"}, p.libraries...)
	if err := runCommand(exec.CommandContext(ctx, "cc", args...)); err != nil {
		return fmt.Errorf("it needs Debian's %s (%w)", p.packages, err)
	}
	return nil
}

func (p cPeer) command(ctx context.Context, folder string, j job) *exec.Cmd {
	return exec.CommandContext(ctx, filepath.Join(folder, p.name), string(j.Role), j.Server.String(), strconv.Itoa(port),
		strconv.Itoa(j.Trial.Size), fmt.Sprint(j.warmUp().Seconds()), fmt.Sprint(j.Time.Seconds()))
}
