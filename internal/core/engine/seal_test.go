//go:build linux && !gords_portable

package engine_test

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/test/enginetest"
)

// A kernel forgets what TCP has acknowledged. The link is paused at the hard limit,
// and the kernel goes on writing while it is reset.
func TestResetFirstReadsWhatTCPHasAcknowledgedToAKernel(t *testing.T) {
	t.Parallel()
	const size = 1000
	k, s := newScript(t, enginetest.Config{})
	s.set(endpoint.ReadBuffer, 1)
	k.dial()
	written := make(chan int)
	go func() {
		total := 0
		for err := error(nil); err == nil; {
			h := k.next()
			h.Len = size
			var n int
			n, err = k.conn.Write(append(h.Append(nil), make([]byte, size)...))
			total += n
		}
		written <- total
	}()
	s.host.awaitCounter("recv_link_paused", 1)
	must(t, s.host.Reset(k.addr.IP, 0))
	s.host.awaitCounter("conn_reset", 1)

	raw, err := k.conn.SyscallConn()
	must(t, err)
	var info *unix.TCPInfo
	must(t, raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) }))
	must(t, err)
	must(t, k.conn.Close())
	acknowledged := (min(int(info.Bytes_acked)-1-greetingLen, <-written)) / (wire.HeaderLen + size) // the SYN counts too
	if queued := int(s.host.counter("recv_queued")); queued < acknowledged || acknowledged < 2*wire.MaxPayload/(wire.HeaderLen+size) {
		t.Errorf("%d datagrams were queued, of %d that TCP has acknowledged", queued, acknowledged)
	}
}
