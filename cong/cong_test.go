package cong_test

import (
	"bytes"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gords/gords/cong"
)

func TestPortsHaveLinuxsBitOrder(t *testing.T) {
	var m cong.Map
	for _, port := range []uint16{2, 15, 4000, 65535} {
		m.Set(port, true)
	}
	want := make([]byte, cong.Size)
	want[0], want[1], want[500], want[8191] = 0x04, 0x80, 0x01, 0x80
	if got := m.Append([]byte{9}); got[0] != 9 || !bytes.Equal(got[1:], want) {
		t.Errorf("the wire form begins %x and ends %x", got[:4], got[len(got)-1:])
	}
}

var ports = rapid.OneOf(rapid.Uint16Range(0, 17), rapid.Uint16())

func TestAMapIsASetOfPorts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var m, copied cong.Map
		model := map[uint16]bool{}
		t.Repeat(map[string]func(*rapid.T){
			"set": func(t *rapid.T) {
				port, on := ports.Draw(t, "port"), rapid.Bool().Draw(t, "on")
				if changed := m.Set(port, on); changed != (model[port] != on) || m.Congested(port) != on {
					t.Fatalf("setting port %d to %v: changed is %v", port, on, changed)
				}
				if model[port] = true; !on {
					delete(model, port)
				}
			},
			"go on with a copy from the wire": func(t *rapid.T) {
				if err := copied.Replace(m.Append(nil)); err != nil {
					t.Fatal(err)
				}
				m, copied = copied, m
			},
			"": func(t *rapid.T) {
				if got, want := slices.Collect(m.Ports()), slices.Sorted(maps.Keys(model)); !slices.Equal(got, want) || m.Len() != len(want) {
					t.Fatalf("the map holds %d ports %v, want %v", m.Len(), got, want)
				}
			},
		})
	})
}

func TestExactlyTheWaitersOfClearPortsWakeOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var waiters cong.Waiters[int]
		model, next := map[int]uint16{}, 0
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				next++
				model[next] = ports.Draw(t, "port")
				waiters.Add(model[next], next)
			},
			"remove": func(t *rapid.T) {
				who := rapid.IntRange(0, next).Draw(t, "who")
				waiters.Remove(who)
				delete(model, who)
			},
			"wake": func(t *rapid.T) {
				var m cong.Map
				for _, port := range rapid.SliceOf(ports).Draw(t, "congested") {
					m.Set(port, true)
				}
				waiters.Wake(&m, func(who int) {
					if port, waits := model[who]; !waits || m.Congested(port) {
						t.Fatalf("waiter %d woke without cause", who)
					}
					delete(model, who)
				})
				for who, port := range model {
					if !m.Congested(port) {
						t.Fatalf("waiter %d sleeps on, though port %d is clear", who, port)
					}
				}
			},
		})
	})
}

func FuzzReplace(f *testing.F) {
	f.Add([]byte{}, true)
	f.Add([]byte{0x04, 0xff}, true)
	f.Add(make([]byte, cong.Size+1), false)
	f.Fuzz(func(t *testing.T, data []byte, pad bool) {
		if pad {
			data = append(bytes.Clone(data), make([]byte, cong.Size)...)[:cong.Size]
		}
		var m cong.Map
		m.Set(4000, true)
		want := m.Append(nil)
		if err := m.Replace(data); (err == nil) != (len(data) == cong.Size) {
			t.Fatalf("%d bytes gave %v", len(data), err)
		} else if err == nil {
			want = data
		}
		if !bytes.Equal(m.Append(nil), want) || m.Len() != len(slices.Collect(m.Ports())) {
			t.Errorf("the map of %d ports is not the last good one", m.Len())
		}
	})
}
