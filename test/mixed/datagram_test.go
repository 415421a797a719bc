//go:build linux && !gords_portable

package mixed

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"

	"github.com/gords/gords/rds"
)

const (
	roundLength = 8
	maxPayload  = 96 << 10
)

// datagrams sends numbered ones in rounds that end with Flush. Each says which was the
// last round for which that returned nil, so the receiver can notice a silent loss.
// A number's upper half tells the sender's processes apart.
func (m *member) datagrams(peer seat) attempt {
	s := m.listen(0)
	next, confirmed := m.Seed<<32, uint64(0)
	return func(ctx context.Context, random *rand.Rand) error {
		first := next
		next += roundLength
		for id := first; id < next; id++ {
			h := header{ID: id, Value: confirmed, Size: uint64(size(random, maxPayload))}
			err := s.SendMsg(ctx, &rds.Message{Addr: peer.addr(datagramPort), Data: h.encode(), More: [][]byte{pattern(id, int(h.Size))}})
			if err != nil {
				return err
			}
		}
		if err := s.Flush(ctx); err != nil {
			return err
		}
		confirmed = first
		return nil
	}
}

// A history is what has come from one socket.
type history struct {
	last uint64
	// since is the first number after the last time that this end may have lost some.
	since  uint64
	rounds map[uint64]int
}

func (m *member) checkDatagrams(s *rds.Socket) {
	type source struct {
		addr    rds.Addr
		process uint64
	}
	histories := map[source]*history{}
	message := rds.Message{Data: make([]byte, headerSize+maxPayload)}
	for {
		err := s.RecvMsg(context.Background(), &message)
		if errors.Is(err, rds.ErrNodeRestarted) {
			for _, past := range histories {
				past.since = 0
			}
			continue
		}
		must(err)
		h, body := decode(message.Data[:message.N])
		if !bytes.Equal(body, pattern(h.ID, int(h.Size))) {
			violation("datagram %#x from %v is damaged", h.ID, message.Addr)
		}
		from := source{message.Addr, h.ID >> 32}
		if histories[from] == nil {
			histories[from] = &history{rounds: map[uint64]int{}}
		}
		histories[from].add(h, message.Addr)
	}
}

func (past *history) add(h header, from rds.Addr) {
	if h.ID <= past.last {
		violation("datagram %#x from %v came after %#x", h.ID, from, past.last)
	}
	past.last = h.ID
	if past.since == 0 {
		past.since = h.ID
	}
	past.rounds[h.ID-h.ID%roundLength]++
	if h.Value >= past.since && past.rounds[h.Value] != roundLength {
		violation("Flush at %v returned nil for round %#x, of which %d datagrams came", from, h.Value, past.rounds[h.Value])
	}
}
