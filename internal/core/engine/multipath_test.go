package engine_test

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// fork returns a script for another of the kernel's paths, with a socket and
// numbers of its own.
func (k *script) fork(path int) *script {
	return &script{t: k.t, addr: address.Socket{IP: k.addr.IP, Port: k.addr.Port + uint16(path)}, to: k.to, seq: uint64(1000 * path)}
}

// dialPath opens a stream, without a word, from a port that names a path.
func (k *script) dialPath(path int) {
	k.t.Helper()
	for port := 20000 + path; ; port += wire.MaxPaths {
		conn, err := net.DialTCP("tcp", tcpAddr(k.addr.IP, uint16(port)), tcpAddr(k.to.host.addr, tcpPort))
		if !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EADDRNOTAVAIL) {
			must(k.t, err)
			k.use(conn)
			return
		}
	}
}

func (k *script) use(conn *net.TCPConn) {
	k.conn = conn
	k.t.Cleanup(func() { _ = conn.Close() })
	must(k.t, conn.SetDeadline(time.Now().Add(testnet.Patience)))
}

// probe offers eight paths, and returns the extensions of the answer.
func (k *script) probe(byPort bool) ext.Headers {
	k.t.Helper()
	offer := ext.Headers{Present: ext.Types(0).With(ext.TypePaths), Paths: wire.MaxPaths}
	if byPort {
		offer.Present = offer.Present.With(ext.TypePathIndex)
	}
	area, err := offer.Encode()
	must(k.t, err)
	k.seq++
	must(k.t, k.write(wire.Header{Seq: k.seq, SrcPort: wire.ProbePort, Ext: area}, nil))
	for {
		if h, _ := k.read(); h.DstPort == wire.ProbePort {
			return ext.Parse(&h.Ext)
		} else if !h.IsMap() && h.DstPort == wire.PingPort {
			k.pong(h)
		}
	}
}

func (k *script) awaitPaths(count int) (paths []snapshot.ConnectionState) {
	k.t.Helper()
	testnet.WaitFor(k.t, "the paths to be up", func() bool {
		paths = nil
		for _, c := range k.to.host.State(false).Connections {
			if c.State == "up" {
				paths = append(paths, c)
			}
		}
		return len(paths) == count
	})
	return paths
}

// repeat sends the last frame again, and then a new one, as a kernel does on a new stream.
func (k *script) repeat() {
	k.t.Helper()
	k.seq--
	for _, data := range [][]byte{[]byte("repeat"), nil} {
		h := k.next()
		h.Flags = wire.FlagRetransmitted
		must(k.t, k.write(h, data))
	}
	k.to.expect(k.addr, nil)
}

func TestHowManyPathsAKernelIsOffered(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		paths  int
		byPort bool
		want   uint16
	}{{0, false, 1}, {2, false, wire.MaxPaths}, {0, true, wire.MaxPaths}} {
		k, _ := newScript(t, enginetest.Config{Paths: c.paths})
		k.dial()
		if got := k.probe(c.byPort); got.Paths != c.want || got.Present.Has(ext.TypePathIndex) != c.byPort {
			t.Errorf("%+v: the answer is %+v", c, got)
		}
	}
}

func TestSourcePortsNameALowerKernelsPaths(t *testing.T) {
	t.Parallel()
	first, s := newScript(t, enginetest.Config{})
	first.dialPath(0)
	first.probe(true)
	paths := map[int]*script{0: first}
	for _, index := range []int{5, 7, 2, 1, 6, 3, 4} {
		paths[index] = first.fork(index)
		paths[index].dialPath(index)
		paths[index].sync()
	}
	for index, c := range first.awaitPaths(wire.MaxPaths) {
		if int(c.Path) != index || int(c.Link.RemotePort%wire.MaxPaths) != index || c.NextRecv != paths[index].seq+1 {
			t.Errorf("path %d is %+v", index, c)
		}
	}

	// A new stream replaces that of its own path alone.
	paths[5].dialPath(5)
	paths[5].repeat()
	for _, k := range paths {
		k.sync()
	}
	s.host.wantCounter("conn_reset", 1)
	s.host.wantCounter("recv_drop_old_seq", 1)
}

