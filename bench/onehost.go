package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"time"
)

// The trials of programs on one host.

const herdSize = 1024

func (t trial) needsDaemon() bool {
	return t.Peer == gordsAttached || t.Peer == gordsServerAttached || t.Peer == gordsClientAttached || t.Work == herd
}

// startDaemon runs rdsd on the address of the side that attaches.
func (r *runner) startDaemon(ctx context.Context, j job) (stop func(), err error) {
	notices, err := net.ListenPacket("unixgram", "@gords-bench-rdsd-"+j.Server.String())
	if err != nil {
		return nil, err
	}
	defer notices.Close()
	if j.Trial.Peer == gordsClientAttached {
		j.Host = 1
	}
	cmd := exec.CommandContext(ctx, r.program(j.Trial, "rdsd"), "--transport=tcp", j.address().String())
	if j.Trial.Work == herd {
		cmd.Args = append(cmd.Args, "--spin=-1s") // spinning would hide what a wake-up costs
	}
	var log bytes.Buffer
	cmd.Env, cmd.Stderr = append(os.Environ(), "NOTIFY_SOCKET="+notices.LocalAddr().String()), &log
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	// Asked to stop, it would linger for acknowledgements from a side that has exited.
	stop = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	if err = notices.SetDeadline(time.Now().Add(10 * time.Second)); err == nil {
		_, _, err = notices.ReadFrom(make([]byte, 100))
	}
	if err != nil {
		stop()
		return nil, fmt.Errorf("rdsd did not start: %w: %s", err, &log)
	}
	return stop, nil
}

func openUnix(j job) (channel, error) {
	name := func(host int) *net.UnixAddr {
		return &net.UnixAddr{Net: "unixgram", Name: fmt.Sprint("@gords-bench-", j.Server, "-", host)}
	}
	if j.Role == roleServer {
		defer ready()
	}
	conn, err := net.ListenUnixgram("unixgram", name(j.Host))
	return &unixChannel{conn, name(1 - j.Host)}, err
}

type unixChannel struct {
	conn *net.UnixConn
	peer *net.UnixAddr
}

func (c *unixChannel) send(message []byte) error {
	_, err := c.conn.WriteToUnix(message, c.peer)
	return err
}

func (c *unixChannel) recv(buf []byte) ([]byte, error) {
	n, err := c.conn.Read(buf)
	return buf[:max(n, 0)], err
}

// serveHerd echoes from one goroutine or many, on a socket that is attached to rdsd.
func (j job) serveHerd() (sample, error) {
	c, err := listenGords(j, j.Server)
	if err != nil {
		return sample{}, err
	}
	receivers := 1
	if j.Trial.Peer == gordsHerd {
		receivers = herdSize
	}
	type result struct {
		sample
		error
	}
	results, before := make(chan result), new(usage)
	for range receivers {
		go func() {
			own := *c
			s, err := serve(&own, make([]byte, j.Trial.Size), before)
			results <- result{s, err}
		}()
	}
	ready()
	first := <-results
	return first.sample, first.error
}
