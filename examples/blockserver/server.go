package main

import (
	"context"
	"errors"
	"log"

	"github.com/gords/gords/rds"
)

type server struct {
	socket *rds.Socket
	// oddBlocks, if set, is the server that keeps the odd blocks.
	oddBlocks rds.Addr
	log       *log.Logger

	stored [blocks][blockSize]byte
	// delayed is the request that was made to wait.
	delayed []request
	slowed  bool
}

// serve handles requests, one at a time, until ctx ends.
func (s *server) serve(ctx context.Context) error {
	for {
		r, _, err := receive(ctx, s.socket)
		switch {
		case err != nil:
		case r.Block >= blocks:
			s.log.Printf("server: there is no block %d", r.Block)
		case r.Block%2 == 1 && s.oddBlocks.IP.IsValid():
			err = s.socket.SendMsg(ctx, &rds.Message{Addr: s.oddBlocks, Data: r.encode()})
		case r.Op == opFetch && r.Block == slowBlock && !s.slowed:
			s.delayed, s.slowed = []request{r}, true
		default:
			for _, r := range append(s.delayed, r) {
				err = errors.Join(err, s.transfer(ctx, r))
			}
			s.delayed = nil
		}
		if err != nil {
			return err
		}
	}
}

// transfer moves a block and replies, with one send. The reply arrives only
// after the data has moved, and not at all if that failed.
func (s *server) transfer(ctx context.Context, r request) error {
	op := rds.RDMA{Op: rds.RemoteWrite, Cookie: r.Cookie, Local: [][]byte{s.stored[r.Block][:]}}
	if r.Op == opStore {
		// A read that fails halfway must not spoil the stored block.
		op.Op, op.Local[0] = rds.RemoteRead, make([]byte, blockSize)
	}
	if err := s.socket.SendMsg(ctx, &rds.Message{Addr: r.owner(), Data: r.encode(), RDMA: &op, Flags: rds.Notify}); err != nil {
		return err
	}
	// The local memory is borrowed until this notification.
	done, err := s.socket.RecvNotification(ctx, 0)
	switch {
	case err != nil:
		return err
	case errors.Is(done.Err, rds.ErrRemoteAccess):
		s.log.Printf("server: too late for block %d; its key is revoked", r.Block)
	case done.Err != nil:
		s.log.Printf("server: block %d: %v", r.Block, done.Err) // the client has gone
	case r.Op == opStore:
		copy(s.stored[r.Block][:], op.Local[0])
	}
	return nil
}