func TestAHigherKernelsPathsAreDialledFromPortsThatNameThem(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 2)
	listener, err := net.ListenTCP("tcp", tcpAddr(addrs[1], tcpPort))
	must(t, err)
	defer listener.Close()
	must(t, listener.SetDeadline(time.Now().Add(testnet.Patience)))
	s := startSocket(t, enginetest.Config{Addr: addrs[0]})
	kernel := &script{t: t, addr: address.Socket{IP: addrs[1], Port: 4000}, to: s}
	s.send(kernel.addr, nil)

	accept := func() (index int, conn *net.TCPConn) {
		conn, err := listener.AcceptTCP()
		must(t, err)
		return conn.RemoteAddr().(*net.TCPAddr).Port % wire.MaxPaths, conn
	}
	paths := map[int]*script{}
	for range wire.MaxPaths {
		index, conn := accept()
		if paths[index] != nil || len(paths) == 0 && index != 0 {
			t.Fatalf("stream %d names path %d", len(paths), index)
		}
		k := kernel.fork(index)
		k.use(conn)
		if paths[index] = k; index == 0 {
			must(t, k.write(wire.Header{Flags: wire.FlagMap}, make([]byte, cong.Size)))
			k.probe(true)
		}
		k.sync()
	}

	must(t, paths[3].conn.Close())
	index, conn := accept()
	if paths[3].use(conn); index != 3 {
		t.Fatalf("path 3 broke, and path %d was dialled", index)
	}
	paths[3].repeat()
}

// A kernel that has eight paths from our address's last owner sends no probe.
func TestAKernelThatRemembersEightPathsKeepsThem(t *testing.T) {
	t.Parallel()
	first, s := newScript(t, withoutFallback)
	first.dial()
	first.sync()
	second := first.fork(1)
	second.dialPath(0)
	must(t, second.write(second.next(), nil))
	for announced := false; !announced; { // the first stream must show that it lives
		h, _ := first.read()
		if announced = h.SrcPort == wire.ProbePort && ext.Parse(&h.Ext).Paths == wire.MaxPaths; !announced && !h.IsMap() {
			first.pong(h)
		}
	}
	s.expect(second.addr, nil)
	first.sync()
	first.awaitPaths(2)
	s.host.wantCounter("conn_reset", 0)
}

func twoPaths(t *testing.T) (first, second *script) {
	first, _ = newScript(t, enginetest.Config{Paths: 2})
	first.dial()
	first.probe(false)
	first.sync()
	second = first.fork(1)
	second.dialPath(0)
	second.sync()
	return first, second
}

func TestRepeatsAreFilteredWhenAKernelsStreamsChangePlaces(t *testing.T) {
	t.Parallel()
	first, second := twoPaths(t)
	must(t, errors.Join(first.conn.Close(), second.conn.Close()))
	first.awaitPaths(0)
	for _, k := range []*script{second, first} {
		k.dialPath(0)
		k.repeat()
	}
	first.to.host.wantCounter("recv_drop_old_seq", 2)
}

func TestAKernelsMapCountsOnWhicheverPathItComes(t *testing.T) {
	t.Parallel()
	first, second := twoPaths(t)
	s, bitmap := first.to, make([]byte, cong.Size)
	bitmap[first.addr.Port/8] = 1 << (first.addr.Port % 8)
	must(t, second.write(wire.Header{Flags: wire.FlagMap}, bitmap))
	testnet.WaitFor(t, "the map to reach the first path", func() bool {
		return len(s.host.connection(first.addr.IP).CongestedPorts) == 1
	})
	out := datagram(first.addr, []byte("held"))
	out.Flags = endpoint.DontWait
	if err := s.Send(patient(t), out); !errors.Is(err, syscall.ENOBUFS) {
		t.Fatalf("a send to the congested port: %v", err)
	}
	must(t, second.write(wire.Header{Flags: wire.FlagMap}, make([]byte, cong.Size)))
	s.send(first.addr, []byte("released"))
}
