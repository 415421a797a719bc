package endpoint

import (
	"syscall"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/syserr"
)

// MaxSegments is how many an operation's local memory may have.
const MaxSegments = 1024

// Size returns how many bytes the operation moves.
func (t *Transfer) Size() int { return (&Payload{More: t.Local}).Len() }

// CheckSize refuses local memory that no node takes.
func (t *Transfer) CheckSize() error {
	switch size := t.Size(); {
	case size == 0:
		return syserr.Errorf(syscall.EINVAL, "the RDMA operation has no local memory; fill in Local")
	case size > wire.MaxTransfer || len(t.Local) > MaxSegments:
		return syserr.Errorf(syscall.EMSGSIZE, "an RDMA operation of %d bytes in %d segments is over the limit of %d in %d; split it",
			size, len(t.Local), wire.MaxTransfer, MaxSegments)
	}
	return nil
}
