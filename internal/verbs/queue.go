//go:build linux && !gords_portable

package verbs

import (
	"fmt"
	"unsafe"
)

// Channel reports events of completion queues.
type Channel interface {
	// Descriptor is non-blocking, readable while an event waits, and never
	// writable.
	Descriptor() int
	// NewCQ makes a completion queue with room for that many entries.
	NewCQ(entries int) (CQ, error)
	// Next takes and acknowledges an event, and returns its queue, or nil if
	// no event waits.
	Next() (CQ, error)
	Close() error
}

// CQ is a completion queue.
type CQ interface {
	// Poll moves the oldest completions into dst and returns their number.
	Poll(dst []Completion) (int, error)
	// Arm asks for one event, at the next completion. Those that are in the
	// queue already need not cause one, so poll again after arming.
	Arm() error
	Close() error
}

// QPConfig describes a queue pair. Each completion queue needs room for all
// the requests of its work queue.
type QPConfig struct {
	SendCQ, RecvCQ       CQ
	SendSlots, RecvSlots int
	// Stopped, if set, is called when the endpoint has stopped the queue pair,
	// perhaps more than once. Some devices flush its work with no event, only when
	// it is next polled. Stopped must be quick, and must not use the device.
	Stopped func()
}

// QP is a reliable connected queue pair.
//
// A post to a full queue fails with ENOMEM. A send keeps its slot until its
// own completion, or a later one, has been polled. After a failed post some of
// the requests may have been taken.
type QP interface {
	Number() uint32
	// MaxInline is the size of the largest send that may be [Inline].
	MaxInline() int
	PostSend([]Work) error
	PostRecv([]Work) error
	// PostBind is a signaled send with the ID 0. The window has its next key at once,
	// and from the completion on that is the only one that works.
	PostBind(Window, Binding) error
}

// Opcode is what a request on the send queue does.
type Opcode uint32

// The opcodes, with the values of enum ibv_wr_opcode.
const (
	OpWrite Opcode = 0
	OpSend  Opcode = 2
	// OpSendImmediate is a send that carries Work.Immediate besides its bytes.
	OpSendImmediate Opcode = 3
	OpRead          Opcode = 4
)

// Flags modify a request on the send queue.
type Flags uint32

// The flags, with the values of enum ibv_send_flags.
const (
	// Signaled asks for a completion. Failures always have one.
	Signaled Flags = 1 << 1
	// Solicited wakes a receiver that waits for such messages only.
	Solicited Flags = 1 << 2
	// Inline has the post copy the bytes into the request, which spares the device
	// a trip to memory.
	Inline Flags = 1 << 3
)

// Work is a work request. Receives use only the first three fields.
type Work struct {
	ID uint64
	// Buf lies in the region of LocalKey, whose iova must be its [Address]. Only
	// that of a send may be empty.
	Buf      []byte
	LocalKey uint32

	Op         Opcode
	Flags      Flags
	Immediate  uint32
	RemoteKey  uint32
	RemoteAddr uint64
}

// Address returns the virtual address of buf.
func Address(buf []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buf))))
}

// Completion is the outcome of a work request.
type Completion struct {
	ID     uint64
	Status Status
	// These are of a message that was received. Immediate means nothing if it had none.
	Len, Immediate uint32
}

// Status is a value of enum ibv_wc_status. Any but Success means that the queue
// pair has failed.
type Status uint32

// The statuses that a reliable connection meets.
const (
	Success          Status = 0
	LocalLength      Status = 1
	LocalProtection  Status = 4
	Flushed          Status = 5
	RemoteInvalid    Status = 9
	RemoteAccess     Status = 10
	RemoteOperation  Status = 11
	RetriesExceeded  Status = 12
	ReceiverNotReady Status = 13
)

var statusText = map[Status]string{
	Success:          "success",
	LocalLength:      "a message was longer than its buffer",
	LocalProtection:  "local memory is not registered",
	Flushed:          "the queue pair was stopped",
	RemoteInvalid:    "the peer found a request invalid",
	RemoteAccess:     "the peer refused a key, range or right",
	RemoteOperation:  "the peer could not carry out a request",
	RetriesExceeded:  "the peer does not answer",
	ReceiverNotReady: "the peer had no receive buffer",
}

func (s Status) String() string {
	if text, ok := statusText[s]; ok {
		return text
	}
	return fmt.Sprintf("completion status %d", uint32(s))
}
