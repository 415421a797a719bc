//go:build linux && !gords_portable

package mixed

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/call"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/stream"
)

// A member reports one event on a line. Any other line fails the test.
const (
	eventSucceeded = "succeeded"
	eventFailed    = "failed" // as faults allow
	eventRan       = "ran"
	eventNotRun    = "not-run"
)

// The ports of a member, from its first.
const (
	datagramPort = iota
	memoryPort
	streamPort
	callPort
)

const (
	// attemptTime is how long one piece of work may take before it counts as failed.
	attemptTime = 3 * time.Second
	// rest between attempts leaves the processors to other tests.
	rest = 40 * time.Millisecond
)

type seat struct {
	IP        netip.Addr
	FirstPort uint16
	Attached  bool
	LinkPort  rds.NodeID
	// Wildcard means that the member binds all addresses, and is asked at IP.
	Wildcard bool
	// Client means that the member only asks others, who see it at IP.
	Client bool
}

func (s seat) addr(port uint16) rds.Addr {
	return rds.Addr{IP: s.IP, Port: s.FirstPort + port, Node: s.LinkPort}
}

// local returns what the member binds.
func (s seat) local() address.Node {
	if s.Wildcard || s.Client {
		return address.Node{IP: netip.IPv6Unspecified(), ID: s.LinkPort}
	}
	return address.Node{IP: s.IP, ID: s.LinkPort}
}

type order struct {
	Seats                       []seat
	Self                        int
	Seed                        uint64
	Certificate, Key, Authority string
}

type member struct {
	order
	config  rds.Config
	node    *rds.Node // nil if attached, or a client
	streams *stream.Endpoint
	calls   *call.Endpoint
}

// An attempt is one piece of work with a peer. It returns the errors that faults may
// cause, and reports wrong results as violations.
type attempt func(ctx context.Context, random *rand.Rand) error

var workloads = []struct {
	name    string
	prepare func(m *member, peer seat) attempt
}{
	{"datagrams", (*member).datagrams},
	{"write", lendFor(writeRegion)},
	{"read", lendFor(readRegion)},
	{"atomics", lendFor(addToRegion)},
	{"ranges", lendFor(scatterRegion)},
	{"stream", (*member).stream},
	{"call", (*member).call},
}

func violation(format string, args ...any) {
	fmt.Printf("violation: "+format+"\n", args...)
	os.Exit(1)
}

func must(err error) {
	if err != nil {
		violation("%v", err)
	}
}

func runMember(text string) {
	m := &member{}
	must(json.Unmarshal([]byte(text), &m.order))
	m.join()
	go m.checkDatagrams(m.listen(m.seat().FirstPort + datagramPort))
	go m.serveMemory(m.listen(m.seat().FirstPort + memoryPort))
	m.serveStreams()
	m.serveCalls()
	for peer, s := range m.Seats {
		for i, w := range workloads {
			if peer != m.Self && !s.Client {
				go repeat(fmt.Sprint(w.name, " ", peer), w.prepare(m, s), rand.New(rand.NewPCG(m.Seed, uint64(peer<<8|i))))
			}
		}
	}
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); {
		m.resetLinks()
	}
	os.Exit(0)
}

func (m *member) seat() seat { return m.Seats[m.Self] }

func (m *member) join() {
	if m.seat().Attached {
		m.config = rds.Config{AttachOnly: true, Reattach: true}
		return
	}
	config := rds.Config{Logger: zap.NewNop()}
	if m.Certificate != "" {
		certificate, err := tls.LoadX509KeyPair(m.Certificate, m.Key)
		must(err)
		root, err := os.ReadFile(m.Authority)
		must(err)
		config.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}, RootCAs: x509.NewCertPool()}
		config.TLS.RootCAs.AppendCertsFromPEM(root)
	}
	if m.seat().Client {
		m.config = config
		return
	}
	var err error
	m.node, err = rds.NewNode(m.seat().local().String(), &config)
	must(err)
}

// listen waits for an rdsd that is away, or has yet to notice the end of our last process.
func (m *member) listen(port uint16) *rds.Socket {
	if m.seat().Client {
		port = 0
	}
	for {
		s, err := m.config.Listen(m.seat().local().Socket(port).String())
		if !errors.Is(err, syscall.ENETDOWN) && !errors.Is(err, syscall.EADDRINUSE) {
			must(err)
			return s
		}
		time.Sleep(rest)
	}
}

func (m *member) resetLinks() {
	for _, peer := range m.Seats {
		if m.node != nil {
			_ = m.node.Reset(peer.IP, 0) // the link may be down already
		}
	}
}

func repeat(name string, try attempt, random *rand.Rand) {
	for {
		ctx, cancel := context.WithTimeout(context.Background(), attemptTime)
		if err := try(ctx, random); err != nil {
			fmt.Printf("%s %s: %q\n", eventFailed, name, err)
		} else {
			fmt.Println(eventSucceeded, name)
		}
		cancel()
		time.Sleep(rest)
	}
}

// size returns a number from 1 to limit, as often small as large.
func size(random *rand.Rand, limit int) int { return 1 + random.IntN(min(limit, 2<<random.IntN(20))) }

// pattern returns bytes that only this id and size give.
func pattern(id uint64, size int) []byte {
	var seed [32]byte
	binary.BigEndian.PutUint64(seed[:], id)
	binary.BigEndian.PutUint64(seed[8:], uint64(size))
	b := make([]byte, size)
	_, _ = rand.NewChaCha8(seed).Read(b) // it cannot fail
	return b
}

// A header begins each request.
type header struct{ ID, Value, Size uint64 }

const headerSize = 24

func (h header) encode() []byte {
	b, err := binary.Append(nil, binary.BigEndian, h)
	must(err)
	return b
}

func decode(b []byte) (h header, body []byte) {
	n, err := binary.Decode(b, binary.BigEndian, &h)
	must(err)
	return h, b[n:]
}
