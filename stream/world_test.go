package stream

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// twin is one of the two networks that the scripts are played on.
type twin struct {
	bind func(address string) (net.Listener, error)
	dial func(ctx context.Context, address string) (net.Conn, error)
	// tcpPort is where the TCP connections to port 4000 really go.
	tcpPort      uint16
	freeLinkPort string
}

var twins = map[string]twin{
	"tcp": {
		func(address string) (net.Listener, error) { return net.Listen("tcp", address) },
		func(ctx context.Context, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		},
		4000, "",
	},
	"stream": {Listen, func(ctx context.Context, address string) (net.Conn, error) { return Dial(ctx, "", address) }, rds.DefaultPort, "@0"},
}

// world is one playing of a script.
type world struct {
	twin
	t       *testing.T
	network string
	ip      netip.Addr
	seen    map[string]string
}

func play(t *testing.T, network string, script func(*world)) map[string]string {
	w := &world{twins[network], t, network, testnet.Addr(t), map[string]string{}}
	script(w)
	return w.seen
}

func (w *world) see(what string, result any) {
	if err, isError := result.(error); isError || result == nil {
		result = kindOf(err)
	}
	w.seen[what] = fmt.Sprint(result)
}

// kindOf is what a program can tell of an error.
func kindOf(err error) string {
	if err == nil {
		return "ok"
	}
	for kind, target := range map[string]error{
		"EOF": io.EOF, "closed": net.ErrClosed, "reset": syscall.ECONNRESET, "refused": syscall.ECONNREFUSED, "broken pipe": syscall.EPIPE,
	} {
		if errors.Is(err, target) {
			return kind
		}
	}
	if failure, ok := errors.AsType[net.Error](err); ok && failure.Timeout() || errors.Is(err, syscall.ETIMEDOUT) {
		return "timeout"
	}
	if failure, ok := errors.AsType[*net.DNSError](err); ok && failure.IsNotFound {
		return "no such host"
	}
	return err.Error()
}

func (w *world) address() string { return w.ip.String() + ":4000" }

func (w *world) listen(address string) net.Listener {
	l, err := w.bind(address)
	must(w.t, err)
	w.t.Cleanup(func() { l.Close() })
	return l
}

func (w *world) keep(c net.Conn, err error) net.Conn {
	w.t.Helper()
	must(w.t, err)
	w.t.Cleanup(func() { c.Close() })
	must(w.t, c.SetDeadline(time.Now().Add(testnet.Patience)))
	return c
}

const peerEnv = "GORDS_TWIN_PEER"

// spawn has another process listen at the world's address, or dial it.
func (w *world) spawn(role string) *os.Process {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), fmt.Sprint(peerEnv, "=", w.network, " ", w.address(), " ", role), "GORACE=atexit_sleep_ms=0")
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, testnet.Mortal()
	output, err := cmd.StdoutPipe()
	must(w.t, errors.Join(err, cmd.Start()))
	w.t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	_, err = bufio.NewReader(output).ReadString('\n')
	must(w.t, err)
	return cmd.Process
}

// becomePeerIfAsked is the process of spawn.
func becomePeerIfAsked() {
	words := strings.Fields(os.Getenv(peerEnv))
	if len(words) == 0 {
		return
	}
	if words[2] == "dial" {
		c, err := twins[words[0]].dial(context.Background(), words[1])
		if err == nil {
			fmt.Println("ready")
			_, err = c.Read(make([]byte, 1))
		}
		log.Fatal(err)
	}
	l, err := twins[words[0]].bind(words[1])
	for fmt.Println("ready"); err == nil; {
		var c net.Conn
		if c, err = l.Accept(); err != nil {
			break
		}
		switch words[2] {
		case "close":
			_, err = c.Write(make([]byte, 1<<20))
			if err = errors.Join(err, c.Close()); err == nil {
				os.Exit(0)
			}
		case "exit":
			_, _ = c.Read(make([]byte, 1))
			os.Exit(0)
		default:
			go func() {
				_, _ = io.Copy(c, c) // the other end reports it
				c.Close()
			}()
		}
	}
	log.Fatal(err)
}

// link is what each direction of a relay does to its bytes.
type link struct {
	delay          time.Duration
	bytesPerSecond int
}

// relay returns an address that leads to the world's over a link.
func (w *world) relay(over link) string {
	ip := testnet.Addr(w.t)
	l, err := net.Listen("tcp", netip.AddrPortFrom(ip, w.tcpPort).String())
	must(w.t, err)
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for near, err := l.Accept(); err == nil; near, err = l.Accept() {
			context.AfterFunc(ctx, func() { near.Close() })
			if far, err := net.Dial("tcp", netip.AddrPortFrom(w.ip, w.tcpPort).String()); err == nil {
				context.AfterFunc(ctx, func() { far.Close() })
				running.Go(func() { over.carry(near, far) })
				running.Go(func() { over.carry(far, near) })
			}
		}
	})
	w.t.Cleanup(func() {
		l.Close()
		stop()
		running.Wait()
	})
	return ip.String() + ":4000"
}

func (l link) carry(from, to net.Conn) {
	type packet struct {
		data []byte
		due  time.Time
	}
	packets := make(chan packet, 1024)
	go func() {
		defer close(packets)
		for free := time.Now(); ; {
			data := make([]byte, 16<<10)
			n, err := from.Read(data)
			if err != nil {
				return
			}
			if now := time.Now(); now.After(free) {
				free = now
			}
			if l.bytesPerSecond > 0 {
				free = free.Add(time.Duration(n) * time.Second / time.Duration(l.bytesPerSecond))
			}
			packets <- packet{data[:n], free.Add(l.delay)}
		}
	}()
	for p := range packets {
		time.Sleep(time.Until(p.due))
		_, _ = to.Write(p.data) // the ends notice
	}
	_ = closeWrite(to)
}

// nameFor returns a name that the server of useNameServer resolves to the addresses.
func nameFor(first, second netip.Addr) string {
	return fmt.Sprintf("x%x%x.test.", first.AsSlice(), second.AsSlice())
}

// useNameServer answers the process's questions without a network: see nameFor. It never
// answers for silent.test, and knows no other name.
func useNameServer(t *testing.T) {
	before := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = before })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		near, far := net.Pipe()
		go func() {
			defer far.Close()
			question := make([]byte, 512)
			n, _ := far.Read(question)
			if strings.Contains(string(question), "silent") {
				<-ctx.Done()
			} else if n > 0 {
				answer := answerQuestion(question[2:n])
				_, _ = far.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(answer))), answer...))
			}
		}()
		return near, nil
	}}
}

func answerQuestion(q []byte) []byte {
	const headerLen, typeA, noSuchName = 12, 1, 3
	nameEnd := headerLen + strings.IndexByte(string(q[headerLen:]), 0) + 1
	answer := append([]byte{q[0], q[1], 0x85, 0x80, 0, 1, 0, 0, 0, 0, 0, 0}, q[headerLen:nameEnd+4]...)
	var ips []byte
	if _, err := fmt.Sscanf(string(q[headerLen+1:][:q[headerLen]]), "x%x", &ips); err != nil {
		answer[3] |= noSuchName
	}
	for ; len(ips) >= 4 && q[nameEnd+1] == typeA; ips = ips[4:] {
		answer[7]++
		answer = append(append(answer, 0xc0, headerLen, 0, typeA, 0, 1, 0, 0, 0, 0, 0, 4), ips[:4]...)
	}
	return answer
}
