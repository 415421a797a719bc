package path

import (
	"testing"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/mr"
)

// write starts a silent one from a to b, and returns the byte that it sets.
func (w *pair) write() []byte {
	region := make([]byte, 8)
	op := endpoint.Transfer{Op: mr.RemoteWrite, Cookie: w.register(w.b, region), Local: [][]byte{{1}}, Silent: true}
	w.must(w.a.flow.Send(&endpoint.Outgoing{Transfer: &op}, sendq.Ticket{}, Mode{}))
	w.settle()
	return region
}

func TestWriteWaitsForOneThatWasWithdrawnOnAnotherPath(t *testing.T) {
	for name, end := range map[string]func(slow *pair){
		"it arrives": func(slow *pair) { slow.b.pipe.held = false },
		"its link is replaced": func(slow *pair) {
			slow.a.Drop(ErrReset)
			slow.b.pipe.held = false
			slow.settle()
			slow.connect(asGords)
		},
		"its link stays away": func(slow *pair) {
			slow.a.Drop(ErrReset)
			slow.b.pipe.held = false
			slow.settle()
			slow.tick(TicksPerTimeout+1, slow.a)
		},
	} {
		t.Run(name, func(t *testing.T) {
			slow, fast := newPair(t).connect(asGords), newPair(t).connect(asGords)
			fast.a.abandoned = slow.a.abandoned
			slow.b.pipe.held = true
			slow.write()
			slow.a.flow.Withdraw(endpoint.Canceled, nil)
			later := fast.write()
			if later[0] != 0 {
				t.Fatal("the later write has overtaken")
			}
			end(slow)
			slow.settle()
			fast.settle()
			if later[0] != 1 {
				t.Error("the later write is still held")
			}
		})
	}
}
