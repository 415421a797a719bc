package services

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/net/nettest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/stream"
	"github.com/gords/gords/test/sessiontest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	resets  = 50
	workers = 4
)

var must = sessiontest.Must

// countingListener shows whether a library has hidden an error by dialling again.
type countingListener struct {
	net.Listener
	accepted atomic.Int64
}

func (l *countingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err == nil {
		l.accepted.Add(1)
	}
	return c, err
}

func listen(t *testing.T, node *rds.Node) *countingListener {
	l, err := stream.Listen(node.IP().String() + ":4000")
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return &countingListener{Listener: l}
}

// throughResets has workers repeat step while the links between the nodes break.
func throughResets(t *testing.T, step func(worker int) error, nodes ...*rds.Node) {
	var running sync.WaitGroup
	var stop atomic.Bool
	var steps atomic.Int64
	defer running.Wait()
	defer stop.Store(true)
	for worker := range workers {
		running.Go(func() {
			for ; !stop.Load(); steps.Add(1) {
				if err := step(worker); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	sessiontest.ResetLinks(t, resets, steps.Load, nodes...)
	t.Logf("%d steps through %d resets", steps.Load(), resets)
}

func TestConn(t *testing.T) {
	client, server := sessiontest.Node(t), sessiontest.Node(t)
	nettest.TestConn(t, func() (dialled, accepted net.Conn, stop func(), err error) {
		l, err := stream.Listen(server.IP().String() + ":0")
		if err != nil {
			return nil, nil, nil, err
		}
		defer l.Close()
		if dialled, err = stream.Dial(sessiontest.Context(t), client.IP().String(), l.Addr().String()); err == nil {
			accepted, err = l.Accept()
		}
		return dialled, accepted, func() { _, _ = dialled.Close(), accepted.Close() }, err
	})
}

func TestHTTP(t *testing.T) {
	clientNode, serverNode := sessiontest.Node(t), sessiontest.Node(t)
	l := listen(t, serverNode)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body) // the client checks both
	})}
	go server.Serve(l) //nolint:errcheck // Close ends it
	defer server.Close()

	var clients [workers]http.Client
	for i := range clients {
		clients[i].Transport = httpTransport(clientNode.IP().String())
		defer clients[i].CloseIdleConnections()
	}
	throughResets(t, func(worker int) error {
		body := bytes.Repeat([]byte{byte(worker)}, 1<<(6*worker))
		response, err := clients[worker].Post("http://"+l.Addr().String(), "", bytes.NewReader(body))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if got, err := io.ReadAll(response.Body); err != nil || !bytes.Equal(got, body) {
			return errors.Join(fmt.Errorf("%d bytes came back for %d", len(got), len(body)), err)
		}
		return nil
	}, clientNode, serverNode)
}

func TestGRPC(t *testing.T) {
	clientNode, serverNode := sessiontest.Node(t), sessiontest.Node(t)
	l, server := listen(t, serverNode), grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go server.Serve(l) //nolint:errcheck // Stop ends it
	defer server.Stop()

	conn, err := grpc.NewClient(l.Addr().String(), grpcDialer(clientNode.IP().String()),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDisableRetry())
	must(t, err)
	defer conn.Close()
	client, ctx := grpc_health_v1.NewHealthClient(conn), sessiontest.Context(t)
	throughResets(t, func(int) error {
		_, err := client.Check(ctx, &grpc_health_v1.HealthCheckRequest{})
		return err
	}, clientNode, serverNode)
	if got := l.accepted.Load(); got != 1 {
		t.Errorf("the client needed %d streams, want 1", got)
	}
}
