package attach

import (
	"bytes"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"unsafe"

	"github.com/gords/gords/internal/arena"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/endpoint"
)

func TestLayoutIsThatOfTheFirstRelease(t *testing.T) {
	var s shared
	got := fmt.Sprint(sharedSize, unsafe.Offsetof(s.events), unsafe.Offsetof(s.reply), unsafe.Offsetof(s.reply.entries),
		unsafe.Sizeof(entry{}), unsafe.Offsetof(s.sendRing), callSize, arrivalSize, opClose)
	if want := "4462712 964 976 1064 32 6264 72 40 13"; got != want {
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
