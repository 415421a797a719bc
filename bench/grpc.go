package main

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
)

const (
	grpcWindow = 16 << 20
	grpcBuffer = 256 << 10
)

// rawCodec copies on sending, because gRPC keeps what it is given.
type rawCodec struct{}

func (rawCodec) Name() string { return "raw" }

func (rawCodec) Marshal(v any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.Copy(v.([]byte), mem.DefaultBufferPool())}, nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, v any) error {
	data.CopyTo(v.([]byte))
	return nil
}

func dialGRPC(j job) (*grpc.ClientConn, error) {
	return grpc.NewClient(j.serverAddress(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(),
		grpc.WithStaticStreamWindowSize(grpcWindow), grpc.WithStaticConnWindowSize(grpcWindow),
		grpc.WithWriteBufferSize(grpcBuffer), grpc.WithReadBufferSize(grpcBuffer))
}

func grpcServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(rawCodec{}),
		grpc.StaticStreamWindowSize(grpcWindow), grpc.StaticConnWindowSize(grpcWindow),
		grpc.WriteBufferSize(grpcBuffer), grpc.ReadBufferSize(grpcBuffer),
	}
}

// serveUnary echoes unary calls, on a pool of goroutines, which is gRPC's faster way.
func serveUnary(j job) error {
	listener, err := net.Listen("tcp", j.serverAddress())
	if err != nil {
		return err
	}
	server := grpc.NewServer(append(grpcServerOptions(), grpc.NumStreamWorkers(callers))...)
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "bench", Methods: []grpc.MethodDesc{{
		MethodName: "Echo",
		Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			request := make([]byte, j.Trial.Size)
			return request, decode(request)
		},
	}}}, nil)
	go server.Serve(listener) //nolint:errcheck // the client reports a server that has failed
	return nil
}

func dialUnary(j job) (caller, error) {
	conn, err := dialGRPC(j)
	codec := grpc.ForceCodecV2(rawCodec{})
	return func(ctx context.Context, request []byte) error {
		return conn.Invoke(ctx, "/bench/Echo", request, request, codec)
	}, err
}
