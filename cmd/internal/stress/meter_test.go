//go:build linux && !gords_portable

package stress

import (
	"strings"
	"testing"
	"time"
)

func TestSummaryShowsRatesAndPercentiles(t *testing.T) {
	var m meter
	s := sample{counts: counts{sent: 1000, received: 500, bytes: 4096, rdmaIn: 8192, rdmaOut: 16384, sendTime: 3 * time.Millisecond}}
	for i := range 1000 {
		s.roundTrips = append(s.roundTrips, time.Duration(10*(1+i/900+i/995)))
	}
	s.roundTrips[999] = 100 * time.Millisecond
	m.add(&s)
	var sum tally
	m.drain(&sum, nil)
	m.drain(&sum, nil)

	var out strings.Builder
	r := reporter{Config: &Config{Options: Options{Tasks: 1, Vector: 2}, Stdout: &out}}
	res := r.result("summary", &sum, 2*time.Second, cpuTimes{})
	res.Histogram = sum.rows[:]
	r.summary(&res)
	for _, want := range []string{
		strings.Repeat("-", 45) + "\n   1    500    250       2.00       2.00       4.00    3.00   100.01 -1.00  (average)\n",
		"rtt us: p50 0.01, p99 0.02, p99.9 0.03, max 100",
		"[     1 -      2] \t\t      999 \t\t (99.90%)\n",
		"[ 32768 -  65536] \t\t        1 \t\t (0.10%)\n",
	} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("%q is missing from:\n%s", want, &out)
		}
	}
}

func TestKeyOMeterFindsTheSoonestReuse(t *testing.T) {
	var k keyOMeter
	k.add([]issuedKey{{1, 90}, {2, 20}, {1, 10}})
	k.add([]issuedKey{{1, 120}, {3, 121}, {2, 130}})
	if k.Issued != 6 || k.Reused != 3 || k.Soonest != 30 || k.SoonestMicros != 0.03 {
		t.Errorf("got %+v", k)
	}
}
