package main

import (
	"context"
	"net"

	"storj.io/drpc"
	"storj.io/drpc/drpcconn"
	"storj.io/drpc/drpcmanager"
	"storj.io/drpc/drpcserver"
	"storj.io/drpc/drpcstream"
	"storj.io/drpc/drpcwire"
)

// drpcOptions sends a body as one frame, and flushes once for each call.
var drpcOptions = drpcmanager.Options{
	WriterBufferSize: 256 << 10,
	Reader:           drpcwire.ReaderOptions{MaximumBufferSize: 2 * huge},
	Stream:           drpcstream.Options{SplitSize: -1},
}

// rawEncoding is for messages that are a *[]byte of the right length.
type rawEncoding struct{}

func (rawEncoding) Marshal(m drpc.Message) ([]byte, error) { return *m.(*[]byte), nil }

func (rawEncoding) Unmarshal(data []byte, m drpc.Message) error {
	copy(*m.(*[]byte), data)
	return nil
}

// drpcEcho serves one connection, with one buffer.
type drpcEcho struct{ buf []byte }

func (e *drpcEcho) HandleRPC(stream drpc.Stream, _ string) error {
	if err := stream.MsgRecv(&e.buf, rawEncoding{}); err != nil {
		return err
	}
	return stream.MsgSend(&e.buf, rawEncoding{})
}

func serveDRPC(j job) error {
	options := drpcserver.Options{Manager: drpcOptions}
	options.Manager.Stream.ManualFlush = true // the end of the call flushes
	return serveEach(j, func(conn net.Conn) {
		_ = drpcserver.NewWithOptions(&drpcEcho{make([]byte, j.Trial.Size)}, options).ServeOne(context.Background(), conn)
	})
}

// dialDRPC gives each caller a connection, since one carries one call at a time.
func dialDRPC(j job) (func() (caller, error), error) {
	return func() (caller, error) {
		conn, err := net.Dial("tcp", j.serverAddress())
		if err != nil {
			return nil, err
		}
		client := drpcconn.NewWithOptions(conn, drpcconn.Options{Manager: drpcOptions})
		return func(ctx context.Context, request []byte) error {
			return client.Invoke(ctx, "echo", rawEncoding{}, &request, &request)
		}, nil
	}, nil
}
