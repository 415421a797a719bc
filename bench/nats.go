package main

import (
	"errors"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
)

// natsChannel uses core NATS. The broker runs inside the server's process and is
// attached to it in memory, so that a message crosses TCP once, as with the others.
type natsChannel struct {
	conn    *nats.Conn
	subject string
	inbox   *nats.Subscription
}

func openNATS(j job) (channel, error) {
	c, listenTo := &natsChannel{subject: "s"}, "c"
	options := []nats.Option{nats.WriteBufferSize(256 << 10)}
	if j.Role == roleServer {
		c.subject, listenTo = listenTo, c.subject
		broker, err := server.NewServer(&server.Options{
			Host: j.Server.String(), Port: port, NoLog: true, NoSigs: true, MaxPayload: large, MaxPending: 1 << 30,
		})
		if err != nil {
			return nil, err
		}
		broker.Start()
		if !broker.ReadyForConnections(10 * time.Second) {
			return nil, errors.New("the NATS broker did not start")
		}
		options = append(options, nats.InProcessServer(broker))
		defer ready()
	}
	var err error
	// Core NATS drops what a slow reader has no room for, so it gets ample room.
	if c.conn, err = nats.Connect(j.serverAddress(), append(options, nats.SyncQueueLen(1<<22))...); err != nil {
		return nil, err
	}
	if c.inbox, err = c.conn.SubscribeSync(listenTo); err != nil {
		return nil, err
	}
	return c, errors.Join(c.inbox.SetPendingLimits(-1, -1), c.conn.Flush())
}

func (c *natsChannel) send(message []byte) error { return c.conn.Publish(c.subject, message) }

func (c *natsChannel) recv([]byte) ([]byte, error) {
	m, err := c.inbox.NextMsg(time.Minute)
	if err != nil {
		return nil, err
	}
	return m.Data, nil
}
