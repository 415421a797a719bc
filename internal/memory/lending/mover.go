package lending

import (
	"context"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

// mover is the engine's, with a loan for each batch.
type mover struct {
	endpoint.Mover
	port  *Port
	loans []uint64 // oldest first
}

// NewMover implements [endpoint.Port].
func (p *Port) NewMover(ctx context.Context, owner address.Socket) (endpoint.Mover, error) {
	m, err := p.Port.NewMover(ctx, owner)
	if err != nil {
		return nil, err
	}
	return &mover{Mover: m, port: p}, nil
}

func (m *mover) Start(b *endpoint.Batch) error {
	p := m.port
	p.mu.Lock()
	p.lastID++
	id := p.lastID
	p.mu.Unlock()
	m.loans = append(m.loans, id)
	for _, buf := range b.Local {
		if !arena.Holds(buf) {
			continue
		}
		if _, err := p.lender.Lend(id, buf, b.Op != mr.RemoteWrite); err != nil {
			return err
		}
	}
	return m.Mover.Start(b)
}

func (m *mover) Finish() (endpoint.Status, int, error) {
	status, refused, err := m.Mover.Finish()
	if err == nil {
		m.port.lender.End(m.loans[0], false)
		m.loans = m.loans[1:]
	}
	return status, refused, err
}

func (m *mover) Close() {
	m.Mover.Close()
	for _, id := range m.loans {
		m.port.lender.End(id, false)
	}
}
