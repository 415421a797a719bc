package main

import (
	"errors"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/yamux"
)

const streamCount = 8

// connsOf returns a function that dials or accepts the job's next TCP connection.
func connsOf(j job) (func() (net.Conn, error), error) {
	if j.Role == roleClient {
		return func() (net.Conn, error) { return net.Dial("tcp", j.serverAddress()) }, nil
	}
	listener, err := net.Listen("tcp", j.serverAddress())
	if err != nil {
		return nil, err
	}
	ready()
	return listener.Accept, nil
}

// yamuxStreamsOf is connsOf for streams on one connection, with windows as large as those of package stream.
func yamuxStreamsOf(j job) (func() (net.Conn, error), error) {
	conn, err := connectTCP(j)
	if err != nil {
		return nil, err
	}
	config := yamux.DefaultConfig()
	config.MaxStreamWindowSize = 4 << 20
	if j.Role == roleClient {
		session, err := yamux.Client(conn, config)
		return session.Open, err
	}
	session, err := yamux.Server(conn, config)
	return session.Accept, err
}

// runStreams has a goroutine write to each stream, and one read it.
func (j job) runStreams() (s sample, err error) {
	next, err := map[peer]func(job) (func() (net.Conn, error), error){
		gordsStream: streamsOf, plainTCP: connsOf, yamuxMux: yamuxStreamsOf,
	}[j.Trial.Peer](j)
	var conns [streamCount]net.Conn
	for i := 0; i < streamCount && err == nil; i++ {
		conns[i], err = next()
	}
	if err != nil {
		return s, err
	}
	onAll := func(drive func(c channel, buf []byte) (int, error)) (total int, err error) {
		var running sync.WaitGroup
		var counts [streamCount]int
		var errs [streamCount]error
		for i, conn := range conns {
			running.Go(func() { counts[i], errs[i] = drive(newTCPChannel(conn), make([]byte, j.Trial.Size)) })
		}
		running.Wait()
		for _, count := range counts {
			total += count
		}
		return total, errors.Join(errs[:]...)
	}
	if j.Role == roleServer {
		_, err = onAll(func(c channel, buf []byte) (int, error) {
			_, err := serve(c, buf, new(usage))
			return 0, err
		})
		return s, err
	}
	if _, err = onAll(func(c channel, buf []byte) (int, error) { return pour(c, buf, j.warmUp(), echo) }); err != nil {
		return s, err
	}
	start := time.Now()
	count, err := onAll(func(c channel, buf []byte) (int, error) { return pour(c, buf, j.Time-time.Since(start), finished) })
	return sample{Rate: float64(count) / time.Since(start).Seconds()}, err
}
