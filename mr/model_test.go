package mr

import (
	"errors"
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

type modelRegion struct {
	cookie  Cookie
	owner   uint16
	buf     []byte
	access  Access
	useOnce bool
	live    bool
}

// model is a list of every region that was ever made, searched from end to end.
type model struct {
	config  Config
	table   *Table
	device  *fakeDevice
	memory  []byte
	regions []*modelRegion
}

func TestTableAgreesWithModel(t *testing.T) {
	memory := make([]byte, 32<<10)
	rapid.Check(t, func(t *rapid.T) {
		m := &model{memory: memory, config: Config{
			Limit:          rapid.IntRange(1, 20).Draw(t, "limit"),
			MaxPinnedBytes: rapid.Int64Range(16<<10, 256<<10).Draw(t, "bytes"),
			Lazy:           rapid.Bool().Draw(t, "lazy"),
		}}
		m.table = NewTable(m.config)
		defer m.table.SetRegistrar(nil)
		t.Repeat(map[string]func(*rapid.T){
			"register": m.register, "register more": m.register, "free": m.free, "spend": m.spend,
			"free all": m.freeAll, "resolve": m.resolve, "change device": m.changeDevice, "": m.check,
		})
	})
}

func drawOwner(t *rapid.T) uint16  { return rapid.Uint16Range(1, 2).Draw(t, "owner") }
func drawAccess(t *rapid.T) Access { return Access(rapid.Uint8Range(1, 3).Draw(t, "access")) }

func (m *model) drawRegion(t *rapid.T) *modelRegion {
	if len(m.regions) == 0 {
		t.Skip("no region yet")
	}
	return rapid.SampledFrom(m.regions).Draw(t, "region")
}

func (m *model) live() (keys []uint32, bytes int64) {
	for _, r := range m.regions {
		if r.live {
			keys, bytes = append(keys, r.cookie.Key()), bytes+int64(len(r.buf))
		}
	}
	slices.Sort(keys)
	return keys, bytes
}

func (m *model) register(t *rapid.T) {
	r := &modelRegion{owner: drawOwner(t), access: drawAccess(t), useOnce: rapid.Bool().Draw(t, "once"), live: true}
	r.buf = m.memory[rapid.IntRange(0, 5000).Draw(t, "start"):][:rapid.IntRange(1, 16<<10).Draw(t, "size")]
	keys, bytes := m.live()
	var err error
	r.cookie, err = m.table.Register(r.owner, r.buf, r.access, r.useOnce)
	if len(keys) == m.config.Limit || bytes+int64(len(r.buf)) > m.config.MaxPinnedBytes {
		if !errors.Is(err, ErrPoolFull) {
			t.Fatalf("Register in a full pool = %v", err)
		}
		return
	}
	if err != nil || r.cookie == 0 || slices.Contains(keys, r.cookie.Key()) || r.cookie.Domain() != m.table.Domain() {
		t.Fatalf("Register = %#x, %v beside keys %#x in domain %d", r.cookie, err, keys, m.table.Domain())
	}
	// A domain can come round again, and with it, very rarely, a whole cookie.
	m.regions = slices.DeleteFunc(m.regions, func(old *modelRegion) bool { return old.cookie == r.cookie })
	m.regions = append(m.regions, r)
}

func (m *model) free(t *rapid.T) {
	r, owner, invalidate := m.drawRegion(t), drawOwner(t), rapid.Bool().Draw(t, "invalidate")
	want := ErrUnknownKey
	if r.live && r.owner == owner {
		r.live, want = false, nil
	}
	if err := m.table.Free(owner, r.cookie, invalidate); !errors.Is(err, want) {
		t.Fatalf("Free = %v, want %v", err, want)
	}
	if dirty := total(m.table).Dirty; dirty != 0 && (invalidate || !m.config.Lazy) {
		t.Fatalf("%d regions are dirty after an invalidating free", dirty)
	}
}

func (m *model) spend(t *rapid.T) {
	key, owner, want := m.drawRegion(t).cookie.Key(), drawOwner(t), false
	for _, r := range m.regions {
		if r.live && r.cookie.Key() == key && r.owner == owner && r.useOnce {
			r.live, want = false, true
		}
	}
	if got := m.table.spend(owner, key); got != want {
		t.Fatalf("Spend = %v", got)
	}
}

func (m *model) freeAll(t *rapid.T) {
	owner := drawOwner(t)
	for _, r := range m.regions {
		r.live = r.live && r.owner != owner
	}
	m.table.FreeAll(owner)
	if slices.ContainsFunc(m.table.Regions(0, math.MaxUint32), func(r Region) bool { return r.Port == owner }) {
		t.Fatal("the owner still has regions")
	}
}

func (m *model) resolve(t *rapid.T) {
	r, owner, access := m.drawRegion(t), drawOwner(t), drawAccess(t)
	offset, length := rapid.IntRange(-1, len(r.buf)+1).Draw(t, "offset"), rapid.IntRange(-1, len(r.buf)+1).Draw(t, "length")
	var want error
	if !r.live || r.owner != owner {
		want = ErrUnknownKey
	} else if access&r.access != access || offset < 0 || length < 0 || offset+length > len(r.buf) {
		want = ErrAccess
	}
	got, err := m.table.Resolve(owner, r.cookie, uint64(offset), length, access)
	if !errors.Is(err, want) {
		t.Fatalf("Resolve = %v, want %v", err, want)
	}
	if err == nil && (len(got) != length || cap(got) != length || length > 0 && &got[0] != &r.buf[offset]) {
		t.Fatal("Resolve returned other bytes")
	}
	if _, err := m.table.Resolve(owner, r.cookie^1<<32, 0, 0, access); !errors.Is(err, ErrUnknownKey) {
		t.Fatalf("Resolve with half of the cookie = %v", err)
	}
}

func (m *model) changeDevice(t *rapid.T) {
	former := m.device
	if rapid.Bool().Draw(t, "present") {
		m.device = newFakeDevice()
		m.table.SetRegistrar(m.device)
	} else {
		m.device = nil
		m.table.SetRegistrar(nil)
	}
	if former != nil && former.held() != 0 {
		t.Fatalf("the former device holds %d keys", former.held())
	}
	if domain := m.table.Domain(); (domain != 0) != (m.device != nil) {
		t.Fatalf("domain %d with device %v", domain, m.device)
	}
}

func (m *model) check(t *rapid.T) {
	want, _ := m.live()
	var got []uint32
	var dirty int
	var bytes int64
	for _, r := range m.table.Regions(0, math.MaxUint32) {
		if bytes += int64(r.Size); r.State == "dirty" {
			dirty++
		} else {
			got = append(got, r.Key)
		}
	}
	if pool := total(m.table); !slices.Equal(got, want) || pool.InUse != len(want) || pool.Dirty != dirty || pool.Bytes != bytes {
		t.Fatalf("keys %#x and pool %+v, want keys %#x", got, pool, want)
	}
	for _, r := range m.regions {
		if m.table.Owns(r.owner, r.cookie) != r.live {
			t.Fatalf("Owns(%#x) is not %v", r.cookie, r.live)
		}
		onDevice := r.live && r.cookie.Domain() == m.table.Domain()
		if m.device != nil && !m.config.Lazy && !r.live && r.cookie.Domain() != m.table.Domain() && m.device.reaches(r.cookie, len(r.buf)) {
			t.Fatalf("the freed cookie %#x works", r.cookie)
		}
		if m.device != nil && onDevice && !m.device.reaches(r.cookie, 1) && m.domainsInUse() < 14 {
			t.Fatalf("the live cookie %#x does not work", r.cookie)
		}
	}
}

func (m *model) domainsInUse() int {
	domains := map[uint8]bool{}
	for _, r := range m.regions {
		domains[r.cookie.Domain()] = true
	}
	return len(domains)
}
