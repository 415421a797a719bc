package stream

import (
	"io"
	"testing"

	"github.com/gords/gords/test/sessiontest"
)

// This is what docs/other-systems.md shows users, since macOS has no other loopback address.
func TestListenersRunInParallelOnOneAddress(t *testing.T) {
	t.Parallel()
	for range 4 {
		t.Run("listener", func(t *testing.T) {
			t.Parallel()
			listener, err := Listen("127.0.0.1:4000@0")
			must(t, err)
			defer listener.Close()
			dialled, err := Dial(sessiontest.Context(t), "", listener.Addr().String())
			must(t, err)
			accepted, err := listener.Accept()
			must(t, err)
			defer accepted.Close()
			write(t, dialled, t.Name())
			must(t, dialled.Close())
			if got, err := io.ReadAll(accepted); err != nil || string(got) != t.Name() {
				t.Errorf("the server got %q and %v", got, err)
			}
		})
	}
}
