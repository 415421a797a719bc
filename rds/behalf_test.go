package rds_test

import (
	"testing"

	"github.com/gords/gords/rds"
)

func TestSocketHeldForAnotherProcess(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(1)[0]
		s := h.socket()
		must(t, s.SetOwner(4711))
		if pid := h.node.State(rds.StateQuery{}).Sockets[0].PID; pid != 4711 {
			t.Errorf("the socket belongs to process %d, want 4711", pid)
		}

		buf, err := rds.Alloc(64)
		must(t, err)
		cookie, err := s.Register(rds.Region{Data: buf, Access: rds.RemoteRead})
		must(t, err)
		for _, want := range []bool{true, false} {
			if live, err := s.Registered(cookie); live != want || err != nil {
				t.Errorf("Registered = %v, %v; want %v", live, err, want)
			}
			_ = s.Unregister(cookie) // the second finds nothing
		}
		must(t, rds.Free(buf))
	})
}
