//go:build !base

package main

import (
	"context"
	"errors"
	"io"
	"net"

	"github.com/gords/gords/call"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/stream"
)

const (
	manyStreams = 10_000
	borrow      = rds.Borrow
)

// streamsOf returns a function that dials or accepts the job's next stream.
func streamsOf(j job) (func() (net.Conn, error), error) {
	if j.Role == roleClient {
		return func() (net.Conn, error) {
			return stream.Dial(context.Background(), j.address().String(), j.serverAddress())
		}, nil
	}
	listener, err := stream.Listen(j.serverAddress())
	if err != nil {
		return nil, err
	}
	ready()
	return listener.Accept, nil
}

// openStream uses a stream just as a TCP connection is used.
func openStream(j job) (channel, error) {
	next, err := streamsOf(j)
	if err != nil {
		return nil, err
	}
	conn, err := next()
	return newTCPChannel(conn), err
}

// runIdleStreams measures the streams after the first, once each has carried a message both ways.
func (j job) runIdleStreams() (sample, error) {
	next, err := streamsOf(j)
	if err != nil {
		return sample{}, err
	}
	var withOne float64
	for i, buf := 0, make([]byte, j.Trial.Size); i <= manyStreams; i++ {
		conn, err := next() // its endpoint keeps it
		if err != nil {
			return sample{}, err
		}
		_, writeErr := conn.Write(buf)
		if _, err := io.ReadFull(conn, buf); err != nil || writeErr != nil {
			return sample{}, errors.Join(writeErr, err)
		}
		if i == 0 {
			withOne = memoryInUse()
		}
	}
	return sample{PeerMemory: (memoryInUse() - withOne) / manyStreams}, nil
}

func serveCalls(j job) error {
	c, err := listenGords(j, j.address())
	if err == nil {
		echo := func(_ context.Context, _ string, request []byte) ([]byte, error) { return request, nil }
		call.New(c.socket, call.Config{Handler: echo, ReuseRequests: true})
	}
	return err
}

func dialCalls(j job) (caller, error) {
	c, err := listenGords(j, j.address())
	if err != nil {
		return nil, err
	}
	client, to := call.New(c.socket, call.Config{}), rds.Addr{IP: j.Server, Port: port}
	return func(ctx context.Context, request []byte) error {
		_, err := client.Do(ctx, to, call.Request{Method: "echo", Body: request, ReplyBuffer: request})
		return err
	}, nil
}
