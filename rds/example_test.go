package rds_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/gords/gords/rds"
)

// A socket is a net.PacketConn. A real server would bind ":4000". With "@0" its
// node takes a free TCP port, so that many examples and tests can run at once.
func Example() {
	server, err := rds.Listen("127.0.0.1:4000@0")
	orPanic(err)
	defer server.Close()
	client, err := rds.Listen(":0")
	orPanic(err)
	defer client.Close()

	_, err = client.WriteTo([]byte("ping"), server.Addr())
	orPanic(err)

	buf := make([]byte, 100)
	n, from, err := server.ReadFrom(buf)
	orPanic(err)
	fmt.Printf("the server got %s\n", buf[:n])
	_, err = server.WriteTo([]byte("pong"), from)
	orPanic(err)

	n, _, err = client.ReadFrom(buf)
	orPanic(err)
	fmt.Printf("the client got %s\n", buf[:n])
	// Output:
	// the server got ping
	// the client got pong
}

func ExampleResolveAddr() {
	addr, err := rds.ResolveAddr("10.0.0.1:4000")
	fmt.Println(addr.IP, addr.Port, err)
	// Output: 10.0.0.1 4000 <nil>
}

func ExampleConfig_Listen() {
	config := rds.Config{Allow: []netip.Prefix{netip.MustParsePrefix("127.0.0.1/32")}}
	s, err := config.Listen("127.0.0.1:4000@0")
	orPanic(err)
	defer s.Close()

	_, err = s.WriteTo([]byte("hello"), rds.Addr{IP: netip.MustParseAddr("127.0.0.2"), Port: 4000})
	fmt.Println("outside the allow-list:", errors.Is(err, syscall.EACCES))
	// Output: outside the allow-list: true
}

func ExampleNewNode() {
	node, err := rds.NewNode("127.0.0.1@0", nil)
	orPanic(err)
	defer node.Close() // closes its sockets too
	_, err = node.Listen(4000)
	orPanic(err)

	for _, socket := range node.State(rds.StateQuery{}).Sockets {
		fmt.Println("bound:", socket.Port)
	}
	// Output: bound: 4000
}

func ExampleSocket_SendMsg() {
	ctx := context.Background()
	server, client, closeBoth := serverAndClient()
	defer closeBoth()

	// Data and More go as one datagram.
	orPanic(client.SendMsg(ctx, &rds.Message{Addr: server.Addr(), Data: []byte("head "), More: [][]byte{[]byte("and body")}}))

	m := rds.Message{Data: make([]byte, 8)}
	orPanic(server.RecvMsg(ctx, &m))
	fmt.Printf("%q is %d of %d bytes\n", m.Data[:m.N], m.N, m.Size)
	// Output: "head and" is 8 of 13 bytes
}

func ExampleSocket_SendBatch() {
	ctx := context.Background()
	server, client, closeBoth := serverAndClient()
	defer closeBoth()

	sent, err := client.SendBatch(ctx, []rds.Message{
		{Addr: server.Addr(), Data: []byte("one")},
		{Addr: server.Addr(), Data: []byte("two")},
	})
	orPanic(err)

	batch := []rds.Message{{Data: make([]byte, 100)}, {Data: make([]byte, 100)}}
	for received := 0; received < sent; {
		n, err := server.RecvBatch(ctx, batch) // waits for one, and takes any more that are there
		orPanic(err)
		for _, m := range batch[:n] {
			fmt.Printf("%s\n", m.Data[:m.N])
		}
		received += n
	}
	// Output:
	// one
	// two
}

func ExampleSocket_Flush() {
	server, client, closeBoth := serverAndClient()
	defer closeBoth()

	unbound := server.Addr()
	unbound.Port = 4001
	_, err := client.WriteTo([]byte("anyone there?"), unbound)
	fmt.Println("queued:", err == nil)

	err = client.Flush(context.Background())
	if failed, ok := errors.AsType[*rds.DeliveryError](err); ok && errors.Is(err, rds.ErrRefused) {
		fmt.Println("nobody has bound port", failed.Addr.Port)
	}
	// Output:
	// queued: true
	// nobody has bound port 4001
}

