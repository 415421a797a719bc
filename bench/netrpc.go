package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/rpc"
)

// rawRPC is both codecs of net/rpc, for bodies that are bytes already. A message is its
// number, its length and its body, in one write.
type rawRPC struct {
	net.Conn
	reader  *bufio.Reader
	in, out [12]byte
}

func newRawRPC(conn net.Conn) *rawRPC {
	return &rawRPC{Conn: conn, reader: bufio.NewReaderSize(conn, 64<<10)}
}

func (c *rawRPC) write(seq uint64, body any) error {
	b := *body.(*[]byte)
	binary.BigEndian.PutUint64(c.out[:], seq)
	binary.BigEndian.PutUint32(c.out[8:], uint32(len(b)))
	_, err := (&net.Buffers{c.out[:], b}).WriteTo(c.Conn)
	return err
}

func (c *rawRPC) readHeader() (seq uint64, err error) {
	_, err = io.ReadFull(c.reader, c.in[:])
	return binary.BigEndian.Uint64(c.in[:]), err
}

// readBody uses the buffer that it is given: the caller's for a reply, and none for a request.
func (c *rawRPC) readBody(body any) error {
	b, size := body.(*[]byte), int(binary.BigEndian.Uint32(c.in[8:]))
	if cap(*b) < size {
		*b = make([]byte, size)
	}
	*b = (*b)[:size]
	_, err := io.ReadFull(c.reader, *b)
	return err
}

func (c *rawRPC) WriteRequest(r *rpc.Request, body any) error   { return c.write(r.Seq, body) }
func (c *rawRPC) WriteResponse(r *rpc.Response, body any) error { return c.write(r.Seq, body) }
func (c *rawRPC) ReadRequestBody(body any) error                { return c.readBody(body) }
func (c *rawRPC) ReadResponseBody(body any) error               { return c.readBody(body) }

func (c *rawRPC) ReadRequestHeader(r *rpc.Request) (err error) {
	r.ServiceMethod = "bench.Echo"
	r.Seq, err = c.readHeader()
	return err
}

func (c *rawRPC) ReadResponseHeader(r *rpc.Response) (err error) {
	r.Seq, err = c.readHeader()
	return err
}

type echoService struct{}

func (echoService) Echo(request, reply *[]byte) error {
	*reply = *request
	return nil
}

func serveNetRPC(j job) error {
	server := rpc.NewServer()
	if err := server.RegisterName("bench", echoService{}); err != nil {
		return err
	}
	return serveEach(j, func(conn net.Conn) { server.ServeCodec(newRawRPC(conn)) })
}

func dialNetRPC(j job) (caller, error) {
	conn, err := net.Dial("tcp", j.serverAddress())
	if err != nil {
		return nil, err
	}
	client := rpc.NewClientWithCodec(newRawRPC(conn))
	return func(ctx context.Context, request []byte) error {
		reply := request
		select {
		case call := <-client.Go("bench.Echo", &request, &reply, make(chan *rpc.Call, 1)).Done:
			return call.Error
		case <-ctx.Done():
			return ctx.Err()
		}
	}, nil
}
