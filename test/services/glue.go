package services

import (
	"context"
	"net"
	"net/http"
	"time"

	"github.com/hashicorp/raft"
	"google.golang.org/grpc"

	"github.com/gords/gords/stream"
)

// Servers need no glue: they take the listener from stream.Listen.

func httpTransport(local string) *http.Transport {
	return &http.Transport{DialContext: func(ctx context.Context, _, remote string) (net.Conn, error) {
		return stream.Dial(ctx, local, remote)
	}}
}

func grpcDialer(local string) grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, remote string) (net.Conn, error) {
		return stream.Dial(ctx, local, remote)
	})
}

// raftLayer is a [raft.StreamLayer].
type raftLayer struct{ net.Listener }

func (l raftLayer) Dial(remote raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return stream.Dial(ctx, l.Addr().String(), string(remote))
}
