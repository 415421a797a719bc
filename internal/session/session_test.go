package session_test

import (
	"context"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	kindHello, kindHeartbeat, kindBye, kindReset = 1, 3, 4, 5
	protocolName                                 = 'T'
)

// failures is an exchange that reports its end.
type failures chan error

func (failures) Receive(*session.Datagram) {}
func (f failures) Fail(err error)          { f <- err }

// start returns a Mux that adds x for each open, or without x sends the open back.
func start(t *testing.T, node *rds.Node, timeout time.Duration, x session.Exchange) *session.Mux {
	m := session.New(sessiontest.Socket(t, node, 0), session.Protocol{
		Name: protocolName, MaxPayload: 100, Timeout: timeout,
		Valid: func(d *session.Datagram) bool { return d.Kind == session.KindOpen },
		Open: func(s *session.Session, d *session.Datagram) session.Work {
			if x == nil {
				s.Post(d)
			} else {
				s.Accept(d.ID, x)
			}
			return nil
		},
	})
	m.Start()
	t.Cleanup(func() { m.Close() })
	return m
}

func dial(t *testing.T, m *session.Mux, to rds.Addr) (s *session.Session, err error) {
	var id uint64
	err = m.Open(sessiontest.Context(t), to, new(session.Waiter), func(in *session.Session, as uint64) session.Exchange {
		s, id = in, as
		return make(failures, 1)
	})
	if err == nil {
		s.Remove(id)
	}
	return s, err
}

func TestBadDatagramsAreCountedAndChangeNothing(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	m := start(t, node, 0, nil)
	p := sessiontest.Dial(t, node, m.Addr(), protocolName)
	with := func(offset int, value byte) []byte {
		b := p.Header(session.KindOpen, 1, 0)
		b[offset] = value
		return b
	}
	malformed := [][]byte{
		nil, with(0, 'g')[:session.HeaderLen-1], with(0, 'x'), with(1, 'X'), with(2, 2), with(3, 0), with(3, 6), with(3, 17),
		append(with(0, 'g'), make([]byte, 101)...),
	}
	for _, b := range malformed {
		p.SendRaw(b)
	}
	p.SendRaw(with(4, 1)) // of another session
	if id, _ := p.Expect(kindReset); id != 1 {
		t.Errorf("the reset names exchange %d, want 1", id)
	}
	p.Send(session.KindOpen, 7, 0, nil)
	p.Expect(session.KindOpen)
	if bad, stray := m.Malformed.Load(), m.Stray.Load(); bad != uint64(len(malformed)) || stray != 1 {
		t.Errorf("counted %d malformed and %d stray, want %d and 1", bad, stray, len(malformed))
	}
}

func TestHelloOfAnotherVersionIsAnswered(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	p := sessiontest.Dial(t, node, start(t, node, 0, nil).Addr(), protocolName)
	hello := p.Header(kindHello, 0, 0)
	hello[2] = 2
	p.SendRaw(hello)
	p.Expect(kindReset)
}

func TestCountRevealsALostDatagram(t *testing.T) {
	t.Parallel()
	node, ended := sessiontest.Node(t), make(failures, 1)
	p := sessiontest.Dial(t, node, start(t, node, time.Hour, ended).Addr(), protocolName)
	p.Send(session.KindOpen, 1, 0, nil)
	p.Send(kindHeartbeat, 2, 0, nil)
	sessiontest.WantError(t, <-ended, syscall.ECONNRESET)
}

func TestSilentPeerTimesOut(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	_, err := dial(t, start(t, node, 100*time.Millisecond, nil), sessiontest.Socket(t, node, 0).Addr())
	sessiontest.WantError(t, err, syscall.ETIMEDOUT)
}

func TestIdleSessionEndsInOrder(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	client, server := start(t, node, time.Second, nil), start(t, node, time.Second, nil)
	s, err := dial(t, client, server.Addr())
	sessiontest.Must(t, err)
	testnet.WaitFor(t, "both sides to forget each other", func() bool { return client.Peers()+server.Peers() == 0 })
	next, err := dial(t, client, server.Addr())
	sessiontest.Must(t, err)
	if next == s || s.Post(&session.Datagram{Kind: session.KindOpen}) {
		t.Error("the idle session is still in use")
	}
}

func TestPeerThatAsksAndNeverReadsIsDropped(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	m := start(t, node, 0, nil)
	m.SetMaxBacklog(100)
	flooder, other := sessiontest.Dial(t, node, m.Addr(), protocolName), sessiontest.Dial(t, node, m.Addr(), protocolName)
	sessiontest.Must(t, flooder.Socket.SetReadBuffer(4096))
	for ctx := sessiontest.Context(t); m.Refused.Load() == 0; sessiontest.Must(t, context.Cause(ctx)) {
		flooder.Send(session.KindOpen, 1, 0, nil)
		other.Send(session.KindOpen, 1, 0, nil)
		other.Expect(session.KindOpen)
	}
}

func TestCloseSaysByeOnlyIfAllWasAnswered(t *testing.T) {
	t.Parallel()
	node := sessiontest.Node(t)
	m := start(t, node, 0, make(failures, 1))
	busy := sessiontest.Dial(t, node, m.Addr(), protocolName)
	busy.Send(session.KindOpen, 1, 0, nil)
	idle := sessiontest.Dial(t, node, m.Addr(), protocolName)
	sessiontest.Must(t, m.Close())
	busy.Expect(kindReset)
	idle.Expect(kindBye)
}
