package exporter

import (
	"math"
	"slices"
	"time"

	"golang.org/x/time/rate"
)

// quota bounds the rows that get series of their own: in one scrape, and over time,
// since Prometheus keeps a series long after its socket has closed.
type quota struct {
	chosen map[string]bool // in the last scrape
	// newcomers grows by the limit in an hour. Its lower half is kept for rows in trouble.
	newcomers *rate.Limiter
}

// candidate describes a row. Rows with the same id would have the same labels.
type candidate struct {
	id       string
	troubled bool
}

// choose returns up to limit rows: first those in trouble, then those that it chose last time.
func choose[Row any](q *quota, now time.Time, limit int, rows []Row, describe func(*Row) candidate) []*Row {
	if limit <= 0 {
		return nil
	}
	if q.newcomers == nil {
		q.newcomers = rate.NewLimiter(rate.Limit(float64(limit)/time.Hour.Seconds()), 2*min(limit, math.MaxInt/2))
	}
	type entry struct {
		candidate
		row *Row
	}
	entries := make([]entry, len(rows))
	for i := range rows {
		entries[i] = entry{describe(&rows[i]), &rows[i]}
	}
	rank := func(e entry) int { return 2*oneIf(e.troubled) + oneIf(q.chosen[e.id]) }
	slices.SortStableFunc(entries, func(a, b entry) int { return rank(b) - rank(a) })

	var picked []*Row
	chosen := map[string]bool{}
	for _, e := range entries {
		if len(picked) == limit {
			break
		}
		if chosen[e.id] {
			continue
		}
		if !q.chosen[e.id] {
			reserved := limit * oneIf(!e.troubled)
			if q.newcomers.TokensAt(now) < float64(reserved)+1 {
				continue
			}
			q.newcomers.AllowN(now, 1)
		}
		chosen[e.id] = true
		picked = append(picked, e.row)
	}
	q.chosen = chosen
	return picked
}
