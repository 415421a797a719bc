package sendq

import (
	"time"

	"github.com/google/btree"

	"github.com/gords/gords/internal/core/endpoint"
)

// Expiring reports whether anything that has not left has an expiry.
func (q *Queue) Expiring() bool { return q.expiring != nil && q.expiring.Len() > 0 }

// Expire fails what has not left by now. It returns when it is due again, or 0.
func (q *Queue) Expire(now time.Duration) time.Duration {
	for q.Expiring() {
		e, _ := q.expiring.Min()
		if e.Expiry > now {
			return e.Expiry
		}
		q.settle(e, endpoint.Expired)
	}
	return 0
}

// watchExpiry is for an entry that has not left.
func (q *Queue) watchExpiry(e *Entry) {
	if e.Expiry == 0 || e.Op != nil && e.Op.begun {
		return
	}
	if q.expiring == nil {
		q.expiring = btree.NewG(8, func(a, b *Entry) bool {
			return a.Expiry < b.Expiry || a.Expiry == b.Expiry && a.expiryID < b.expiryID
		})
	}
	q.expiryID++
	e.expiryID = q.expiryID
	q.expiring.ReplaceOrInsert(e)
}

func (q *Queue) unwatchExpiry(e *Entry) {
	if e.expiryID != 0 {
		q.expiring.Delete(e)
		e.expiryID = 0
	}
}
