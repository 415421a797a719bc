package stream

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
)

// differences has all that is meant to differ, by script and observation, with the reason.
// docs/services.md has the same table for users.
var differences = map[string]struct{ tcp, stream string }{
	// A reset would take from the peer the bytes that it has been sent.
	"close with unread bytes/the peer reads": {`"bye", then reset`, `"bye", then EOF`},
	// EOF is the promise that the peer has finished, which a kernel cannot make for it.
	"exit without close/the end": {"EOF", "reset"},
	"killed client/the end":      {"EOF", "reset"},
	"killed peer/the end":        {"EOF", "reset"},
	// The program answers, and not its kernel.
	"stopped peer/dial":  {"ok", "timeout"},
	"stopped peer/close": {"ok", "timeout"},
	// A socket on all addresses is not told which one was asked.
	"wildcard/accepted at the dialled address": {"true", "false"},
}

var scripts = map[string]func(*world){
	"close": func(w *world) {
		a, b := w.pair()
		write(w.t, a, "all")
		w.see("close", a.Close())
		w.see("the peer reads", readRest(b))
		w.see("the peer writes on", writeUntilError(b))
		w.see("read", readRest(a))
		w.see("write", writeUntilError(a))
		w.see("deadline", a.SetDeadline(time.Time{}))
		w.see("close again", a.Close())
		w.see("the peer closes without writing", func() error { a, b := w.pair(); a.Close(); readRest(b); return b.Close() }())
	},
	"close with unread bytes": func(w *world) {
		a, b := w.pair()
		write(w.t, b, "??")
		_, err := a.Read(make([]byte, 1))
		must(w.t, err)
		write(w.t, a, "bye")
		w.see("close", a.Close())
		w.see("the peer reads", readRest(b))
	},
	"half-close": func(w *world) {
		a, b := w.pair()
		write(w.t, a, "question")
		w.see("close write", closeWrite(a))
		w.see("write", writeUntilError(a))
		w.see("the peer reads", readRest(b))
		w.see("the peer reads again", readRest(b))
		write(w.t, b, "answer")
		w.see("the peer closes write", closeWrite(b))
		w.see("read", readRest(a))
		w.see("close", errors.Join(a.Close(), b.Close()))
		w.see("close write after close", closeWrite(a))
	},
	"deadlines": func(w *world) {
		a, b := w.pair()
		write(w.t, b, "x")
		must(w.t, a.SetDeadline(time.Unix(1, 0)))
		w.see("late read", readRest(a))
		w.see("late write", writeUntilError(a))
		must(w.t, a.SetDeadline(time.Now().Add(testnet.Patience)))
		_, err := a.Read(make([]byte, 1))
		w.see("read in time", err)
		w.see("blocked read", interrupted(func() string { return readRest(a) }, func() { _ = a.SetReadDeadline(time.Now()) }))
		must(w.t, a.SetWriteDeadline(time.Now().Add(300*time.Millisecond)))
		n, err := a.Write(make([]byte, 64<<20))
		w.see("blocked write", err)
		w.see("some was written", n > 0)
		must(w.t, errors.Join(a.SetWriteDeadline(time.Time{}), closeWrite(a)))
		got, err := io.Copy(io.Discard, b)
		w.see("just that arrives", got == int64(n) && err == nil)
		a, _ = w.pair()
		w.see("read during close", interrupted(func() string { return readRest(a) }, func() { a.Close() }))
	},
	"listener": func(w *world) {
		l := w.listen(w.address())
		waiting := w.mustDial(l.Addr().String())
		w.see("close", l.Close())
		w.see("a stream that was not accepted", readRest(waiting))
		w.see("dial", w.tryDial(l.Addr().String(), testnet.Patience))
		w.see("close again", l.Close())
		l = w.listen(l.Addr().String())
		w.see("dial with no time", w.tryDial(l.Addr().String(), 0))
		w.see("accept during close", interrupted(func() string { _, err := l.Accept(); return kindOf(err) }, func() { l.Close() }))
	},
	"addresses": func(w *world) {
		l, seen := w.listen(w.address()), map[string]bool{}
		for i := range 3 {
			a, b := w.mustDial(l.Addr().String()), w.accept(l)
			_, err := netip.ParseAddrPort(b.RemoteAddr().String())
			seen[b.RemoteAddr().String()] = true
			w.see(fmt.Sprint("parse ", i), err)
			w.see(fmt.Sprint("ends agree ", i), a.LocalAddr().String() == b.RemoteAddr().String() && a.RemoteAddr().String() == b.LocalAddr().String())
			w.see(fmt.Sprint("types ", i), fmt.Sprintf("%T %T %T", TCPListener(l).Addr(), TCPConn(a).LocalAddr(), TCPConn(b).RemoteAddr()))
		}
		w.see("distinct", len(seen))
	},
	"wildcard": func(w *world) {
		l := w.listen(":0" + w.freeLinkPort)
		_, port, err := net.SplitHostPort(l.Addr().String())
		must(w.t, err)
		a, b := w.mustDial(w.ip.String()+":"+port), w.accept(l)
		host, _, _ := net.SplitHostPort(b.LocalAddr().String())
		w.see("accepted at the dialled address", host == w.ip.String())
		w.see("ends agree", a.LocalAddr().String() == b.RemoteAddr().String())
		w.see("dial of the listener's address", w.tryDial(l.Addr().String(), testnet.Patience))
	},
	"names": func(w *world) {
		w.listen(w.address())
		for name, second := range map[string]netip.Addr{"second address": w.ip, "no address": testnet.Addr(w.t)} {
			w.see(name+" serves", w.tryDial(nameFor(testnet.Addr(w.t), second)+":4000", testnet.Patience))
		}
		w.see("unknown name", w.tryDial("unknown.test.:4000", testnet.Patience))
		w.see("silent name server", w.tryDial("silent.test.:4000", 100*time.Millisecond))
	},
	"exit after close": func(w *world) {
		w.spawn("close")
		got, err := io.ReadAll(w.mustDial(w.address()))
		w.see("the end", err)
		w.see("bytes", len(got))
	},
	"exit without close": func(w *world) {
		w.spawn("exit")
		_, err := io.Copy(io.Discard, struct{ io.Reader }{w.echoed()})
		w.see("the end", orEOF(err))
	},
	"killed peer": func(w *world) {
		peer, c := w.spawn("echo"), w.echoed()
		must(w.t, peer.Kill())
		_, err := c.Read(make([]byte, 1))
		w.see("the end", err)
		_, _ = peer.Wait()
		w.see("write", writeUntilError(c) != "ok")
		w.see("dial", w.tryDial(w.address(), testnet.Patience))
		w.spawn("echo")
		w.see("dial after the restart", w.tryDial(w.address(), testnet.Patience))
	},
	"killed client": func(w *world) {
		l := w.listen(w.address())
		peer, c := w.spawn("dial"), w.accept(l)
		must(w.t, errors.Join(peer.Kill(), c.SetDeadline(time.Now().Add(9*time.Second)))) // before the node would give it up anyway
		_, err := c.Read(make([]byte, 1))
		w.see("the end", err)
	},
	"stopped peer": func(w *world) {
		peer, c, closing := w.spawn("echo"), w.echoed(), w.echoed()
		testnet.Stop(w.t, peer)
		write(w.t, c, "held")
		write(w.t, closing, "held")
		must(w.t, c.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
		w.see("read", readRest(c))
		w.see("dial", w.tryDial(w.address(), 500*time.Millisecond))
		w.see("close", closing.Close())
		must(w.t, errors.Join(peer.Signal(testnet.SIGCONT), c.SetReadDeadline(time.Now().Add(testnet.Patience))))
		must(w.t, closeWrite(c))
		w.see("read when it goes on", readRest(c))
	},
	"link of 4 Mbit/s": func(w *world) { w.transfer(link{bytesPerSecond: 500_000}, 300<<10) },
	"link of 100 ms":   func(w *world) { w.transfer(link{delay: 50 * time.Millisecond}, 4<<20) },
}

// transfer sends bytes over a link, to a reader that takes few at a time, and an answer back.
func (w *world) transfer(over link, size int) {
	l := w.listen(w.address())
	a, b := w.mustDial(w.relay(over)), w.accept(l)
	sent, result := bytes.Repeat([]byte("0123456"), size/7), make(chan error, 1)
	go func() {
		_, err := a.Write(sent)
		result <- errors.Join(err, closeWrite(a))
	}()
	var got bytes.Buffer
	_, err := io.CopyBuffer(struct{ io.Writer }{&got}, struct{ io.Reader }{b}, make([]byte, 512))
	w.see("read", err)
	w.see("whole", bytes.Equal(got.Bytes(), sent))
	w.see("write and close write", <-result)
	write(w.t, b, "thanks")
	w.see("close", b.Close())
	w.see("answer", readRest(a))
}

// It is not parallel, since it replaces the process's resolver.
func TestStreamIsTheTwinOfTCP(t *testing.T) {
	useNameServer(t)
	for name, script := range scripts {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tcp, stream := play(t, "tcp", script), play(t, "stream", script)
			if !slices.Equal(slices.Sorted(maps.Keys(tcp)), slices.Sorted(maps.Keys(stream))) {
				t.Fatalf("TCP saw %v, and stream %v", tcp, stream)
			}
			for what := range tcp {
				intended, differs := differences[name+"/"+what]
				if differs && (tcp[what] != intended.tcp || stream[what] != intended.stream) || !differs && tcp[what] != stream[what] {
					t.Errorf("%s: TCP saw %s, and stream %s", what, tcp[what], stream[what])
				}
			}
		})
	}
}

