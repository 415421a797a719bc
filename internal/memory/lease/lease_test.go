package lease

import (
	"bytes"
	"testing"

	"github.com/gords/gords/mr"
)

// holder counts how often it is told to return a lease.
type holder struct{ returned int }

func (h *holder) Return(*Lease) { h.returned++ }

func TestRevokeReachesExactlyThoseWhoStillHold(t *testing.T) {
	var l Lease
	var finished, busy, late holder
	l.Hold(&finished)
	l.Hold(&busy)
	l.Drop(&finished)
	if !l.Held() || !l.Use(func() {}) {
		t.Fatal("a new lease is not in force")
	}
	l.Revoke()
	l.Revoke()
	if finished.returned != 0 || busy.returned != 1 || l.Held() {
		t.Errorf("a holder that had finished was told %d times, and a busy one %d", finished.returned, busy.returned)
	}
	if l.Hold(&late) || l.Use(func() { t.Error("revoked memory was used") }) {
		t.Error("a revoked lease is in force")
	}
	l.Renew()
	if !l.Hold(&late) {
		t.Error("a renewed lease is not in force")
	}
}

func TestEveryEndOfARegionRevokesItsLease(t *testing.T) {
	const owner = 7
	for name, end := range map[string]func(*Regions, mr.Cookie){
		"free":     func(r *Regions, c mr.Cookie) { _ = r.Free(owner, c, false) },
		"spend":    func(r *Regions, c mr.Cookie) { r.Spend(owner, c.Key()) },
		"free all": func(r *Regions, _ mr.Cookie) { r.FreeAll(owner) },
	} {
		r, link := NewRegions(mr.Config{}), new(holder)
		cookie, err := r.Table.Register(owner, []byte("abcd"), mr.RemoteRead, true)
		if err != nil {
			t.Fatal(err)
		}
		for _, refused := range []Target{
			r.Resolve(owner+1, cookie, 0, 1, mr.RemoteRead), r.Resolve(owner, cookie, 0, 5, mr.RemoteRead), r.Resolve(owner, cookie, 0, 1, mr.RemoteWrite),
		} {
			if refused.Allowed() {
				t.Errorf("%s: another owner, range or right was allowed", name)
			}
		}
		target := r.Resolve(owner, cookie, 1, 3, mr.RemoteRead)
		if string(target.Data) != "bc" || !target.Lease.Hold(link) {
			t.Fatalf("%s: resolved to %q", name, target.Data)
		}
		end(r, cookie)
		if after := r.Resolve(owner, cookie, 1, 3, mr.RemoteRead); link.returned != 1 || after.Allowed() {
			t.Errorf("%s: the link was told %d times, and a later read got %q", name, link.returned, after.Data)
		}
	}
}

func TestForeignAndMovedRegionsGoToTheKeeper(t *testing.T) {
	r, o := NewRegions(mr.Config{}), new(slowOwner)
	k := NewKeeper(o)
	r.SetKeeper(1, k)
	foreign, _ := r.Table.RegisterForeign(1, 0, 8, mr.RemoteRead, false)
	shared, _ := r.Table.Register(1, make([]byte, 8), mr.RemoteRead, false)
	direct := r.Resolve(1, shared, 0, 8, mr.RemoteRead)
	if r.Resolve(1, foreign, 0, 8, mr.RemoteRead).Keeper != k || direct.Keeper != nil || direct.Witness.Moved() {
		t.Error("a foreign region is not the keeper's, or a shared one is")
	}
	o.moved = true
	if r.Resolve(1, shared, 0, 8, mr.RemoteRead).Keeper != k || !direct.Witness.Moved() {
		t.Error("the node goes on using pages that have moved")
	}
	r.FreeAll(1)
	if r.Keeper(1) != nil {
		t.Error("the next owner of the port would get this keeper")
	}
}

func TestApply(t *testing.T) {
	for _, size := range []int{1, 64, 4096 + 64 + 3} {
		memory, data := make([]byte, size+1), bytes.Repeat([]byte("0123456"), size)[:size]
		(&Operation{Kind: mr.RemoteWrite, Data: data}).Apply(memory[:size])
		read := Operation{Kind: mr.RemoteRead, Data: make([]byte, size)}
		read.Apply(memory[:size])
		if !bytes.Equal(read.Data, data) || memory[size] != 0 {
			t.Errorf("%d bytes did not come back as they were written", size)
		}
	}
	word := make([]byte, WordSize)
	for _, step := range []struct {
		op  Operation
		old uint64
	}{
		{Operation{Operand: 5}, 0},
		{Operation{Swap: true, Compare: 4, Operand: 9}, 5},
		{Operation{Swap: true, Compare: 5, Operand: 7}, 5},
		{Operation{}, 7},
	} {
		step.op.Kind = mr.RemoteAtomic
		step.op.Apply(word[:step.op.Size()])
		if step.op.Old != step.old {
			t.Errorf("%+v, want it to find %d", step.op, step.old)
		}
	}
}
