//go:build linux && !gords_portable

package delivery_test

import (
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gords/gords/rds"
)

// maxLinkBytes is the most that a link carries in one direction before it is
// cut. It leaves the largest datagram a fair chance.
const maxLinkBytes = 3 << 20

// relay stands between two nodes, each of which knows the other by one of the
// relay's addresses. It cuts every link after a random number of bytes.
type relay struct {
	inHeader, inPayload, between atomic.Int64 // cuts, by where they struck
	tasks                        sync.WaitGroup
}

// forward passes on the links that come to front. They reach target from back.
func (r *relay) forward(t *testing.T, seed uint64, front, back, target netip.Addr) {
	listener, err := net.ListenTCP("tcp", tcpAddr(front, rds.DefaultPort))
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	random := rand.New(rand.NewPCG(seed, 0))
	r.tasks.Go(func() {
		for {
			near, err := listener.AcceptTCP()
			if err != nil {
				return
			}
			far, err := net.DialTCP("tcp", tcpAddr(back, 0), tcpAddr(target, rds.DefaultPort))
			if err != nil {
				_ = near.Close()
				continue
			}
			// A cut loses what these hold. Were they large, nothing would get through.
			_, _ = near.SetWriteBuffer(64<<10), far.SetWriteBuffer(64<<10)
			if random.IntN(2) == 0 { // end in RST, which also destroys what is on its way
				_, _ = near.SetLinger(0), far.SetLinger(0)
			}
			out, in := random.Int64N(maxLinkBytes), random.Int64N(maxLinkBytes)
			var counted atomic.Bool
			r.tasks.Go(func() { r.carry(near, far, out, &counted) })
			r.tasks.Go(func() { r.carry(far, near, in, &counted) })
		}
	})
}

func (r *relay) carry(from, to *net.TCPConn, budget int64, counted *atomic.Bool) {
	defer from.Close()
	defer to.Close()
	var frames framing
	if _, err := io.CopyN(io.MultiWriter(to, &frames), from, budget); err != nil || counted.Swap(true) {
		return
	}
	switch {
	case frames.payload > 0:
		r.inPayload.Add(1)
	case len(frames.header) > 0:
		r.inHeader.Add(1)
	default:
		r.between.Add(1)
	}
}

// framing follows the frame boundaries of a stream.
type framing struct {
	header  []byte // as much as has come
	payload int    // still to come
}

func (f *framing) Write(data []byte) (int, error) {
	const headerLen, lengthAt = 48, 16
	for rest := data; len(rest) > 0; {
		skipped := min(f.payload, len(rest))
		f.payload, rest = f.payload-skipped, rest[skipped:]
		taken := min(headerLen-len(f.header), len(rest))
		if f.header, rest = append(f.header, rest[:taken]...), rest[taken:]; len(f.header) == headerLen {
			f.payload, f.header = int(binary.BigEndian.Uint32(f.header[lengthAt:])), f.header[:0]
		}
	}
	return len(data), nil
}

func tcpAddr(ip netip.Addr, port uint16) *net.TCPAddr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, port))
}
