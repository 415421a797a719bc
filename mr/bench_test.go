package mr

import "testing"

func filled(tb testing.TB, regions int) *Table {
	tb.Helper()
	table, buf := NewTable(Config{Limit: regions + 1}), make([]byte, 64)
	for range regions {
		if _, err := table.Register(1, buf, RemoteRead, false); err != nil {
			tb.Fatal(err)
		}
	}
	return table
}

func registerAndFree(tb testing.TB, table *Table, buf []byte) {
	cookie, err := table.Register(2, buf, RemoteWrite, true)
	if err == nil {
		err = table.Free(2, cookie, false)
	}
	if err != nil {
		tb.Fatal(err)
	}
}

func TestRegisterAndFreeDoNotAllocate(t *testing.T) {
	table, buf := filled(t, 1000), make([]byte, 8192)
	if allocations := testing.AllocsPerRun(1000, func() { registerAndFree(t, table, buf) }); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func BenchmarkRegisterAndFreeAmong100000(b *testing.B) {
	table, buf := filled(b, 100_000), make([]byte, 8192)
	b.ReportAllocs()
	for b.Loop() {
		registerAndFree(b, table, buf)
	}
}

func BenchmarkList100000(b *testing.B) {
	table := filled(b, 100_000)
	for b.Loop() {
		table.Regions(0, 1<<32-1)
	}
}