func ExampleSocket_RecvNotification() {
	ctx := context.Background()
	server, client, closeBoth := serverAndClient()
	defer closeBoth()

	orPanic(client.SendMsg(ctx, &rds.Message{Addr: server.Addr(), Data: []byte("order"), Flags: rds.Notify, Token: 17}))
	n, err := client.RecvNotification(ctx, 0)
	orPanic(err)
	fmt.Println("datagram", n.Token, "arrived:", n.Err == nil)
	// Output: datagram 17 arrived: true
}

func ExampleSocket_SetPeerMonitor() {
	ctx := context.Background()
	server, client, closeBoth := serverAndClient()
	defer closeBoth()

	orPanic(client.SetPeerMonitor(true))
	orPanic(client.SendMsg(ctx, &rds.Message{Addr: server.Addr()}))
	orPanic(client.Flush(ctx))
	orPanic(server.Close()) // its node stops with its last socket
	for {
		n, err := client.RecvNotification(ctx, 0)
		orPanic(err)
		if n.Kind == rds.PeerDown {
			fmt.Println(n.Addr.IP, "is down")
			break
		}
	}
	// Output: 127.0.0.1 is down
}

// The client opens a buffer for one operation, and the server writes into it.
func ExampleRDMA() {
	ctx := context.Background()
	server, client, closeBoth := serverAndClient()
	defer closeBoth()

	buf := make([]byte, 5)
	orPanic(client.SendMsg(ctx, &rds.Message{
		Addr: server.Addr(),
		Map:  &rds.Region{Data: buf, Access: rds.RemoteWrite, UseOnce: true},
	}))

	var request rds.Message
	orPanic(server.RecvMsg(ctx, &request))
	orPanic(server.SendMsg(ctx, &rds.Message{
		Addr: request.Addr,
		RDMA: &rds.RDMA{Op: rds.RemoteWrite, Cookie: request.Cookie, Local: [][]byte{[]byte("block")}},
	}))

	orPanic(client.RecvMsg(ctx, &rds.Message{})) // the data is in place before the reply arrives
	fmt.Printf("%s\n", buf)
	// Output: block
}

func ExampleSocket_ReadRemote() {
	owner, client, closeBoth := serverAndClient()
	defer closeBoth()

	// An owner on another host would send its cookie in a datagram.
	cookie, err := owner.Register(rds.Region{Data: []byte("ranges may be far apart, and in any order"), Access: rds.RemoteRead})
	orPanic(err)

	first, second := make([]byte, 3), make([]byte, 6)
	orPanic(client.ReadRemote(context.Background(), owner.Addr(),
		rds.Range{Cookie: cookie, Offset: 32, Local: first},
		rds.Range{Cookie: cookie, Offset: 0, Local: second}))
	fmt.Printf("%s %s\n", first, second)
	// Output: any ranges
}

func ExampleSocket_WriteRemote() {
	owner, client, closeBoth := serverAndClient()
	defer closeBoth()

	memory := []byte("..........")
	cookie, err := owner.Register(rds.Region{Data: memory, Access: rds.RemoteWrite})
	orPanic(err)

	orPanic(client.WriteRemote(context.Background(), owner.Addr(), rds.Range{Cookie: cookie, Offset: 3, Local: []byte("here")}))

	orPanic(owner.Unregister(cookie)) // from now on, no peer touches the memory
	fmt.Printf("%s\n", memory)
	// Output: ...here...
}

func ExampleSocket_FetchAdd() {
	owner, client, closeBoth := serverAndClient()
	defer closeBoth()

	cookie, err := owner.Register(rds.Region{Data: make([]byte, 8), Access: rds.RemoteAtomic})
	orPanic(err)

	for range 3 {
		old, err := client.FetchAdd(context.Background(), owner.Addr(), cookie, 0, 10)
		orPanic(err)
		fmt.Println(old)
	}
	// Output:
	// 0
	// 10
	// 20
}

// serverAndClient returns two sockets on nodes of their own.
func serverAndClient() (server, client *rds.Socket, closeBoth func()) {
	server, err := rds.Listen("127.0.0.1:4000@0")
	orPanic(err)
	client, err = rds.Listen(":0")
	orPanic(err)
	return server, client, func() {
		client.Close()
		server.Close()
	}
}

// orPanic keeps the examples short. A real program handles its errors.
func orPanic(err error) {
	if err != nil {
		panic(err)
	}
}
