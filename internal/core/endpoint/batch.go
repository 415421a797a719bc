package endpoint

import (
	"math"
	"syscall"

	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/mr"
)

// Batch is a silent RDMA operation whose local segments each have a target of their own.
type Batch struct {
	Op      mr.Access
	Local   [][]byte
	Targets []Target
}

// Target is a place in a peer's region.
type Target struct {
	Cookie mr.Cookie
	// End is where the range ends of which the segment is a part. The owner checks all up to there.
	Offset, End uint64
}

// MaxEnd is beyond the end of every region.
const MaxEnd = math.MaxUint32

// Check refuses a batch whose targets do not fit its segments.
func (b *Batch) Check() error {
	sound := len(b.Local) == len(b.Targets)
	for i := 0; sound && i < len(b.Local); i++ {
		t, size := &b.Targets[i], uint64(len(b.Local[i]))
		sound = size > 0 && t.End <= MaxEnd && t.Offset < t.End && size <= t.End-t.Offset
	}
	if !sound {
		return syserr.Errorf(syscall.EINVAL, "the targets of a batch do not fit its memory; give each segment one that holds it")
	}
	return nil
}

// Mover carries out the batches of one call, to one owner and under one context. They wait
// for no datagram and no other batch, and nothing reports on them but Finish.
type Mover interface {
	// Start borrows the memory of b, but not its lists. Their cookies must all have one key domain.
	Start(b *Batch) error
	// Finish waits for the oldest batch. If the status is RemoteError, refused is the segment at fault.
	Finish() (status Status, refused int, err error)
	// Close withdraws the batches that are left, and returns when their memory is the caller's again.
	Close()
}
