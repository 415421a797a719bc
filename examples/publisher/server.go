package main

import (
	"context"
	"errors"
	"log"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/rds"
)

// freshFor is how long an update is worth sending.
const freshFor = time.Second

type server struct {
	socket *rds.Socket
	log    *log.Logger

	mu      sync.Mutex
	clients map[rds.Addr]bool
}

// admit takes any datagram as a subscription.
func (s *server) admit(ctx context.Context) error {
	for {
		var m rds.Message
		if err := s.socket.RecvMsg(ctx, &m); err != nil {
			return err
		}
		s.mu.Lock()
		s.clients[m.Addr] = true
		s.mu.Unlock()
	}
}

func (s *server) subscribers() []rds.Addr {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.clients))
}

// publish waits for no client. One whose buffer is full misses the update.
func (s *server) publish(ctx context.Context, update []byte) error {
	m := rds.Message{Data: update, Flags: rds.DontWait | rds.Notify, Expiry: time.Now().Add(freshFor)}
	for _, m.Addr = range s.subscribers() {
		err := s.socket.SendMsg(ctx, &m)
		missed := errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.EAGAIN) || errors.Is(err, rds.ErrExpired)
		if err != nil && !missed {
			return err
		}
	}
	return nil
}

// watch drops the clients that have left.
func (s *server) watch(ctx context.Context) error {
	for {
		n, err := s.socket.RecvNotification(ctx, 0)
		switch {
		case err != nil:
		case n.Kind == rds.PeerDown:
			for _, client := range s.subscribers() {
				if client.IP == n.Addr.IP && client.Node == n.Addr.Node {
					err = errors.Join(err, s.drop(client, "its node is down"))
				}
			}
		case errors.Is(n.Err, rds.ErrRefused):
			err = s.drop(n.Addr, "its socket is closed")
		case errors.Is(n.Err, rds.ErrUnreachable):
			err = s.drop(n.Addr, "too much waits for it")
		}
		if err != nil {
			return err
		}
	}
}

func (s *server) drop(client rds.Addr, why string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients[client] {
		delete(s.clients, client)
		s.log.Printf("dropped %v: %s", client, why)
	}
	// What is left would go to the next program that binds its address.
	return s.socket.CancelSentTo(client)
}
