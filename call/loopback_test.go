package call

import (
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
)

// This is what docs/other-systems.md shows users, since macOS has no other loopback address.
func TestServersRunInParallelOnOneAddress(t *testing.T) {
	t.Parallel()
	listen := func(t *testing.T, address string) *rds.Socket {
		s, err := rds.Listen(address)
		must(t, err)
		t.Cleanup(func() { s.Close() })
		return s
	}
	for range 4 {
		t.Run("datagrams", func(t *testing.T) {
			t.Parallel()
			server, client, ctx := listen(t, "127.0.0.1:4000@0"), listen(t, ":0"), sessiontest.Context(t)
			must(t, client.SendMsg(ctx, &rds.Message{Addr: server.Addr(), Data: []byte(t.Name())}))
			m := rds.Message{Data: make([]byte, 100)}
			must(t, server.RecvMsg(ctx, &m))
			if string(m.Data[:m.N]) != t.Name() {
				t.Errorf("the server got %q", m.Data[:m.N])
			}
		})
		t.Run("calls", func(t *testing.T) {
			t.Parallel()
			server, client := New(listen(t, "127.0.0.1:4000@0"), Config{Handler: echo}), New(listen(t, ":0"), Config{})
			defer server.Close()
			defer client.Close()
			wantEcho(t, client, server.Addr(), 1)
			wantEcho(t, client, server.Addr(), minRDMA)
		})
	}
}