func (w *world) pair() (dialled, accepted net.Conn) {
	l := w.listen(w.ip.String() + ":0")
	return w.mustDial(l.Addr().String()), w.accept(l)
}

func (w *world) accept(l net.Listener) net.Conn {
	c, err := l.Accept()
	return w.keep(c, err)
}

func (w *world) mustDial(address string) net.Conn {
	return w.keep(w.dial(sessiontest.Context(w.t), address))
}

func (w *world) tryDial(address string, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(w.t.Context(), timeout)
	defer cancel()
	c, err := w.dial(ctx, address)
	if err == nil {
		w.keep(c, nil)
	}
	return err
}

// echoed returns a connection to the other process, which that has answered.
func (w *world) echoed() net.Conn {
	c := w.mustDial(w.address())
	write(w.t, c, "?")
	_, _ = c.Read(make([]byte, 1)) // a peer that exits says so again
	return c
}

func orEOF(err error) error {
	if err == nil {
		return io.EOF
	}
	return err
}

func readRest(c net.Conn) string {
	got, err := io.ReadAll(c)
	return fmt.Sprintf("%q, then %s", got, kindOf(orEOF(err)))
}

// writeUntilError takes a reset and a broken pipe for the same, since TCP gives either.
func writeUntilError(c net.Conn) string {
	for {
		if _, err := c.Write([]byte{0}); errors.Is(err, syscall.ECONNRESET) {
			return kindOf(syscall.EPIPE)
		} else if err != nil {
			return kindOf(err)
		}
	}
}

// interrupted returns the same whether or not call has blocked by then.
func interrupted(call func() string, interrupt func()) string {
	defer time.AfterFunc(20*time.Millisecond, interrupt).Stop()
	return call()
}
