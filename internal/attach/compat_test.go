package attach

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

func TestOffsetsAreThoseOfTheFirstRelease(t *testing.T) {
	var s shared
	got := fmt.Sprint(unsafe.Offsetof(s.events), unsafe.Offsetof(s.reply), unsafe.Offsetof(s.reply.entries),
		unsafe.Sizeof(entry{}), unsafe.Offsetof(s.sendRing))
	if want := "964 976 1064 32 6264"; got != want {
		t.Errorf("the layout is %s, want %s", got, want)
	}
}

// withoutFeatures runs a test with a node that has none, and with a client that has none.
func withoutFeatures(t *testing.T, test func(*testing.T, *host, *Port)) {
	for name, features := range map[string][2]feature{"old node": {0, allFeatures}, "old client": {allFeatures, 0}} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			h.server.mu.Lock()
			h.server.features = features[0]
			h.server.mu.Unlock()
			p, err := dialWith(Options{Node: h.addr}, features[1])
			check(t, err)
			defer p.Close()
			test(t, h, p)
		})
	}
}

func TestRDMAWithoutFeatures(t *testing.T) {
	withoutFeatures(t, func(t *testing.T, _ *host, p *Port) {
		region, err := arena.Alloc(8)
		check(t, err)
		cookie, err := p.Register(region, mr.RemoteWrite, true)
		check(t, err)
		m := datagram(p, nil, endpoint.Notify)
		m.Token, m.Transfer = 5, &endpoint.Transfer{Op: mr.RemoteWrite, Cookie: cookie, Local: [][]byte{[]byte("heap")}}
		check(t, p.Send(patient(t), m))
		_, err = p.Recv(patient(t), endpoint.Payload{}, 0)
		check(t, err)
		n, err := p.RecvNotification(patient(t), 0)
		if err != nil || n != (endpoint.Notification{Peer: p.Addr(), Token: 5}) || !bytes.HasPrefix(region, []byte("heap")) {
			t.Errorf("got %+v, %v, and the region holds %q", n, err, region)
		}
		if _, err := p.Register(make([]byte, 8), mr.RemoteWrite, true); !errors.Is(err, syscall.EFAULT) {
			t.Errorf("a use-once region on the heap gave %v", err)
		}
		if err := p.Unregister(cookie); !errors.Is(err, mr.ErrUnknownKey) || p.ledger.lending() {
			t.Errorf("Unregister = %v, and lending is %v", err, p.ledger.lending())
		}
		check(t, arena.Free(region))
	})
}

func TestWhatTheFirstReleaseLacksNamesTheRemedy(t *testing.T) {
	h, ctx, large := newHost(t), patient(t), make([]byte, wire.MaxPayload+1)
	h.server.mu.Lock()
	h.server.features = 0
	h.server.mu.Unlock()
	p := h.dial(t)
	expiring, moving := datagram(p, nil, 0), datagram(p, nil, 0)
	expiring.Expiry, moving.Transfer = time.Now(), &endpoint.Transfer{Op: mr.RemoteRead, Local: [][]byte{large}}
	_, _, atomicErr := p.Atomic(ctx, endpoint.Atomic{To: p.Addr()})
	_, rightErr := p.Register(large[:8], mr.RemoteAtomic, false)
	_, sizeErr := p.Register(large, mr.RemoteRead, false)
	for i, err := range []error{p.Send(ctx, expiring), p.Send(ctx, moving), p.Set(endpoint.PeerMonitor, 1), atomicErr, rightErr, sizeErr} {
		if !errors.Is(err, syscall.EOPNOTSUPP) || !strings.HasSuffix(err.Error(), "upgrade it") {
			t.Errorf("call %d gave %v", i, err)
		}
	}
	check(t, p.Set(endpoint.PeerMonitor, 0))
	mustEcho(t, p)
}

func TestNewErrorsKeepTheirTextForTheFirstRelease(t *testing.T) {
	for _, sentinel := range sentinels[firstSentinels:] {
		var r reply
		r.setError(sentinel)
		current := r.err()
		r.sentinel = 0
		if old := r.err(); !errors.Is(current, sentinel) || old.Error() != sentinel.Error() || !errors.Is(old, errors.Unwrap(sentinel)) {
			t.Errorf("%v became %v, and %v", sentinel, current, old)
		}
	}
}
