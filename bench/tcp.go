package main

import (
	"bufio"
	"crypto/tls"
	"io"
	"net"
)

// tcpChannel is what a Go user would write: one Write for each message. The
// size is fixed, so it needs no framing, and reads are buffered.
type tcpChannel struct {
	conn   net.Conn
	reader *bufio.Reader
}

func newTCPChannel(conn net.Conn) *tcpChannel {
	return &tcpChannel{conn, bufio.NewReaderSize(conn, 64<<10)}
}

func openTCP(j job) (channel, error) {
	conn, err := connectTCP(j)
	if err != nil || j.PEM == nil {
		return newTCPChannel(conn), err
	}
	config, err := j.tlsConfig()
	if j.Role == roleServer {
		return newTCPChannel(tls.Server(conn, config)), err
	}
	return newTCPChannel(tls.Client(conn, config)), err
}

func connectTCP(j job) (net.Conn, error) {
	if j.Role == roleClient {
		return net.Dial("tcp", j.serverAddress())
	}
	listener, err := net.Listen("tcp", j.serverAddress())
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	ready()
	return listener.Accept()
}

func (c *tcpChannel) send(message []byte) error {
	_, err := c.conn.Write(message)
	return err
}

func (c *tcpChannel) recv(buf []byte) ([]byte, error) {
	_, err := io.ReadFull(c.reader, buf)
	return buf, err
}
